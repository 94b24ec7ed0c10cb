"""Launches `csrc/cpu/edge_sums.cpp`."""

from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.cpu.layer import launch, launch_backward
from kan_kernels.backends.interface import (
    EdgeFields,
    EdgeInputs,
    EdgeSumFields,
    Tensors,
    as_needed,
)
from kan_kernels.bases.options import EdgeOptions


def forward(
    options: EdgeOptions,
    x: Tensor,
    knots: Tensor,
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
    pivot: Tensor,
) -> Tensor:
    sums = pivot.new_empty(3, *pivot.shape)
    rest = (scale, base_weight, pivot, sums)
    launch(native.module.edge_sums_forward, options, x, None, knots, coefficients, rest)
    return sums


def backward(
    options: EdgeOptions, needs: EdgeSumFields[bool], grad: Tensor, *inputs: Tensor | None
) -> Tensors:
    x, *rest, pivot = inputs
    assert pivot is not None
    layer = EdgeInputs._make((x, None, *rest, None))
    wanted = EdgeFields(
        needs.x, False, False, needs.coefficients, needs.scale, needs.base_weight, False
    )
    found = launch_backward(native.module.edge_sums_backward, options, wanted, layer, pivot, grad)
    gradients = (found.x, None, found.coefficients, found.scale, found.base_weight, None)
    return as_needed(gradients, needs, inputs)
