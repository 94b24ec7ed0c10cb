"""Launches `csrc/cpu/basis.cpp`."""

import torch
from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.cpu.layer import launch
from kan_kernels.backends.interface import Needs, Tensors
from kan_kernels.bases.options import EdgeOptions


def forward(
    options: EdgeOptions, x: Tensor, knots: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    dense = knots.new_empty(*x.shape, options.basis_count(knots.shape[1]))
    _launch(options, x, knots, dense, None)
    return dense.to(dtype or x.dtype)


def backward(options: EdgeOptions, needs: Needs, grad: Tensor, x: Tensor, knots: Tensor) -> Tensors:
    by_x = knots.new_empty(x.shape)
    _launch(options, x, knots, grad, by_x)
    return by_x.to(x.dtype), None


def _launch(
    options: EdgeOptions, x: Tensor, knots: Tensor, dense: Tensor, by_x: Tensor | None
) -> None:
    launch(native.module.basis, options, x, None, knots, None, (None, None, dense, by_x))
