"""The settings of the `conv` op, and its weights as torch's convolutions take them.

A convolution's weights are those of a layer of edges from `in` channels to `taps · out / groups`
outputs: tap by tap in the kernel's row-major order, and within a tap channel by channel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from kan_kernels.bases.options import EdgeOptions

MAX_AXES = 3


class Geometry(NamedTuple):
    """As in `nn.ConvNd`, with one number for each axis, and with zero padding."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def out_channels(self, weights: Tensor) -> int:
        return weights.shape[-1] // math.prod(self.kernel_size) * self.groups

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        axes = zip(size, self.kernel_size, self.stride, self.padding, self.dilation, strict=True)
        return tuple(
            (length + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for length, taps, stride, padding, dilation in axes
        )

    def check_images(self, shape: Sequence[int], in_channels: int) -> None:
        """Check the `(batch, channels, *size)` shape of an input."""
        _, channels, *size = shape
        if channels != in_channels:
            raise ValueError(f"x must have {in_channels} channels, got {channels}")
        if any(length < 1 for length in (*size, *self.output_size(size))):
            raise ValueError(
                f"x of size {tuple(size)} with padding {self.padding} is too small for a kernel of "
                f"size {self.kernel_size} with dilation {self.dilation}"
            )

    def to_filters(self, weights: Tensor) -> Tensor:
        """`(in, n, taps · out / groups)` as `(out, in / groups · n, *kernel_size)`."""
        grouped = weights.reshape(self.groups, -1, weights.shape[-1])
        return grouped.unflatten(2, (*self.kernel_size, -1)).movedim(-1, 1).flatten(0, 1)

    def from_filters(self, filters: Tensor, in_channels: int) -> Tensor:
        """The inverse of `to_filters`."""
        grouped = filters.unflatten(0, (self.groups, -1)).movedim(1, -1).flatten(2)
        return grouped.reshape(in_channels, -1, grouped.shape[-1])

    def convolve(self, images: Tensor, filters: Tensor) -> Tensor:
        conv = (F.conv1d, F.conv2d, F.conv3d)[len(self.kernel_size) - 1]
        return conv(images, filters, None, self.stride, self.padding, self.dilation, self.groups)


class ConvOptions(NamedTuple):
    """`EdgeOptions` and a `Geometry`, as the plain integers that cross the dispatcher."""

    basis: int
    degree: int
    activation: int
    derivative: int
    channels_last: int  # whether x and y are `(batch, *size, channels)`
    groups: int
    axes: int  # of the three below, so many of the last are in use
    kernel_depth: int
    kernel_height: int
    kernel_width: int
    stride_depth: int
    stride_height: int
    stride_width: int
    padding_depth: int
    padding_height: int
    padding_width: int
    dilation_depth: int
    dilation_height: int
    dilation_width: int

    def differentiated(self, times: int = 1) -> "ConvOptions":
        return self._replace(derivative=self.derivative + times)

    def edge_options(self) -> EdgeOptions:
        return EdgeOptions(self.basis, self.degree, self.activation, self.derivative)

    def geometry(self) -> Geometry:
        first = MAX_AXES - self.axes
        return Geometry(
            (self.kernel_depth, self.kernel_height, self.kernel_width)[first:],
            (self.stride_depth, self.stride_height, self.stride_width)[first:],
            (self.padding_depth, self.padding_height, self.padding_width)[first:],
            (self.dilation_depth, self.dilation_height, self.dilation_width)[first:],
            self.groups,
        )

    def channels_first(self, images: Tensor) -> Tensor:
        """A view of x, y or a gradient by one as `(batch, channels, *size)`."""
        return images.movedim(-1, 1) if self.channels_last else images

    def as_stored(self, images: Tensor) -> Tensor:
        """The inverse of `channels_first`."""
        return images.movedim(1, -1) if self.channels_last else images

    def image_shape(self, batch: int, channels: int, size: Sequence[int]) -> tuple[int, ...]:
        return (batch, *size, channels) if self.channels_last else (batch, channels, *size)


def conv_options(edges: EdgeOptions, geometry: Geometry, channels_last: bool) -> ConvOptions:
    axes = len(geometry.kernel_size)
    ones, zeros = (1,) * (MAX_AXES - axes), (0,) * (MAX_AXES - axes)
    numbers = (
        *edges, 1 if channels_last else 0, geometry.groups, axes,
        *ones, *geometry.kernel_size, *ones, *geometry.stride,
        *zeros, *geometry.padding, *ones, *geometry.dilation,
    )  # fmt: skip
    return ConvOptions(*numbers)


def to_rows(images: Tensor) -> Tensor:
    """`(batch, channels, *size)` as `(batch · pixels, channels)`."""
    return images.movedim(1, -1).flatten(0, -2)


def to_images(columns: Tensor, batch: int, size: Sequence[int]) -> Tensor:
    """`(batch · pixels, channels, n)` as `(batch, channels · n, *size)`."""
    return columns.flatten(1).unflatten(0, (batch, *size)).movedim(-1, 1)
