"""Per-edge sums over the batch: `Σ|φ|`, `Σ(φ - pivot)` and `Σ(φ - pivot)²`, as `(3, in, out)`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kan_kernels.backends.reference import basis
from kan_kernels.bases.activation import base_activation
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.compat import is_transformed

_VALUES_AT_ONCE = 1 << 22


def forward(
    options: EdgeOptions,
    x: Tensor,  # (batch, in)
    knots: Tensor,
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
    pivot: Tensor,  # (in, out) in the knots' dtype, as is the result; a constant
    activation: Callable[[Tensor], Tensor] | None = None,  # in place of the one in `options`
) -> Tensor:
    def sums(rows: Tensor) -> Tensor:
        phi = values(options, rows, knots, coefficients, scale, base_weight, activation)
        shifted = phi - pivot
        return torch.stack([phi.abs().sum(0), shifted.sum(0), shifted.square().sum(0)])

    rows_at_once = max(_VALUES_AT_ONCE // pivot.numel(), 1)
    if len(x) <= rows_at_once or is_transformed():
        return sums(x)
    parts = (checkpoint(sums, rows, use_reentrant=False) for rows in x.split(rows_at_once))
    return sum(parts, pivot.new_zeros(()))


def values(
    options: EdgeOptions,
    x: Tensor,
    knots: Tensor,
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
    activation: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Every edge's φ at every row: `(batch, in, out)`."""
    inner = x.to(knots.dtype)
    dense = basis.evaluate(options, inner, knots)
    phi = torch.einsum("bic,ico->bio", dense, coefficients.to(knots.dtype))
    if scale is not None:
        phi = phi * scale
    if base_weight is None:
        return phi
    base = activation(x) if activation else base_activation(options, inner)
    return phi + base.to(knots.dtype).unsqueeze(-1) * base_weight
