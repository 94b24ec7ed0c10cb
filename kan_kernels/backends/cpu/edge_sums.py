"""Launches `csrc/cpu/edge_sums.cpp`."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.cpu.edges import launch_backward
from kan_kernels.backends.options import EdgeOptions


def forward(options: EdgeOptions, x: Tensor, knots: Tensor, *weights_and_pivot: Any) -> Tensor:
    in_features, out_features = weights_and_pivot[-1].shape
    sums = knots.new_empty(3, in_features, out_features)
    copies: list[Tensor] = []
    tensors = native.addresses(knots.dtype, (x, None, knots, *weights_and_pivot, sums), copies)
    native.module.edge_sums_forward(
        torch.get_num_threads(), knots.dtype.itemsize, *x.shape, out_features, knots.shape[1],
        *options, *tensors,
    )  # fmt: skip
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
