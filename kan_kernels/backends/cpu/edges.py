"""Launches `csrc/cpu/edges_forward.cpp` and `edges_backward.cpp`."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.options import EdgeOptions


def forward(options: EdgeOptions, *inputs: Any) -> Tensor:
    dtype = inputs[2].dtype
    tensors = native.dense(dtype, *inputs)
    x, coefficients = tensors[0], inputs[3]
    batch, in_features = x.shape
    out_features = coefficients.shape[2]
    y: Tensor = x.new_empty(batch, out_features)
    native.module.edges_forward(
        torch.get_num_threads(), dtype.itemsize, batch, in_features, out_features,
        inputs[2].shape[1], *options, *native.addresses(tensors), y.data_ptr(),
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
    dtype = inputs[2].dtype
    tensors = native.dense(dtype, *inputs[:6], *extra)
    x, _, knots, coefficients, scale, base_weight = tensors[:6]
    batch, in_features = x.shape
    out_features = coefficients.shape[2]
    allocate = torch.empty_like if batch else torch.zeros_like
    found: list[Any] = [allocate(x) if needs[0] else None, None, None, None, None]
    if needs[3] or needs[4] or needs[5]:  # the kernel makes these three together
        found[1:4] = [t if t is None else allocate(t) for t in (coefficients, scale, base_weight)]
    if needs[6]:
        found[4] = x.new_empty(out_features) if batch else x.new_zeros(out_features)
    if batch:
        kernel(
            torch.get_num_threads(), dtype.itemsize, batch, in_features, out_features,
            knots.shape[1], *options, *native.addresses(tensors + found),
        )  # fmt: skip
    found[1:1] = None, None
    return native.as_needed(found, needs, inputs)
