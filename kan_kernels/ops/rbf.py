"""Radial basis functions: `(batch, in) -> (batch, centres)`."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.options import RbfOptions, compute_dtype
from kan_kernels.backends.reference import rbf as reference_rbf
from kan_kernels.ops.call import Call
from kan_kernels.ops.fused_op import FusedOp


class _Rbf(FusedOp):
    name = "rbf"
    inputs = ("x", "centres", "log_sigmas")
    options_type = RbfOptions
    reference = reference_rbf.forward
    keeps_output = True  # each profile's slope is a power of its value

    def empty_output(self, options: RbfOptions, *inputs: Any) -> Tensor:
        x, centres, _ = inputs
        return torch.empty(x.shape[0], centres.shape[0], dtype=centres.dtype, device=x.device)

    def tangent(self, call: Call, inputs: Any, directions: Any) -> Tensor:
        y = self(call.backend, call.options, *inputs)
        wide = y.to(compute_dtype(y.dtype))
        slope = (-wide, -wide.square(), -0.5 * wide**3)[call.options.kernel]
        return (slope * _distance_tangent(inputs, directions).to(wide.dtype)).to(y.dtype)


def _distance_tangent(inputs: Any, directions: Any) -> Tensor:
    """The rate of change of `d = Σ_i p (x - c)²`, multiplied out into one matrix product.

    Multiplying out cancels, so it is done in float64 and about the centres' mean.
    """
    x, centres, log_sigmas = (tensor.double() for tensor in inputs)
    dx, dcentres, dlog_sigmas = (None if d is None else d.double() for d in directions)
    origin = centres.detach().mean(0)
    x, centres = x - origin, centres - origin
    precision = torch.exp(-log_sigmas).reshape(centres.shape[0], -1)

    def per_width(values: Tensor) -> Tensor:
        return values if log_sigmas.dim() == 2 else values.sum(1, keepdim=True)

    pairs = []  # of a factor from the samples and one from the centres
    ones = torch.ones_like(x[:, :1])
    if dx is not None:
        pairs += [(per_width(x * dx), 2 * precision), (dx, -2 * precision * centres)]
    if dcentres is not None:
        pull = 2 * precision * dcentres
        pairs += [(x, -pull), (ones, (pull * centres).sum(1, keepdim=True))]
    if dlog_sigmas is not None:
        change = -precision * dlog_sigmas.reshape(precision.shape)
        constant = (change * centres.square()).sum(1, keepdim=True)
        pairs += [(per_width(x.square()), change), (x, -2 * change * centres), (ones, constant)]
    left, right = (torch.cat(side, 1) for side in zip(*pairs, strict=True))
    return left @ right.T


rbf = _Rbf()
