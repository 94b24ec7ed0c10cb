"""Launches `csrc/cpu/fastkan.cpp`. All tensors have one dtype, and there is a base weight."""

import struct

from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.cpu.layer import launch, launch_backward
from kan_kernels.backends.cpu.native import Field
from kan_kernels.backends.interface import EdgeFields, EdgeInputs, Norm, Tensors, as_needed
from kan_kernels.bases.options import EdgeOptions

MOST_CENTRES = 10


def forward(options: EdgeOptions, layer: EdgeInputs, norm: Norm) -> Tensor:
    x, _, knots, coefficients, _, base_weight, bias = layer
    y = x.new_empty(x.shape[0], coefficients.shape[2])
    rest = (None, base_weight, _fields(norm), bias, y)
    launch(native.module.fastkan_forward, options, x, None, knots, coefficients, rest)
    return y


def backward(
    options: EdgeOptions,
    needs: EdgeFields[bool],
    needs_norm: bool,
    grad: Tensor,
    layer: EdgeInputs,
    norm: Norm,
) -> Tensors:
    """The gradients by the layer's inputs, and then by the norm's weight and bias."""
    by_norm = tuple(grad.new_empty(len(norm.weight)) if needs_norm else None for _ in range(2))
    kernel = native.module.fastkan_backward
    found = launch_backward(kernel, options, needs, layer, _fields(norm), grad, by_norm)
    return (*as_needed(found, needs, layer), *by_norm)


def _fields(norm: Norm) -> Field:
    """A field is an integer or a tensor, so epsilon goes as its bits."""
    return norm.weight, norm.bias, struct.unpack("q", struct.pack("d", norm.epsilon))
