"""Launches `csrc/cpu/edges_forward.cpp` and `edges_backward.cpp`."""

from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.cpu.layer import launch, launch_backward
from kan_kernels.backends.interface import EdgeFields, EdgeInputs, Tensors, as_needed
from kan_kernels.bases.options import EdgeOptions


def forward(
    options: EdgeOptions,
    x: Tensor,
    factor: Tensor | None,
    knots: Tensor,
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    y = knots.new_empty(x.shape[0], coefficients.shape[2])
    rest = (scale, base_weight, bias, y)
    launch(native.module.edges_forward, options, x, factor, knots, coefficients, rest)
    return y if coefficients.dtype is knots.dtype else y.to(coefficients.dtype)


def backward(
    options: EdgeOptions, needs: EdgeFields[bool], grad: Tensor, *inputs: Tensor | None
) -> Tensors:
    kernel = native.module.edges_backward
    found = launch_backward(kernel, options, needs, EdgeInputs._make(inputs), grad)
    return as_needed(found, needs, inputs)
