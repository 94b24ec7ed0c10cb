"""Launches `csrc/cpu/rbf_forward.cpp` and `rbf_backward.cpp`."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.bases.options import RbfOptions, compute_dtype


def forward(options: RbfOptions, x: Tensor, centres: Tensor, log_sigmas: Tensor) -> Tensor:
    dtype = compute_dtype(x.dtype)
    y = x.new_empty(x.shape[0], centres.shape[0], dtype=dtype)
    _launch(native.module.rbf_forward, options, (x, centres, log_sigmas, y))
    return y if centres.dtype is dtype else y.to(centres.dtype)


def backward(
    options: RbfOptions, needs: tuple[bool, ...], grad: Tensor, *saved: Tensor
) -> list[Tensor | None]:
    x, centres, log_sigmas, y = saved
    dtype, batch = compute_dtype(x.dtype), x.shape[0]
    if y.dtype is not dtype:  # a half-precision y would round, or underflow, the slopes
        x, centres = x.to(dtype), centres.to(dtype)
        y = forward(options, x, centres, log_sigmas)
    allocate = y.new_empty if batch else y.new_zeros
    by_weights = needs[1] or needs[2]  # the kernel makes these two together
    found = [
        allocate(*x.shape) if needs[0] else None,
        allocate(*centres.shape) if by_weights else None,
        allocate(*log_sigmas.shape) if by_weights else None,
    ]
    if batch and any(needs):
        _launch(native.module.rbf_backward, options, (x, centres, log_sigmas, y, grad, *found))
    return native.as_needed(found, needs, saved[:3])


def _launch(kernel: Any, options: RbfOptions, tensors: tuple[Any, ...]) -> None:
    """`tensors` are x, centres, log_sigmas and y, then the kernel's own."""
    x, centres, log_sigmas, y = tensors[:4]
    size, threads, per_input = y.itemsize, torch.get_num_threads(), log_sigmas.dim() == 2
    kernel(size, threads, size, x.shape, centres.shape[0], options, per_input, tensors)
