"""The dense basis in plain torch, from the few functions that are not zero at each point."""

import torch
from torch import Tensor

from kan_kernels.backends.dense.chunks import chunks
from kan_kernels.backends.interface import Needs, Tensors
from kan_kernels.bases.base import Support
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.bases.registry import FUSED_BASES


def forward(
    options: EdgeOptions, x: Tensor, knots: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    count = options.basis_count(knots.shape[1])
    dense = x.new_empty(*x.shape, count, dtype=dtype)
    for rows in chunks(x, x.shape[1] * count):
        values = scattered(support(options, x[rows], knots), count)
        dense[rows] = values.add_(0 * x[rows, :, None])  # all are NaN where x is not finite
    return dense


def backward(options: EdgeOptions, needs: Needs, grad: Tensor, x: Tensor, knots: Tensor) -> Tensors:
    by_x = x.new_empty(x.shape)
    for rows in chunks(x, x.shape[1] * grad.shape[2]):
        by_x[rows] = contracted(support(options.differentiated(), x[rows], knots), grad[rows])
    return by_x, None


def support(options: EdgeOptions, x: Tensor, knots: Tensor) -> Support:
    return FUSED_BASES[options.basis].support(options, x.to(knots.dtype), knots)


def scattered(support: Support, count: int) -> Tensor:
    """All `count` functions as `(batch, in, count)`, with whichever strides are cheapest."""
    indices, values = support
    if indices is None:
        return values
    batch, in_features, _ = values.shape
    dense = values.new_zeros(in_features, count, batch)
    dense.scatter_add_(1, indices.permute(1, 2, 0), values.permute(1, 2, 0))
    return dense.permute(2, 0, 1)


def contracted(support: Support, weights: Tensor) -> Tensor:
    """Each point's sum of the functions times its own `(batch, in, count)` weights."""
    indices, values = support
    if indices is None:
        return (values * weights).sum(2)
    live = weights.permute(2, 1, 0).gather(0, indices.permute(2, 1, 0))
    return (values.permute(2, 1, 0) * live).sum(0).T
