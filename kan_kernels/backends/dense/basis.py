"""The dense basis in plain torch, from the few functions that are not zero at each point."""

import torch
from torch import Tensor

from kan_kernels.backends.dense.chunks import chunks
from kan_kernels.backends.interface import Needs, Tensors
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.bases.registry import FUSED_BASES


def forward(
    options: EdgeOptions, x: Tensor, knots: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    count = options.basis_count(knots.shape[1])
    dense = x.new_empty(*x.shape, count, dtype=dtype)
    for rows in chunks(x, x.shape[1] * count):
        dense[rows] = scattered(options, x[rows], knots)
    return dense


def backward(options: EdgeOptions, needs: Needs, grad: Tensor, x: Tensor, knots: Tensor) -> Tensors:
    by_x = x.new_empty(x.shape)
    for rows in chunks(x, x.shape[1] * grad.shape[2]):
        indices, slopes = FUSED_BASES[options.basis].support(
            options.differentiated(), x[rows].to(knots.dtype), knots
        )
        by_basis = grad[rows] if indices is None else grad[rows].gather(2, indices)
        by_x[rows] = (slopes * by_basis).sum(2)
    return by_x, None


def scattered(options: EdgeOptions, x: Tensor, knots: Tensor) -> Tensor:
    """The `(batch, in, basis)` values in the knots' dtype, with whichever strides are cheapest."""
    indices, values = FUSED_BASES[options.basis].support(options, x.to(knots.dtype), knots)
    if indices is None:
        return values
    zeros = 0 * x.T.contiguous().to(values.dtype).unsqueeze(1)  # or NaN, where x is not finite
    dense = zeros.repeat(1, options.basis_count(knots.shape[1]), 1)
    dense.scatter_add_(1, indices.permute(1, 2, 0), values.permute(1, 2, 0))
    return dense.permute(2, 0, 1)
