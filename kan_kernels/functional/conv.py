"""The KAN convolution as a function: memory formats, autocast, and bases without kernels."""

import torch
from torch import Tensor

from kan_kernels.backends.choice import request
from kan_kernels.backends.dense.custom import chunked_convolution, convolution
from kan_kernels.backends.geometry import Geometry, conv_options
from kan_kernels.backends.tracing import without_autocast
from kan_kernels.bases.base import Basis
from kan_kernels.bases.options import SILU, EdgeOptions, compute_dtype
from kan_kernels.functional.activations import Activation, activate, fused_activation
from kan_kernels.functional.arguments import autocast_inputs, check_precision
from kan_kernels.functional.bases import takes_chunks
from kan_kernels.ops.conv import conv


def kan_conv(
    x: Tensor,
    geometry: Geometry,
    basis: EdgeOptions | Basis,
    knots: Tensor | None,
    weights: tuple[Tensor | None, ...],
    activation: Activation,
) -> Tensor:
    """`(batch, in, *size) -> (batch, out, *size)`, channels-last if x is.

    `basis` is the kernels' options, with their `knots`, or a basis that only Python can evaluate.
    `weights` are the coefficients, the spline scale, the base weight and the bias.
    """
    coefficients = weights[0]
    assert coefficients is not None
    basis_dtype, is_autocast = coefficients.dtype, check_precision(x, coefficients)
    # Like torch, this knows a channels-last format only for two and three axes.
    channels_last = x.dim() > 3 and x.stride(1) == 1
    if is_autocast:
        x, weights = autocast_inputs(x, weights, torch.get_autocast_dtype(x.device.type))
    coefficients, scale, base_weight, bias = weights
    assert coefficients is not None

    with without_autocast(x):
        if isinstance(basis, Basis):
            geometry.check_images(x.shape, coefficients.shape[0])
            convolve = chunked_convolution if takes_chunks(basis) else convolution
            y = convolve(basis, x.to(basis_dtype), coefficients, geometry).movedim(1, -1)
            y = y if bias is None else y + bias
            y = y.contiguous().movedim(-1, 1) if channels_last else y.movedim(-1, 1).contiguous()
        else:
            assert knots is not None
            fused, fused_weight = fused_activation(activation), None
            if fused is not None:
                fused_weight, base_weight = base_weight, None
            edges = EdgeOptions(basis.basis, basis.degree, SILU if fused is None else fused)
            options = conv_options(edges, geometry, channels_last)
            layer = (knots.to(compute_dtype(x.dtype)), coefficients, scale, fused_weight, bias)
            y = conv(request(knots), options, options.as_stored(x), None, *layer)
            y = options.channels_first(y)
        if base_weight is None:
            return y
        activated = activate(activation, x).to(y.dtype)
        return y + geometry.convolve(activated, geometry.to_filters(base_weight))
