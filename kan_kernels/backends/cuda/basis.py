"""Launches `csrc/cuda/basis.cu`."""

from torch import Tensor

from kan_kernels.backends.cuda import native
from kan_kernels.bases.options import EdgeOptions


def forward(options: EdgeOptions, x: Tensor, knots: Tensor) -> Tensor:
    y = x.new_empty(*x.shape, options.basis_count(knots.shape[1]))
    _launch("basis_forward", options, x, knots, y)
    return y


def backward(
    options: EdgeOptions, needs: tuple[bool, ...], grad: Tensor, x: Tensor, knots: Tensor
) -> list[Tensor | None]:
    by_x = x.new_empty(x.shape)
    _launch("basis_backward", options, x, knots, grad.to(x.dtype), by_x)
    return [by_x, None]


def _launch(kernel: str, options: EdgeOptions, x: Tensor, knots: Tensor, *others: Tensor) -> None:
    native.launch(kernel, x.get_device(), *native.samples(options, x, knots), *others)
