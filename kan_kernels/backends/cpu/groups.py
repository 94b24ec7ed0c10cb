"""Launches `csrc/cpu/groups.cpp`, to which the groups are the inputs of a layer of one output."""

from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.cpu.layer import launch
from kan_kernels.backends.cpu.native import Field, Kernel
from kan_kernels.backends.interface import (
    NO_EDGE_GRADIENTS,
    EdgeFields,
    EdgeInputs,
    Tensors,
    as_needed,
)
from kan_kernels.bases.options import EdgeOptions


def forward(options: EdgeOptions, *inputs: Tensor | None) -> Tensor:
    z = EdgeInputs._make(inputs)
    y = z.knots.new_empty(*z.x.shape)
    _launch(native.module.groups_forward, options, z, y)
    return y if z.coefficients.dtype is y.dtype else y.to(z.coefficients.dtype)


def backward(
    options: EdgeOptions, needs: EdgeFields[bool], grad: Tensor, *inputs: Tensor | None
) -> Tensors:
    z = EdgeInputs._make(inputs)
    by_weights = needs.coefficients or needs.base_weight  # they are made together
    by_x = z.knots.new_empty(*z.x.shape) if needs.x else None
    by_coefficients = z.knots.new_zeros(*z.coefficients.shape) if by_weights else None
    by_base = z.knots.new_zeros(len(z.knots)) if by_weights and z.base_weight is not None else None
    _launch(native.module.groups_backward, options, z, grad, by_x, by_coefficients, by_base)
    found = NO_EDGE_GRADIENTS._replace(x=by_x, coefficients=by_coefficients, base_weight=by_base)
    return as_needed(found, needs, inputs)


def _launch(kernel: Kernel, options: EdgeOptions, z: EdgeInputs, *own: Field) -> None:
    if z.x.shape[0]:
        rest = (None, z.base_weight, z.knots.shape[0], own)
        launch(kernel, options, z.x, z.factor, z.knots, z.coefficients.unsqueeze(2), rest)
