"""Launches `csrc/cpu/edge_sums.cpp`."""

from typing import Any

from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.cpu.layer import launch, launch_backward
from kan_kernels.bases.options import EdgeOptions


def forward(options: EdgeOptions, x: Tensor, *rest: Any) -> Tensor:
    *layer, pivot = rest
    sums = pivot.new_empty(3, *pivot.shape)
    launch(native.module.edge_sums_forward, options, (x, None, *layer, pivot, sums))
    return sums


def backward(
    options: EdgeOptions, needs: tuple[bool, ...], grad: Tensor, *inputs: Any
) -> list[Tensor | None]:
    x, *layer, pivot = inputs
    as_edges = (needs[0], False, *needs[1:5], False)
    kernel = native.module.edge_sums_backward
    by_x, _, *rest = launch_backward(
        kernel, options, as_edges, (x, None, *layer, None), pivot, grad
    )
    return [by_x, *rest]
