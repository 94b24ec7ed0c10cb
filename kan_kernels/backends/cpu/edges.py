"""Launches `csrc/cpu/edges_forward.cpp` and `edges_backward.cpp`."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.cpu import dense, native
from kan_kernels.backends.cpu.layer import launch, launch_backward
from kan_kernels.bases.options import EdgeOptions


def forward(options: EdgeOptions, *inputs: Any) -> Tensor:
    x, _, knots, coefficients, _, _, _ = inputs
    dtype = coefficients.dtype
    if dtype is torch.bfloat16 and dense.wins(options, *inputs[:4]):
        return dense.forward(options, *inputs)
    y = knots.new_empty(x.shape[0], coefficients.shape[2])
    launch(native.module.edges_forward, options, inputs + (y,))
    return y if dtype is knots.dtype else y.to(dtype)


def backward(
    options: EdgeOptions, needs: tuple[bool, ...], grad: Tensor, *inputs: Any
) -> list[Tensor | None]:
    if grad.dtype is torch.bfloat16 and dense.wins(options, *inputs[:4]):
        return dense.backward(options, needs, grad, *inputs)
    return launch_backward(native.module.edges_backward, options, needs, inputs, grad)
