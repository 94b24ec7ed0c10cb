"""A convolution of edges as torch's own convolutions of the basis, a bounded chunk at a time.

A chunk is some whole images or, where one image is too large, some of its channels.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import grad as conv_grad

from kan_kernels.backends.dense.chunks import chunk_size
from kan_kernels.backends.dense.edges import Layer, accumulate
from kan_kernels.backends.geometry import ConvOptions, Geometry, to_images, to_rows
from kan_kernels.backends.interface import EdgeFields, EdgeInputs, Tensors, as_needed

_BY_IMAGES = (conv_grad.conv1d_input, conv_grad.conv2d_input, conv_grad.conv3d_input)
_BY_FILTERS = (conv_grad.conv1d_weight, conv_grad.conv2d_weight, conv_grad.conv3d_weight)


class Part(NamedTuple):
    """Some input channels: whole groups, or a share of one."""

    inputs: slice
    outputs: slice
    geometry: Geometry  # with the part's own number of groups
    images: int  # how many make a chunk


def parts(x: Tensor, coefficients: Tensor, geometry: Geometry) -> Iterator[Part]:
    """Split `(batch, in, *size)` images by channels, so that one image's basis fits in a chunk."""
    (in_channels, count, _), groups = coefficients.shape, geometry.groups
    per_group, outputs = in_channels // groups, geometry.out_channels(coefficients) // groups
    fitting = chunk_size(x, math.prod(x.shape[2:]) * count)
    at_once = max(fitting // per_group, 1)
    for first in range(0, groups, at_once):
        last = min(first + at_once, groups)
        own = geometry._replace(groups=last - first)
        for start in range(first * per_group, last * per_group, fitting):
            inputs = slice(start, min(start + fitting, last * per_group))
            images = fitting // (inputs.stop - start)
            yield Part(inputs, slice(first * outputs, last * outputs), own, images)


def forward(options: ConvOptions, *tensors: Tensor | None) -> Tensor:
    inputs, geometry = EdgeInputs._make(tensors), options.geometry()
    x = options.channels_first(inputs.x)
    channels, size = geometry.out_channels(inputs.coefficients), geometry.output_size(x.shape[2:])
    result = inputs.knots.new_empty(options.image_shape(len(x), channels, size))
    y = options.channels_first(result)
    y.movedim(1, -1)[:] = 0 if inputs.bias is None else inputs.bias
    for part in parts(x, inputs.coefficients, geometry):
        layer = _layer(options, inputs, part)
        weights, tail_units = layer.weights(), None
        if layer.has_tails:
            tails, tail_units = layer.tail_weights()
            weights.append(tails)
        filters = [part.geometry.to_filters(each) for each in weights]
        for images, rows in _chunks(x, part):
            into = y[images, part.outputs]
            for columns, own in zip(layer.columns(rows, tail_units), filters, strict=True):
                into += part.geometry.convolve(to_images(columns, len(into), x.shape[2:]), own)
    return result.to(inputs.coefficients.dtype)


def backward(
    options: ConvOptions, needs: EdgeFields[bool], grad: Tensor, *tensors: Tensor | None
) -> Tensors:
    inputs, geometry = EdgeInputs._make(tensors), options.geometry()
    x, grad = options.channels_first(inputs.x), options.channels_first(grad)
    found: EdgeFields[Tensor | None] = EdgeFields._make(
        value.new_zeros(value.shape) if needed and value is not None else None
        for needed, value in zip(needs, inputs, strict=True)
    )
    for part in parts(x, inputs.coefficients, geometry) if len(x) else ():
        layer, own_grad = _layer(options, inputs, part), grad[:, part.outputs]
        if needs.coefficients or needs.scale or needs.base_weight:
            by_weights = layer.weight_gradients(_column_sums(layer, part, x, own_grad))
            for whole, own in zip(found, by_weights, strict=True):
                if whole is not None and own is not None:
                    whole[part.inputs] = own
        if found.x is not None:
            _fill_x_gradient(layer, part, options.channels_first(found.x)[:, part.inputs], own_grad)
    if needs.bias:
        found = found._replace(bias=grad.sum((0, *range(2, grad.dim()))))
    return as_needed(found, needs, inputs)


def _column_sums(layer: Layer, part: Part, x: Tensor, grad: Tensor) -> list[Tensor]:
    """The gradient by the weights of each kind of column."""
    kernel_size, *settings = geometry = part.geometry
    sums: list[Tensor] = []
    for images, rows in _chunks(x, part):
        chunk_grad, found = grad[images].to(layer.dtype), []
        for columns in layer.columns(rows):
            values = to_images(columns, len(chunk_grad), x.shape[2:])
            shape = (grad.shape[1], values.shape[1] // geometry.groups, *kernel_size)
            found.append(_BY_FILTERS[len(kernel_size) - 1](values, shape, chunk_grad, *settings))
        sums = accumulate(sums, found)
    return [geometry.from_filters(each, part.inputs.stop - part.inputs.start) for each in sums]


def _fill_x_gradient(layer: Layer, part: Part, by_x: Tensor, grad: Tensor) -> None:
    (_, channels, *size), (_, *settings) = by_x.shape, part.geometry
    filters = [part.geometry.to_filters(each) for each in layer.weights()]
    for images, rows in _chunks(by_x, part):
        chunk_grad, by_columns = grad[images].to(layer.dtype), []
        for own in filters:
            shape = (len(chunk_grad), own.shape[1] * part.geometry.groups, *size)
            by_values = _BY_IMAGES[len(size) - 1](shape, own, chunk_grad, *settings)
            by_columns.append(to_rows(by_values).unflatten(1, (channels, -1)))
        by_x[images] = to_images(layer.input_gradient(rows, by_columns), len(chunk_grad), size)


def _layer(options: ConvOptions, inputs: EdgeInputs, part: Part) -> Layer:
    """The layer of edges whose rows are the pixels of the part's channels."""
    x, factor, *weights, _ = inputs
    rows = (
        None if each is None else to_rows(options.channels_first(each)[:, part.inputs])
        for each in (x, factor)
    )
    own = (None if each is None else each[part.inputs] for each in weights)
    # By default cuDNN rounds float32 to TF32, which is as short as half precision.
    rounds = inputs.x.is_cuda and inputs.knots.dtype is torch.float32
    return Layer(options.edge_options(), EdgeInputs._make((*rows, *own, None)), rounds)


def _chunks(x: Tensor, part: Part) -> Iterator[tuple[slice, slice]]:
    """Each chunk's images, and their rows."""
    pixels = math.prod(x.shape[2:])
    for start in range(0, len(x), part.images):
        yield (
            slice(start, start + part.images),
            slice(start * pixels, (start + part.images) * pixels),
        )
