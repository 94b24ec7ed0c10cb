"""The compile-time description of a basis, and of the arithmetic in a product."""

import functools
from dataclasses import dataclass

import torch

from kan_kernels.bases.options import GAUSSIAN, LINEAR_SPLINE, SILU, EdgeOptions

CHUNK = 8  # basis functions evaluated together


@dataclass(frozen=True)  # not a tuple, which Triton would take apart
class Form:
    gaussian: bool
    linear: bool  # a spline continued by its tangent
    degree: int
    order: int  # of the derivative
    single: bool  # one chunk holds every column
    has_base: bool
    silu: bool
    # The continuation has two columns of its own, and the basis stops at the grid's ends.
    tails: bool = False
    # The weights are differences of neighbouring coefficients, and the basis is summed to match.
    differenced: bool = False
    shift: int = 0  # the column of basis function 0

    @property
    def pruned(self) -> bool:
        """Whether the chunk starts at the first knot, so that only its middle intervals count."""
        return self.linear and self.single and not self.shift

    @property
    def extras(self) -> int:
        """Columns beside the basis: the activation, a one for the bias, and any tails."""
        return 4 if self.tails else 2


@functools.cache
def plain_form(
    options: EdgeOptions, count: int, has_base: bool = False, half: bool = False
) -> tuple[Form, int]:
    """The form with one column for each of `count` basis functions, and its number of chunks."""
    return _form(options, count, has_base, tails=half and options.basis == LINEAR_SPLINE)


@functools.cache
def slope_form(options: EdgeOptions, count: int, has_base: bool) -> tuple[Form, int]:
    """Likewise for the next derivative, with the activation in column 0."""
    options = options.differentiated()
    differenced = options.basis != GAUSSIAN and options.derivative > 0
    if differenced and options.basis == LINEAR_SPLINE:  # difference 0 has no effect on the grid
        return _form(options, count, has_base, differenced=True)
    columns = count + differenced + has_base
    return _form(options, columns, has_base, differenced=differenced, shift=int(has_base))


def _form(
    options: EdgeOptions,
    columns: int,
    has_base: bool,
    tails: bool = False,
    differenced: bool = False,
    shift: int = 0,
) -> tuple[Form, int]:
    form = Form(
        gaussian=options.basis == GAUSSIAN,
        linear=options.basis == LINEAR_SPLINE,
        degree=options.degree,
        order=options.derivative,
        single=columns <= CHUNK,
        has_base=has_base,
        silu=has_base and options.activation == SILU,
        tails=tails,
        differenced=differenced,
        shift=shift,
    )
    return form, -(-columns // CHUNK)


def dot_precision(dtype: torch.dtype) -> str:
    """How to multiply float32 operands that stand for a tensor of `dtype`."""
    if dtype is torch.float64:
        return "ieee"
    # torch.set_float32_matmul_precision sets this too.
    if dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        return "tf32x3"
    return "tf32"
