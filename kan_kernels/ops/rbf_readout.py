"""An RBF layer and a linear read-out, with no batch x centres tensor in either direction.

Rows go through the back end's RBF kernel in chunks that stay in cache, and backward makes each
chunk again.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from kan_kernels.backends.interface import Needs, RbfFields, RbfInputs, Tensors, as_needed
from kan_kernels.bases.options import RbfOptions
from kan_kernels.ops.checks import check_float, check_tensor
from kan_kernels.ops.fused_op import FusedOp
from kan_kernels.ops.interface import Call, Layout, add
from kan_kernels.ops.rbf import chunk_rows, rbf, widened


class _Inputs(NamedTuple):
    layer: RbfInputs
    weight: Tensor  # (out, centres)
    bias: Tensor | None  # (out,)

    @classmethod
    def of(cls, tensors: Tensors) -> "_Inputs":
        *layer, weight, bias = tensors
        return cls._make((RbfInputs._make(layer), weight, bias))


class RbfReadoutOp(FusedOp[RbfOptions]):
    name = "rbf_readout"
    inputs = ("x", "centres", "log_sigmas", "weight", "bias?")
    make_options = RbfOptions._make

    def check(self, options: RbfOptions, inputs: Tensors) -> Tensor:
        layer, weight, bias = _Inputs.of(inputs)
        check_readout(rbf.check(options, layer), weight, bias)
        return weight

    def output_layout(self, options: RbfOptions, inputs: Tensors) -> Layout:
        layer, weight, _ = _Inputs.of(inputs)
        return Layout((layer.x.shape[0], weight.shape[0]), weight.dtype)

    def reference(self, options: RbfOptions, inputs: Tensors) -> Tensor:
        layer, weight, bias = _Inputs.of(widened(inputs))
        y = F.linear(rbf.reference(options, layer), weight, bias)
        return y.to(self.output_layout(options, inputs).dtype)

    def multiply_adds(self, options: RbfOptions, inputs: Tensors) -> int:
        layer, weight, _ = _Inputs.of(inputs)
        return rbf.multiply_adds(options, layer) + layer.x.shape[0] * weight.numel()

    def jvp(self, call: Call[RbfOptions], inputs: Tensors, directions: Tensors) -> Tensor:
        layer, weight, _ = _Inputs.of(widened(inputs))
        *dlayer, dweight, dbias = widened(directions)
        shape, dtype = self.output_layout(call.options, inputs)
        found = weight.new_zeros(shape)
        if any(direction is not None for direction in dlayer):
            found = found + rbf.jvp(call, layer, dlayer) @ weight.T
        if dweight is not None:
            found = found + rbf(call.backend, call.options, *layer) @ dweight.T
        return (found if dbias is None else found + dbias).to(dtype)

    def sample_gradients(
        self, call: Call[RbfOptions], samples: int, grad: Tensor, saved: Tensors
    ) -> Tensors | None:
        if len(grad) != samples:
            return None
        self.check_backward(call.options, call.needs, grad, saved)
        layer, weight, _ = _Inputs.of(widened(saved))
        _, *layer_needs, needs_weight, needs_bias = call.needs
        values, grad = rbf(call.backend, call.options, *layer), grad.to(weight.dtype)
        by_layer: Tensors | None = None
        if any(layer_needs):
            of_layer = Call(rbf, call.backend, call.options, (False, *layer_needs))
            by_layer = rbf.sample_gradients(of_layer, samples, grad @ weight, (*layer, values))
        by_weight = grad.unsqueeze(2) * values.unsqueeze(1) if needs_weight else None
        found = (*(by_layer or [None] * 3), by_weight, grad.clone() if needs_bias else None)
        return as_needed(found, call.needs, saved)

    def run_forward(self, backend: str, options: RbfOptions, inputs: Tensors) -> Tensor:
        y = self.check(options, inputs).new_empty(self.output_layout(options, inputs).shape)
        layer, weight, bias = _Inputs.of(widened(inputs))
        size = chunk_rows(layer.centres)
        for rows, into in zip(layer.x.split(size), y.split(size), strict=True):
            values = rbf.run_forward(backend, options, layer._replace(x=rows))
            # This keeps each row on the core that made it; a thin matrix product does not.
            thin = len(weight) == 1 and values.is_cpu
            sums = values.mul_(weight).sum(1, keepdim=True) if thin else values @ weight.T
            into.copy_(sums if bias is None else sums + bias)
        return y

    def run_backward(
        self, call: Call[RbfOptions], needs: Needs, grad: Tensor, saved: Tensors
    ) -> Tensors:
        self.check_backward(call.options, needs, grad, saved)
        layer, weight, _ = _Inputs.of(widened(saved))
        *first_needs, needs_weight, needs_bias = needs
        layer_needs = RbfFields(*first_needs)
        x, size, grad = layer.x, chunk_rows(layer.centres), grad.to(weight.dtype)
        by_x = x.new_empty(x.shape) if layer_needs.x else None
        by_layer: Tensors = (None, None)
        by_weight = None
        for start in range(0, max(len(x), 1), size):
            rows = slice(start, start + size)
            chunk = layer._replace(x=x[rows])
            values = rbf.run_forward(call.backend, call.options, chunk)
            if needs_weight:
                by_weight = add(by_weight, grad[rows].T @ values)
            if any(layer_needs):
                by_values = grad[rows] * weight if len(weight) == 1 else grad[rows] @ weight
                by_rows, *parts = rbf.run_backward(call, layer_needs, by_values, (*chunk, values))
                by_layer = list(map(add, by_layer, parts))
                if by_x is not None and by_rows is not None:
                    by_x[rows] = by_rows
        return as_needed(
            (by_x, *by_layer, by_weight, grad.sum(0) if needs_bias else None), needs, saved
        )


def check_readout(centres: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_float("weight", weight)
    outputs, like = weight.shape[0] if weight.dim() else 1, (centres.dtype, centres.device)
    check_tensor("weight", weight, (outputs, centres.shape[0]), *like)
    if bias is not None:
        check_tensor("bias", bias, (outputs,), *like)


rbf_readout = RbfReadoutOp()
