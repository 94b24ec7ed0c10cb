"""The KAN convolution as a function: memory formats, autocast, and bases without kernels."""

import math

import torch
from torch import Tensor

from kan_kernels.backends.choice import request
from kan_kernels.backends.dense.custom import chunked_convolution, convolution
from kan_kernels.backends.geometry import Geometry, conv_options
from kan_kernels.backends.interface import EdgeInputs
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
    geometry.check_images(x.shape, coefficients.shape[0])
    # Like torch, this knows a channels-last format only for two and three axes.
    basis_dtype, channels_last = coefficients.dtype, x.dim() > 3 and x.stride(1) == 1
    if check_precision(x, coefficients):
        x, weights = autocast_inputs(x, weights, torch.get_autocast_dtype(x.device.type))
    coefficients, scale, base_weight, bias = weights
    assert coefficients is not None

    with without_autocast(x):
        if isinstance(basis, Basis):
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
            knots = knots.to(compute_dtype(x.dtype))
            layer = EdgeInputs(x, None, knots, coefficients, scale, fused_weight, bias)
            y = _fused(edges, geometry, layer, channels_last)
        if base_weight is None:
            return y
        activated = activate(activation, x).to(y.dtype)
        return y + geometry.convolve(activated, geometry.to_filters(base_weight))


def _fused(
    edges: EdgeOptions, geometry: Geometry, layer: EdgeInputs, channels_last: bool
) -> Tensor:
    ones = (1,) * len(geometry.stride)
    is_tiling = geometry.kernel_size == geometry.stride and geometry.dilation == ones
    if is_tiling and geometry.stride != ones and not any(geometry.padding):
        layer = _patches_as_channels(layer, geometry.kernel_size)
        geometry = Geometry(ones, ones, geometry.padding, ones, geometry.groups)
    options = conv_options(edges, geometry, channels_last)
    y = conv(request(layer.knots), options, options.as_stored(layer.x), *layer[1:])
    return options.channels_first(y)


def _patches_as_channels(layer: EdgeInputs, patch: tuple[int, ...]) -> EdgeInputs:
    """The same layer with one tap, for patches that tile the image.

    Each pixel meets only one tap there, so as it stands every tap would be a pass of its own.
    """
    x, _, knots, coefficients, scale, base_weight, bias = layer
    for axis, taps in enumerate(patch):
        dim = 2 + axis
        x = x.narrow(dim, 0, x.shape[dim] // taps * taps).unflatten(dim, (-1, taps))
        x = x.movedim(dim + 1, 2).flatten(1, 2)
    taps = math.prod(patch)
    scale, base_weight = (
        None if each is None else each.reshape(x.shape[1], -1) for each in (scale, base_weight)
    )
    knots = knots.unsqueeze(1).expand(-1, taps, -1).flatten(0, 1)
    coefficients = coefficients.unflatten(2, (taps, -1)).transpose(1, 2).flatten(0, 1)
    return EdgeInputs(x, None, knots, coefficients, scale, base_weight, bias)
