"""The compile-time description of a basis, and of the arithmetic in a product."""

import functools
from dataclasses import dataclass

import torch

from kan_kernels.backends.costs import allows_tf32_products
from kan_kernels.bases.options import (
    FOURIER,
    GAUSSIAN,
    LEGENDRE,
    LINEAR_SPLINE,
    SILU,
    TAPERED_SPLINE,
    EdgeOptions,
)

CHUNK = 8  # basis functions evaluated together
QUAD = 4  # entries of a table that one instruction loads


@dataclass(frozen=True)  # not a tuple, which Triton would take apart
class Form:
    """Which columns a kernel builds for each input. Each form is compiled apart."""

    basis: int
    degree: int
    order: int  # of the derivative
    single: bool  # one chunk holds every column
    has_base: bool
    silu: bool
    # The continuation has two columns of its own, and the basis stops at the grid's ends.
    tails: bool
    # The weights are differences of neighbouring coefficients, and the basis is summed to match.
    differenced: bool
    shift: int  # the column of basis function 0
    spare: int  # how many more columns there are than basis functions

    @property
    def spline(self) -> bool:
        return self.basis in (LINEAR_SPLINE, TAPERED_SPLINE)

    @property
    def linear(self) -> bool:
        return self.basis == LINEAR_SPLINE

    @property
    def gaussian(self) -> bool:
        return self.basis == GAUSSIAN

    @property
    def legendre(self) -> bool:
        return self.basis == LEGENDRE

    @property
    def fourier(self) -> bool:
        return self.basis == FOURIER

    @property
    def pruned(self) -> bool:
        """Whether the chunk starts at the first knot, so that only its middle intervals count."""
        return self.linear and self.single

    @property
    def has_even_shortcut(self) -> bool:
        """Whether `even_splines.py` can build the columns, should the knots be even."""
        return self.pruned and self.tails and self.degree == 3

    @property
    def extras(self) -> int:
        """Columns beside the basis: the activation, a one for the bias, and any tails."""
        return 4 if self.tails else 2

    @property
    def knots(self) -> int:
        """How many knots a spline's chunk is measured from."""
        return CHUNK - 1 if self.pruned else CHUNK + self.degree + 1

    @property
    def intervals(self) -> int:
        """How many intervals lie under a spline's chunk."""
        return CHUNK - self.degree if self.pruned else CHUNK + self.degree

    @property
    def quads(self) -> int:
        """The length of a chunk's table, in quads. `columns.basis_table` makes the entries."""
        entries = CHUNK + 1 if self.gaussian else 0
        if self.spline:
            growth = 1 if self.pruned else -1
            spans = sum(self.intervals + growth * p for p in range(self.degree))
            entries = 2 + self.knots + self.intervals + spans
        return -(-entries // QUAD)

    @property
    def chunk_bits(self) -> int:
        """How many bits the number of a Fourier basis's last chunk has."""
        return ((2 * self.degree + self.spare - 1) // CHUNK).bit_length()

    def chunks(self, count: int) -> int:
        return -(-(count + self.spare) // CHUNK)


@functools.cache
def plain_form(
    options: EdgeOptions, count: int, has_base: bool = False, half: bool = False
) -> Form:
    """The form with one column for each of `count` basis functions."""
    return _form(options, count, has_base, tails=half and options.basis == LINEAR_SPLINE)


@functools.cache
def slope_form(options: EdgeOptions, count: int, has_base: bool) -> Form:
    """The form of the next derivative, with the activation in column 0.

    That column is free for polynomials and for splines continued by their tangent: it would hold
    the slope of a constant.
    """
    shift = has_base * {TAPERED_SPLINE: 1, GAUSSIAN: 1, FOURIER: 2}.get(options.basis, 0)
    return _form(
        options.differentiated(),
        count,
        has_base,
        differenced=options.basis in (LINEAR_SPLINE, TAPERED_SPLINE),
        shift=shift,
        spare=shift + (options.basis == TAPERED_SPLINE),
    )


def _form(
    options: EdgeOptions,
    count: int,
    has_base: bool,
    tails: bool = False,
    differenced: bool = False,
    shift: int = 0,
    spare: int = 0,
) -> Form:
    return Form(
        basis=options.basis,
        degree=options.degree,
        order=options.derivative,
        single=count + spare <= CHUNK,
        has_base=has_base,
        silu=has_base and options.activation == SILU,
        tails=tails,
        differenced=differenced,
        shift=shift,
        spare=spare,
    )


def dot_precision(dtype: torch.dtype) -> str:
    """How to multiply float32 operands that stand for a tensor of `dtype`."""
    if dtype is torch.float64:
        return "ieee"
    return "tf32x3" if dtype is torch.float32 and not allows_tf32_products() else "tf32"
