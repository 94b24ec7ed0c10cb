"""An RBF layer and a linear read-out, with no batch x centres tensor in either direction.

Rows go through the back end's RBF kernel in chunks that stay in cache, and backward makes each
chunk again.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.backends.reference import rbf as reference_rbf
from kan_kernels.bases.options import RbfOptions
from kan_kernels.ops.call import Call, Needs, Tensors, add
from kan_kernels.ops.fused_op import FusedOp
from kan_kernels.ops.rbf import chunk_rows, like_inputs, widened
from kan_kernels.ops.rbf import rbf as rbf_op


class _RbfReadout(FusedOp):
    name = "rbf_readout"
    inputs = ("x", "centres", "log_sigmas", "weight", "bias?")
    options_type = RbfOptions

    @staticmethod
    def reference(options: RbfOptions, *inputs: Any) -> Tensor:
        x, centres, log_sigmas, weight, bias = widened(inputs, inputs[0])
        y = F.linear(reference_rbf.forward(options, x, centres, log_sigmas), weight, bias)
        return y.to(inputs[3].dtype)

    def empty_output(self, options: RbfOptions, *inputs: Any) -> Tensor:
        x, _, _, weight, _ = inputs
        return torch.empty(x.shape[0], weight.shape[0], dtype=weight.dtype, device=x.device)

    def tangent(self, call: Call, inputs: Any, directions: Any) -> Tensor:
        *layer, weight, _ = widened(inputs, inputs[0])
        *dlayer, dweight, dbias = widened(directions, inputs[0])
        found = weight.new_zeros(layer[0].shape[0], weight.shape[0])
        if any(direction is not None for direction in dlayer):
            found = found + rbf_op.tangent(call, layer, dlayer) @ weight.T
        if dweight is not None:
            found = found + rbf_op(call.backend, call.options, *layer) @ dweight.T
        return (found if dbias is None else found + dbias).to(inputs[3].dtype)

    def run_forward(self, backend: str, options: RbfOptions, inputs: Any) -> Tensor:
        x, centres, log_sigmas, weight, bias = widened(inputs, inputs[0])
        size, y = chunk_rows(centres), self.empty_output(options, *inputs)
        for rows, into in zip(x.split(size), y.split(size), strict=True):
            values = rbf_op.run_forward(backend, options, (rows, centres, log_sigmas))
            # This keeps each row on the core that made it; a thin matrix product does not.
            thin = len(weight) == 1 and values.is_cpu
            sums = values.mul_(weight).sum(1, keepdim=True) if thin else values @ weight.T
            into.copy_(sums if bias is None else sums + bias)
        return y

    def run_backward(self, call: Call, needs: Needs, grad: Tensor, saved: Any) -> Tensors:
        x, centres, log_sigmas, weight, _ = widened(saved, saved[0])
        size = chunk_rows(centres)
        grad = grad.to(x.dtype)
        by_x = torch.empty_like(x, memory_format=torch.contiguous_format) if needs[0] else None
        sums: list[Tensor | None] = [None, None, None]
        for start in range(0, max(len(x), 1), size):
            rows, rows_grad = x[start : start + size], grad[start : start + size]
            layer = (rows, centres, log_sigmas)
            values = rbf_op.run_forward(call.backend, call.options, layer)
            found: list[Any] = [None, None, None, rows_grad.T @ values if needs[3] else None]
            if any(needs[:3]):
                by_values = rows_grad * weight if len(weight) == 1 else rows_grad @ weight
                found[:3] = rbf_op.run_backward(call, needs[:3], by_values, (*layer, values))
            if by_x is not None:
                by_x[start : start + size] = found[0]
            sums = list(map(add, sums, found[1:]))
        return like_inputs((by_x, *sums, grad.sum(0) if needs[4] else None), saved)


rbf_readout = _RbfReadout()
