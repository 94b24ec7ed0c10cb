"""A convolution of edges: `y[b,o,p] = bias[o] + Σ_i Σ_t factor[b,i,q] φ[i,t,o](x[b,i,q])`.

Tap t of output pixel p reads input pixel q. A tap that falls in the padding adds nothing.
"""

import torch
from torch import Tensor

from kan_kernels.backends.geometry import ConvOptions, to_images, to_rows
from kan_kernels.backends.reference import basis
from kan_kernels.bases.activation import base_activation


def forward(
    options: ConvOptions,
    x: Tensor,  # (batch, in, *size), or with the channels last
    factor: Tensor | None,  # only derivatives of fused kernels pass one
    knots: Tensor,  # (in, knots)
    coefficients: Tensor,  # (in, basis, taps · out / groups)
    scale: Tensor | None,  # (in, taps · out / groups)
    base_weight: Tensor | None,  # like the scale
    bias: Tensor | None,  # (out,)
) -> Tensor:
    edges, geometry, x = options.edge_options(), options.geometry(), options.channels_first(x)
    rows, weights = to_rows(x).to(knots.dtype), coefficients.to(knots.dtype)
    columns = basis.evaluate(edges, rows, knots)
    if scale is not None:
        weights = weights * scale.unsqueeze(1)
    if base_weight is not None:
        columns = torch.cat([columns, base_activation(edges, rows).unsqueeze(2)], 2)
        weights = torch.cat([weights, base_weight.to(weights.dtype).unsqueeze(1)], 1)
    images = to_images(columns, x.shape[0], x.shape[2:])
    y = geometry.convolve(images, geometry.to_filters(weights)).movedim(1, -1)
    if bias is not None:
        y = y + bias
    return options.as_stored(y.movedim(-1, 1)).to(coefficients.dtype).contiguous()
