"""Radial basis functions: `(batch, in) -> (batch, centres)`."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.reference import rbf as reference_rbf
from kan_kernels.bases.options import RbfOptions, compute_dtype
from kan_kernels.ops.call import Call, Needs, Tensors, add
from kan_kernels.ops.fused_op import FusedOp

_CPU_VALUES, _GPU_VALUES = 1 << 19, 1 << 23  # in one chunk of rows
_LEAST_ROWS = 128  # each chunk reads all the centres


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
        y = self(call.backend, call.options, *widened(inputs, inputs[0]))
        rate = _distance_tangent(inputs, directions).to(y.dtype)
        return (_slope(call.options, y) * rate).to(inputs[1].dtype)

    def curvature(
        self, call: Call, needs: Needs, grad: Tensor, inputs: Any, directions: Any
    ) -> Tensors:
        """A chunk of rows at a time, since each takes many passes over its pairs."""
        x, centres, log_sigmas, grad = widened((*inputs, grad), inputs[0])
        dx, *dweights = widened(directions, x)
        by_x_alone = log_sigmas.dim() == 1 and all(each is None for each in dweights)
        rule = self._curvature_along_x if by_x_alone else super().curvature
        size = chunk_rows(centres, x.shape[1])
        by_rows: list[Any] = []
        by_weights: Tensors = (None, None)
        for start in range(0, max(x.shape[0], 1), size):
            rows, rows_grad, drows = (
                each if each is None or size >= x.shape[0] else each[start : start + size]
                for each in (x, grad, dx)
            )
            found = rule(call, needs, rows_grad, (rows, centres, log_sigmas), (drows, *dweights))
            by_rows.append(found[0])
            by_weights = list(map(add, by_weights, found[1:]))
        by_x = torch.cat(by_rows) if by_rows[1:] and by_rows[0] is not None else by_rows[0]
        return like_inputs((by_x, *by_weights), inputs)

    def _curvature_along_x(
        self, call: Call, needs: Needs, grad: Tensor, inputs: Any, directions: Any
    ) -> Tensors:
        """What a loss on the slopes by x needs, with one width per centre."""
        y, dx = self(call.backend, call.options, *inputs), directions[0]
        moved = grad * _distance_tangent(inputs, directions).to(y.dtype)
        # The profile's slope changes with d, which the backward kernel can follow.
        bend = moved * _slope_growth(call.options, y)
        found: list[Any] = list(self.gradients(call, needs, bend, (*inputs, y.detach())))
        # The rest is from d's own rate of change, `2 Σ_i p (x - c) dx`, which is linear in x and c.
        slope, weights = _slope(call.options, y), 2 * torch.exp(-inputs[2]).unsqueeze(1)
        by_distance = grad * slope
        if needs[0]:
            found[0] = found[0].addcmul(dx, by_distance @ weights)
        if needs[1]:
            found[1] = found[1].addcmul(weights, (dx.T @ by_distance).T, value=-1)
        if needs[2]:
            found[2] = found[2] - (moved * slope).sum(0)
        return found


def chunk_rows(centres: Tensor, others: int = 0) -> int:
    """How many rows make a chunk, if each has a value per centre and so many others."""
    most = _CPU_VALUES if centres.is_cpu else _GPU_VALUES
    return max(most // (centres.shape[0] + others), _LEAST_ROWS)


def like_inputs(gradients: Tensors, inputs: Any) -> Tensors:
    pairs = zip(gradients, inputs, strict=True)
    return [found if found is None else found.to(like.dtype) for found, like in pairs]


def widened(tensors: Any, x: Tensor) -> list[Any]:
    """In the dtype that a layer with input x computes in."""
    dtype = compute_dtype(x.dtype)
    return [each if each is None or each.dtype is dtype else each.to(dtype) for each in tensors]


def _slope(options: RbfOptions, y: Tensor) -> Tensor:
    """The profile's derivative by d, from its value."""
    return -y if options.kernel == 0 else -y.square() if options.kernel == 1 else -0.5 * y**3


def _slope_growth(options: RbfOptions, y: Tensor) -> Tensor | int:
    """The profile's second derivative by d, over its first."""
    return -1 if options.kernel == 0 else -2 * y if options.kernel == 1 else -1.5 * y.square()


def _distance_tangent(inputs: Any, directions: Any) -> Tensor:
    """The rate of change of `d = Σ_i p (x - c)²`, multiplied out into one matrix product.

    Multiplying out cancels, so it is done in float64 and about the centres' mean.
    """
    x, centres, log_sigmas = inputs
    dx, dcentres, dlog_sigmas = (None if d is None else d.double() for d in directions)
    origin = centres.detach().mean(0).double()
    x, centres = x - origin, centres - origin
    precision = torch.exp(-log_sigmas.double()).reshape(centres.shape[0], -1)

    def per_width(values: Tensor) -> Tensor:
        return values if log_sigmas.dim() == 2 else values.sum(1, keepdim=True)

    pairs = []  # of a factor from the samples and one from the centres
    ones = x.new_ones(x.shape[0], 1)
    if dx is not None:
        twice = 2 * precision
        pairs += [(per_width(x * dx), twice), (-dx, twice * centres)]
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
