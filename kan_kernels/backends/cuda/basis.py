"""Launches `csrc/cuda/basis.cu`."""

import torch
from torch import Tensor

from kan_kernels.backends.cuda import native
from kan_kernels.backends.interface import BasisFields
from kan_kernels.bases.options import EdgeOptions


def forward(
    options: EdgeOptions, x: Tensor, knots: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """`dtype` is the result's, if it is not x's. Both have the knots' dtype for arithmetic."""
    y = x.new_empty(*x.shape, options.basis_count(knots.shape[1]), dtype=dtype)
    _launch("basis_forward", options, x, knots, y, native.DTYPES[y.dtype])
    return y


def backward(
    options: EdgeOptions, needs: BasisFields[bool], grad: Tensor, x: Tensor, knots: Tensor
) -> list[Tensor | None]:
    by_x = x.new_empty(x.shape)
    _launch("basis_backward", options, x, knots, grad.to(x.dtype), by_x)
    return [by_x, None]


def _launch(
    kernel: str, options: EdgeOptions, x: Tensor, knots: Tensor, *others: Tensor | int
) -> None:
    native.launch(kernel, x.get_device(), *native.samples(options, x, knots), *others)
