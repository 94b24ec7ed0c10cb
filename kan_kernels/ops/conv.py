"""A convolution with one function φ for each input channel, tap and output channel.

It is a layer of edges at every pixel, followed by a sum over the taps. That sum is linear, so the
rules of `edges` give every derivative.
"""

import math

from torch import Tensor

from kan_kernels.backends.geometry import MAX_AXES, ConvOptions
from kan_kernels.backends.interface import EdgeInputs, Tensors
from kan_kernels.backends.reference import conv as reference_conv
from kan_kernels.ops.checks import check_tensor, check_weights, check_x_like
from kan_kernels.ops.edges import EdgeRules, check_factor, edge_multiply_adds
from kan_kernels.ops.interface import Layout


class ConvOp(EdgeRules[ConvOptions]):
    name = "conv"
    make_options = ConvOptions._make

    def check(self, options: ConvOptions, inputs: Tensors) -> Tensor:
        x, factor, knots, coefficients, scale, base_weight, bias = EdgeInputs._make(inputs)
        edges, geometry = options.edge_options(), options.geometry()
        in_channels, columns = check_weights(edges, knots, coefficients, scale, base_weight)
        positive = (*geometry.kernel_size, *geometry.stride, *geometry.dilation, geometry.groups)
        if not 1 <= options.axes <= MAX_AXES or min(positive) < 1 or min(geometry.padding) < 0:
            raise ValueError(f"no kernel takes {options}")
        if in_channels % geometry.groups or columns % math.prod(geometry.kernel_size):
            raise ValueError(
                f"coefficients of shape {tuple(coefficients.shape)} do not divide into "
                f"{geometry.groups} groups and a kernel of size {geometry.kernel_size}"
            )
        if x.dim() != options.axes + 2:
            raise ValueError(f"x must have {options.axes + 2} dimensions, got {tuple(x.shape)}")
        geometry.check_images(self._shape(options, x), in_channels)
        check_x_like(x, coefficients.dtype, coefficients.device)
        check_factor(edges, x, factor)
        if bias is not None:
            shape = (geometry.out_channels(coefficients),)
            check_tensor("bias", bias, shape, coefficients.dtype, x.device)
        return coefficients

    def output_layout(self, options: ConvOptions, inputs: Tensors) -> Layout:
        z, geometry = EdgeInputs._make(inputs), options.geometry()
        batch, _, *size = self._shape(options, z.x)
        channels, size = geometry.out_channels(z.coefficients), list(geometry.output_size(size))
        return Layout(options.image_shape(batch, channels, size), z.coefficients.dtype)

    def reference(self, options: ConvOptions, inputs: Tensors) -> Tensor:
        return reference_conv.forward(options, *EdgeInputs._make(inputs))

    def multiply_adds(self, options: ConvOptions, inputs: Tensors) -> int:
        """As torch counts a convolution: every tap of every output pixel."""
        z = EdgeInputs._make(inputs)
        batch, channels, *size = self._shape(options, z.x)
        points = batch * channels * math.prod(options.geometry().output_size(size))
        return edge_multiply_adds(options.edge_options(), points, z.coefficients, z.base_weight)

    @staticmethod
    def _shape(options: ConvOptions, x: Tensor) -> tuple[int, ...]:
        """`(batch, channels, *size)`."""
        batch, *rest = x.shape
        return (batch, rest[-1], *rest[:-1]) if options.channels_last else (batch, *rest)


conv = ConvOp()
