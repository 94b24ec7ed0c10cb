"""A shortcut for the default layer in half precision: one chunk of cubics on even knots.

There the four functions that are not zero are the same cubics in every interval. Rounded, they
fill 64 bits, and one shift moves them into their columns.
"""

# Triton builds a list of tiles by growing a tuple.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from kan_kernels.backends.triton.blocks import COMPILED, reciprocal
from kan_kernels.backends.triton.layout import Sizes
from kan_kernels.backends.triton.splines import clamp_to_grid

DEGREE = tl.constexpr(3)
MOST_KNOTS = tl.constexpr(16)  # a chunk's 12, as a power of two
# How far a knot may be from its place, in intervals: an eighth of float16's precision.
TOLERANCE = tl.constexpr(2.0**-13)
# Adding this to a small float32 rounds it to a whole number, and leaves that in the lowest bits.
ROUNDER = tl.constexpr(1.5 * 2.0**23)
ROUNDER_BITS = tl.constexpr(0x4B400000)

# PTX's shifts give zero from 64 bits on. Triton's do not, and guarding them doubles the work.
_PLACE = """{
    .reg .b32 a, b, c, d, rest;
    .reg .b64 run, low, high;
    cvt.rn.HALFx2.f32 a, $9, $8;
    cvt.rn.HALFx2.f32 b, $11, $10;
    mov.b64 run, {a, b};
    sub.s32 rest, 64, $12;
    shl.b64 low, run, $12;
    shr.b64 high, run, rest;
    mov.b64 {a, b}, low;
    mov.b64 {c, d}, high;
    mov.b32 {$0, $1}, a;
    mov.b32 {$2, $3}, b;
    mov.b32 {$4, $5}, c;
    mov.b32 {$6, $7}, d;
}"""
PLACE_FLOAT16 = tl.constexpr(_PLACE.replace("HALF", "f16"))
PLACE_BFLOAT16 = tl.constexpr(_PLACE.replace("HALF", "bf16"))


@triton.jit
def are_even(
    knots: tl.tensor, first: int, last: int, sizes: Sizes, FORM: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """Whether the shortcut serves the inputs from `first` up to `last`, read INPUTS at a time."""
    verdict = False
    if FORM.has_even_shortcut:
        knot_count, last = sizes.knot_count, tl.minimum(last, sizes.in_features)
        places = tl.minimum(tl.arange(0, MOST_KNOTS), knot_count - 1)[None, :]
        is_even = tl.full((INPUTS, MOST_KNOTS), 1, tl.int32)
        for start in tl.range(first, last, INPUTS, num_stages=1):
            own = knots + tl.minimum(start + tl.arange(0, INPUTS), last - 1)[:, None] * knot_count
            low, high = tl.load(own + DEGREE), tl.load(own + (knot_count - 1 - DEGREE))
            position = (tl.load(own + places) - low) * _inverse_spacing(low, high, knot_count)
            is_even &= (tl.abs(position - (places - DEGREE)) <= TOLERANCE).to(tl.int32)
        verdict = tl.min(is_even) > 0
    return verdict


@triton.jit
def even_cubics(x: tl.tensor, table: tl.tuple, knot_count: int, dtype: tl.constexpr) -> tl.tuple:
    """The bits of the chunk's columns in a half dtype. Four are NaN where x is not finite."""
    low, high = table[0], table[1]
    centred = (clamp_to_grid(x, table) - low) * _inverse_spacing(low, high, knot_count) - 0.5
    interval = tl.minimum(centred, tl.cast(knot_count - 2 - 2 * DEGREE, tl.float32)) + ROUNDER
    offset = centred - (interval - ROUNDER)
    # About the interval's middle, the outer two cubics mirror each other, as do the inner two.
    square = offset * offset
    outer, outer_slope = 1 / 48 + square * 0.25, 1 / 8 + square * (1 / 6)
    inner, inner_slope = 23 / 48 - square * 0.25, 5 / 8 - square * 0.5
    run = (
        outer - offset * outer_slope,
        inner - offset * inner_slope,
        inner + offset * inner_slope,
        outer + offset * outer_slope,
    )
    return _place(run, interval.to(tl.int32, bitcast=True) - ROUNDER_BITS, dtype)


@triton.jit
def _place(run: tl.tuple, first: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Eight columns that hold the run from column `first` on, and zeros elsewhere."""
    if COMPILED:
        values = tl.inline_asm_elementwise(
            PLACE_FLOAT16 if dtype == tl.float16 else PLACE_BFLOAT16,
            "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r,r,r",
            [run[0], run[1], run[2], run[3], 16 * first],
            (tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16),
            is_pure=True,
            pack=1,
        )
    else:
        values = ()
        for column in tl.static_range(8):
            value = tl.zeros_like(run[0])
            for n in tl.static_range(4):
                value = tl.where(first + n == column, run[n], value)
            values = values + (value.to(dtype).to(tl.int16, bitcast=True),)
    return values


@triton.jit
def _inverse_spacing(low: tl.tensor, high: tl.tensor, knot_count: int) -> tl.tensor:
    return (knot_count - 1 - 2 * DEGREE) * reciprocal(high - low)
