"""Launches `csrc/cpu/edges_forward.cpp` and `edges_backward.cpp`."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.options import EdgeOptions


def forward(options: EdgeOptions, *inputs: Any) -> Tensor:
    x, _, knots, coefficients, _, _, _ = inputs
    dtype = knots.dtype
    batch, in_features = x.shape
    out_features = coefficients.shape[2]
    y: Tensor = knots.new_empty(batch, out_features)
    copies: list[Tensor] = []
    native.module.edges_forward(
        torch.get_num_threads(), dtype.itemsize, batch, in_features, out_features, knots.shape[1],
        *options, *native.addresses(dtype, inputs, copies), y.data_ptr(),
    )  # fmt: skip
    return y if coefficients.dtype is dtype else y.to(coefficients.dtype)


def backward(
    options: EdgeOptions, needs: tuple[bool, ...], grad: Tensor, *inputs: Any
) -> list[Tensor | None]:
    return launch_backward(native.module.edges_backward, options, needs, inputs, grad)


def launch_backward(
    kernel: Any,
    options: EdgeOptions,
    needs: tuple[bool, ...],
    inputs: tuple[Any, ...],
    *extra: Tensor,
) -> list[Tensor | None]:
    """Run a kernel that takes a layer, then `extra`, then the gradients to fill."""
    x, _, knots, coefficients, scale, base_weight, _ = inputs
    dtype = knots.dtype
    batch, in_features = x.shape
    _, count, out_features = coefficients.shape
    allocate = knots.new_empty if batch else knots.new_zeros
    by_weights = needs[3] or needs[4] or needs[5]  # the kernel makes these three together
    found = [
        allocate(batch, in_features) if needs[0] else None,
        allocate(in_features, count, out_features) if by_weights else None,
        allocate(in_features, out_features) if by_weights and scale is not None else None,
        allocate(in_features, out_features) if by_weights and base_weight is not None else None,
        allocate(out_features) if needs[6] else None,
    ]
    if batch:
        copies: list[Tensor] = []
        kernel(
            torch.get_num_threads(), dtype.itemsize, batch, in_features, out_features,
            knots.shape[1], *options, *native.addresses(dtype, (*inputs[:6], *extra), copies),
            *[tensor if tensor is None else tensor.data_ptr() for tensor in found],
        )  # fmt: skip
    found[1:1] = None, None
    return native.as_needed(found, needs, inputs)
