"""Launches `csrc/cpu/rbf_forward.cpp` and `rbf_backward.cpp`."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.options import RbfOptions, compute_dtype


def forward(options: RbfOptions, x: Tensor, centres: Tensor, log_sigmas: Tensor) -> Tensor:
    y = x.new_empty(len(x), len(centres), dtype=compute_dtype(x.dtype))
    _launch(native.module.rbf_forward, options, x, centres, log_sigmas, y)
    return y.to(centres.dtype)


def backward(
    options: RbfOptions, needs: tuple[bool, ...], grad: Tensor, *saved: Tensor
) -> list[Tensor | None]:
    x, centres, log_sigmas, y = saved
    dtype = compute_dtype(x.dtype)
    if y.dtype is not dtype:  # a half-precision y would round, or underflow, the slopes
        y = forward(options, x, centres.to(dtype), log_sigmas)
    allocate = y.new_empty if len(x) else y.new_zeros
    by_x = allocate(x.shape) if needs[0] else None
    found = [by_x, allocate(centres.shape), allocate(log_sigmas.shape)]
    if len(x):
        _launch(native.module.rbf_backward, options, x, centres, log_sigmas, y, grad, *found)
    return native.as_needed(found, needs, saved[:3])


def _launch(
    kernel: Any,
    options: RbfOptions,
    x: Tensor,
    centres: Tensor,
    log_sigmas: Tensor,
    *rest: Tensor | None,
) -> None:
    dtype = compute_dtype(x.dtype)
    inverse_widths = log_sigmas.to(dtype).mul(-0.5).exp_()
    kernel(
        dtype.itemsize, torch.get_num_threads(), dtype.itemsize, *x.shape, len(centres), *options,
        log_sigmas.dim() == 2, x, centres, inverse_widths, *rest,
    )  # fmt: skip
