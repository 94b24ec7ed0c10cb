"""Radial functions from true differences, on a bounded chunk of rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kan_kernels.backends.dense.chunks import chunks
from kan_kernels.backends.interface import RbfFields, Tensors, as_needed
from kan_kernels.bases.options import RbfOptions, compute_dtype
from kan_kernels.bases.radial import profile, profile_slope


def forward(options: RbfOptions, x: Tensor, centres: Tensor, log_sigmas: Tensor) -> Tensor:
    y = centres.new_empty(len(x), len(centres))
    for rows, offsets in _offsets(x, centres, _inverse_widths(log_sigmas)):
        spoiled = (0 * x[rows]).sum(1, keepdim=True)  # an infinite x is not a far one
        y[rows] = profile(options, offsets.square_().sum(2)).add_(spoiled)
    return y


def backward(
    options: RbfOptions,
    needs: RbfFields[bool],
    grad: Tensor,
    x: Tensor,
    centres: Tensor,
    log_sigmas: Tensor,
    y: Tensor,
) -> Tensors:
    inverse_widths = _inverse_widths(log_sigmas)
    by_x = x.new_empty(x.shape)
    pulls, by_log_sigmas = inverse_widths.new_zeros(2, *centres.shape)
    for rows, offsets in _offsets(x, centres, inverse_widths):
        # A half-precision y would round, or underflow, the slopes.
        exact = y.dtype is offsets.dtype
        values = y[rows] if exact else profile(options, offsets.square().sum(2))
        pull = offsets * (grad[rows] * profile_slope(options, values)).unsqueeze(2)
        if needs.centres:
            pulls += pull.sum(0)
        if needs.log_sigmas:
            by_log_sigmas -= offsets.mul_(pull).sum(0)
        if needs.x:
            by_x[rows] = 2 * pull.mul_(inverse_widths).sum(1)
    by_log_sigmas = by_log_sigmas.clone() if log_sigmas.dim() == 2 else by_log_sigmas.sum(1)
    gradients = (by_x, -2 * pulls * inverse_widths, by_log_sigmas)
    return as_needed(gradients, needs, (x, centres, log_sigmas))


def _inverse_widths(log_sigmas: Tensor) -> Tensor:
    wide = log_sigmas.to(compute_dtype(log_sigmas.dtype))
    return torch.exp(-0.5 * wide).reshape(len(log_sigmas), -1)


def _offsets(x: Tensor, centres: Tensor, inverse_widths: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's rows, and their `(rows, centres, in)` offsets in units of the widths."""
    centres = centres.to(inverse_widths.dtype)
    for rows in chunks(x, centres.numel()):
        yield rows, (x[rows, None] - centres).mul_(inverse_widths)
