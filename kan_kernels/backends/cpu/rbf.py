"""Launches `csrc/cpu/rbf_forward.cpp` and `rbf_backward.cpp`."""

import torch
from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.interface import RbfFields, RbfInputs, Tensors, as_needed
from kan_kernels.bases.options import RbfOptions, compute_dtype


def forward(options: RbfOptions, x: Tensor, centres: Tensor, log_sigmas: Tensor) -> Tensor:
    dtype = compute_dtype(x.dtype)
    y = x.new_empty(x.shape[0], centres.shape[0], dtype=dtype)
    _launch(native.module.rbf_forward, options, x, centres, log_sigmas, None, y)
    return y if centres.dtype is dtype else y.to(centres.dtype)


def distance_rates(options: RbfOptions, inputs: RbfInputs, direction: Tensor) -> Tensor:
    """`(batch, out)`: how fast each `Σ_i (x - c)² / σ` changes as x moves in that direction."""
    x, centres, log_sigmas = inputs
    rates = x.new_empty(x.shape[0], centres.shape[0], dtype=compute_dtype(x.dtype))
    _launch(native.module.rbf_forward, options, x, centres, log_sigmas, direction, rates)
    return rates


def backward(options: RbfOptions, needs: RbfFields[bool], grad: Tensor, *saved: Tensor) -> Tensors:
    x, centres, log_sigmas, y = saved
    dtype, batch = compute_dtype(x.dtype), x.shape[0]
    if y.dtype is not dtype:  # a half-precision y would round, or underflow, the slopes
        x, centres = x.to(dtype), centres.to(dtype)
        y = forward(options, x, centres, log_sigmas)
    allocate = y.new_empty if batch else y.new_zeros
    by_weights = needs.centres or needs.log_sigmas  # the kernel makes these two together
    found = [
        allocate(*x.shape) if needs.x else None,
        allocate(*centres.shape) if by_weights else None,
        allocate(*log_sigmas.shape) if by_weights else None,
    ]
    if batch and any(needs):
        _launch(native.module.rbf_backward, options, x, centres, log_sigmas, y, grad, *found)
    return as_needed(found, needs, saved[:3])


def _launch(
    kernel: native.Kernel,
    options: RbfOptions,
    x: Tensor,
    centres: Tensor,
    log_sigmas: Tensor,
    *rest: Tensor | None,
) -> None:
    size = compute_dtype(x.dtype).itemsize
    sizes = (torch.get_num_threads(), size, x.shape, centres.shape[0])
    kernel(size, sizes, options, log_sigmas.dim() == 2, x, centres, log_sigmas, rest)
