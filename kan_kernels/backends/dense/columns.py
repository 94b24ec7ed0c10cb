"""A chunk's basis and its gradient, from the best kernel that the device has."""

import torch
from torch import Tensor

from kan_kernels.backends import choice
from kan_kernels.backends.dense.basis import scattered, support
from kan_kernels.backends.interface import BasisFields, KernelCall
from kan_kernels.bases.base import Support
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.bases.registry import FUSED_BASES


def basis_columns(options: EdgeOptions, x: Tensor, knots: Tensor, dtype: torch.dtype) -> Tensor:
    """The `(batch, in, basis)` values in `dtype`."""
    call = KernelCall("basis", options, x, knots, (x, knots), dtype=dtype)
    name = choice.choose(choice.AUTO, call)
    if name == "dense":  # a matrix product can do without the copy that makes it contiguous
        return scattered(support(options, x, knots), options.basis_count(knots.shape[1])).to(dtype)
    return call.forward(choice.kernels_for(name, call))


def basis_gradient(options: EdgeOptions, grad: Tensor, x: Tensor, knots: Tensor) -> Tensor:
    """The gradient by x in the knots' dtype, from `grad`, the gradient by the basis."""
    x = x.to(knots.dtype)
    call = KernelCall("basis", options, x, knots, (x, knots), BasisFields(True, False), grad)
    by_x, _ = call.backward(choice.kernels_for(choice.AUTO, call))
    assert by_x is not None
    return by_x


def plain_columns_and_slopes(
    options: EdgeOptions, x: Tensor, knots: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Support] | tuple[None, None]:
    """Where no kernel builds the basis, it and its slopes from one search of the knots."""
    call = KernelCall("basis", options, x, knots, (x, knots), dtype=dtype)
    if choice.choose(choice.AUTO, call) != "dense":
        return None, None
    basis = FUSED_BASES[options.basis]
    values, slopes = basis.support_and_slopes(options, x.to(knots.dtype), knots)
    return scattered(values, options.basis_count(knots.shape[1])).to(dtype), slopes
