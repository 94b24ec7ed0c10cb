"""A layer of edges: `y[b,o] = bias[o] + Σ_i factor[b,i] φ[i,o](x[b,i])`."""

from torch import Tensor

from kan_kernels.backends.reference import basis
from kan_kernels.bases.activation import base_activation
from kan_kernels.bases.options import EdgeOptions


def forward(
    options: EdgeOptions,
    x: Tensor,  # (batch, in)
    factor: Tensor | None,  # only derivatives of fused kernels pass one
    knots: Tensor,  # (in, knots)
    coefficients: Tensor,  # (in, basis, out)
    scale: Tensor | None,  # (in, out)
    base_weight: Tensor | None,  # (in, out)
    bias: Tensor | None,  # (out,)
) -> Tensor:
    x, weights = x.to(knots.dtype), coefficients.to(knots.dtype)
    if scale is not None:
        weights = weights * scale.unsqueeze(1)
    y = basis.evaluate(options, x, knots).flatten(1) @ weights.flatten(0, 1)
    if base_weight is not None:
        y = y + base_activation(options, x) @ base_weight.to(x.dtype)
    if bias is not None:
        y = y + bias
    return y.to(coefficients.dtype)
