"""Launches `csrc/cpu/conv.cpp`, which takes stride 1, and images as `(groups, batch, *size, c)`.

With a stride, each pixel meets only some of the taps. So the pixels are split by their position
modulo the stride, and each such phase is a convolution of stride 1 with its own few taps.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.cpu.layer import launch, launch_backward
from kan_kernels.backends.geometry import MAX_AXES, ConvOptions, Geometry
from kan_kernels.backends.interface import (
    NO_EDGE_GRADIENTS,
    EdgeFields,
    EdgeInputs,
    Tensors,
    as_needed,
)


class _Axis(NamedTuple):
    """The kernel's own: tap k takes input position p to `p + shift - k · dilation`."""

    in_size: int
    out_size: int
    taps: int
    shift: int
    dilation: int


class _Phase(NamedTuple):
    pixels: tuple[slice, ...]
    taps: tuple[slice, ...]
    axes: tuple[_Axis, ...]


def forward(options: ConvOptions, *tensors: Tensor | None) -> Tensor:
    inputs, geometry = EdgeInputs._make(tensors), options.geometry()
    batch, _, *size = options.channels_first(inputs.x).shape
    groups, channels = geometry.groups, geometry.out_channels(inputs.coefficients)
    y = inputs.knots.new_empty(groups, batch, *geometry.output_size(size), channels // groups)
    y.view(groups, -1, channels // groups)[:] = (
        0 if inputs.bias is None else inputs.bias.reshape(groups, 1, -1)
    )
    grouped = _grouped_inputs(options, inputs)
    for phase in _phases(geometry, tuple(size)) if batch else ():
        x, factor, knots, coefficients, scale, base_weight, _ = _select(grouped, geometry, phase)
        rest = (scale, base_weight, (groups, batch, channels // groups, phase.axes), y)
        kernel = native.module.conv_forward
        launch(kernel, options.edge_options(), x, factor, knots, coefficients, rest)
    return _ungrouped(options, y).to(inputs.coefficients.dtype)


def backward(
    options: ConvOptions, needs: EdgeFields[bool], grad: Tensor, *tensors: Tensor | None
) -> Tensors:
    inputs, geometry = EdgeInputs._make(tensors), options.geometry()
    grad, grouped = _grouped(options, grad, inputs.knots.dtype), _grouped_inputs(options, inputs)
    groups, batch, *size, _ = grouped.x.shape
    by_bias = grad.flatten(1, -2).sum(1).flatten() if needs.bias else None
    wanted, phases = needs._replace(bias=False), _phases(geometry, tuple(size))

    def of_phase(phase: _Phase) -> EdgeFields[Tensor | None]:
        layer, shape = (
            _select(grouped, geometry, phase),
            (groups, batch, grad.shape[-1], phase.axes),
        )
        kernel = native.module.conv_backward
        return launch_backward(kernel, options.edge_options(), wanted, layer, shape, grad)

    if not any(wanted):
        found = NO_EDGE_GRADIENTS
    elif max(geometry.stride) == 1:
        found = of_phase(phases[0])
    else:
        found = EdgeFields._make(
            grad.new_zeros(value.shape) if needed and value is not None else None
            for needed, value in zip(wanted, grouped, strict=True)
        )
        for phase in phases:
            for whole, part in zip(_views(found, geometry, phase), of_phase(phase), strict=True):
                if whole is not None and part is not None:
                    whole.copy_(part.view(whole.shape))
    by_x = None if found.x is None else _ungrouped(options, found.x.view(grouped.x.shape))
    return as_needed(found._replace(x=by_x, bias=by_bias), needs, inputs)


@functools.lru_cache(maxsize=256)
def _phases(geometry: Geometry, size: tuple[int, ...]) -> tuple[_Phase, ...]:
    """Those in which some pixel meets some tap."""
    along_axes = []
    for axis, out_size in enumerate(geometry.output_size(size)):
        taps, stride = geometry.kernel_size[axis], geometry.stride[axis]
        padding, dilation = geometry.padding[axis], geometry.dilation[axis]
        common, along = math.gcd(stride, dilation), []
        for tap in range(min(taps, stride // common)):
            shift, pixel = divmod(tap * dilation - padding, stride)
            pixels, own_taps = slice(pixel, None, stride), slice(tap, None, stride // common)
            in_size, tap_count = len(range(size[axis])[pixels]), len(range(taps)[own_taps])
            if in_size:
                along.append(
                    (
                        pixels,
                        own_taps,
                        _Axis(in_size, out_size, tap_count, -shift, dilation // common),
                    )
                )
        along_axes.append(along)
    unused = (_Axis(1, 1, 1, 0, 1),) * (MAX_AXES - len(size))
    combined = (zip(*each, strict=True) for each in itertools.product(*along_axes))
    return tuple(_Phase(pixels, taps, unused + axes) for pixels, taps, axes in combined)


def _views(tensors: Tensors, geometry: Geometry, phase: _Phase) -> EdgeFields[Tensor | None]:
    """A phase's pixels and taps, in the op's grouped inputs or in their gradients."""

    def pixels(images: Tensor | None) -> Tensor | None:
        return None if images is None else images[(slice(None),) * 2 + phase.pixels]

    def taps(weights: Tensor | None) -> Tensor | None:
        if weights is None:
            return None
        return weights.unflatten(-1, (*geometry.kernel_size, -1))[(..., *phase.taps, slice(None))]

    x, factor, knots, *weights, _ = tensors
    return EdgeFields._make((pixels(x), pixels(factor), knots, *map(taps, weights), None))


def _select(grouped: EdgeInputs, geometry: Geometry, phase: _Phase) -> EdgeInputs:
    """The layer of edges that a phase is."""
    if max(geometry.stride) > 1:
        x, factor, knots, *weights, _ = _views(grouped, geometry, phase)
        first = -1 - len(geometry.kernel_size)
        weights = [None if each is None else each.flatten(first) for each in weights]
        grouped = EdgeInputs._make((x, factor, knots, *weights, None))
    return grouped._replace(x=grouped.x.flatten(0, -2))


def _grouped_inputs(options: ConvOptions, inputs: EdgeInputs) -> EdgeInputs:
    dtype, factor = inputs.knots.dtype, inputs.factor
    factor = None if factor is None else _grouped(options, factor, dtype)
    return inputs._replace(x=_grouped(options, inputs.x, dtype), factor=factor)


def _grouped(options: ConvOptions, images: Tensor, dtype: torch.dtype) -> Tensor:
    """The images in the kernel's layout, which channels-last ones of one group already have."""
    images = options.channels_first(images.to(dtype)).unflatten(1, (options.groups, -1))
    batch, groups, channels, *size = images.shape
    grouped = images.movedim(2, -1)
    if images.is_contiguous() and not grouped.is_contiguous():
        grouped = _transposed(images, channels, math.prod(size)).view(grouped.shape)
    return grouped.transpose(0, 1).contiguous()


def _ungrouped(options: ConvOptions, grouped: Tensor) -> Tensor:
    """The inverse of `_grouped`."""
    groups, batch, *size, channels = grouped.shape
    if options.channels_last:
        images = grouped.movedim(0, -2).contiguous()
    elif channels == 1:
        images = grouped.transpose(0, 1).contiguous()
    else:
        images = _transposed(grouped.transpose(0, 1), math.prod(size), channels)
    # Detached, it is no view to autograd, which would refuse to let callers change it in place.
    return images.view(options.image_shape(batch, groups * channels, size)).detach()


def _transposed(values: Tensor, rows: int, columns: int) -> Tensor:
    """The values as a stack of `(rows, columns)` matrices, each transposed, in one dimension."""
    result, size = values.new_empty(values.numel()), values.itemsize
    shape = (len(result) // (rows * columns), rows, columns)
    native.module.transpose_each(size, torch.get_num_threads(), size, shape, values, result)
    return result
