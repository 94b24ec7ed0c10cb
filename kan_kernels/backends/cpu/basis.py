"""Launches `csrc/cpu/basis.cpp`."""

import torch
from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.options import EdgeOptions


def forward(options: EdgeOptions, x: Tensor, knots: Tensor) -> Tensor:
    dense = knots.new_empty(*x.shape, options.basis_count(knots.shape[1]))
    _launch(options, x, knots, dense, None)
    return dense.to(x.dtype)


def backward(
    options: EdgeOptions, needs: tuple[bool, ...], grad: Tensor, x: Tensor, knots: Tensor
) -> list[Tensor | None]:
    by_x = knots.new_empty(x.shape)
    _launch(options, x, knots, grad, by_x)
    return [by_x.to(x.dtype), None]


def _launch(
    options: EdgeOptions, x: Tensor, knots: Tensor, dense: Tensor, by_x: Tensor | None
) -> None:
    tensors = (x, None, knots, None, None, None, dense, by_x)
    copies: list[Tensor] = []
    native.module.basis(
        torch.get_num_threads(), knots.dtype.itemsize, *x.shape, 0, knots.shape[1],
        *options, *native.addresses(knots.dtype, tensors, copies),
    )  # fmt: skip
