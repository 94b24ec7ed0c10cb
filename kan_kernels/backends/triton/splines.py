"""Device functions for a chunk of B-splines, on any knots.

The recursion runs on the cumulative sums `S[j] = B[j] + B[j + 1] + ...`, each of which rises from
0 to 1. At degree 1 they are clamped ramps, so no interval is searched for or selected, and then

    S[j] at degree p = S[j + 1] + B[j] · (x - t[j]) / (t[j + p] - t[j]), both at degree p - 1.

A pruned form leaves out the sums that are 0 or 1 on the whole grid.
"""

# Triton builds a list of tiles by growing a tuple.
# mypy: disable-error-code="assignment, misc, var-annotated"

import triton
import triton.language as tl

from kan_kernels.backends.triton import form
from kan_kernels.backends.triton.blocks import reciprocal

CHUNK = tl.constexpr(form.CHUNK)


@triton.jit
def spline_table(knots: tl.tensor, knot_count: int, first: int, FORM: tl.constexpr) -> tl.tuple:
    """The grid's ends, the knots, each ramp's value at its knot, and each degree's inverse spans.

    `knots` holds the addresses of the inputs' first knots, and `first` is the chunk's first
    function.
    """
    DEGREE: tl.constexpr = FORM.degree
    MARGIN: tl.constexpr = DEGREE if FORM.linear else 0
    low, high = tl.load(knots + MARGIN), tl.load(knots + (knot_count - 1 - MARGIN))
    t = ()
    for j in tl.static_range(1 if FORM.pruned else 0, CHUNK + DEGREE + 1):
        t = t + (tl.load(knots + tl.minimum(tl.maximum(first + j, 0), knot_count - 1)),)

    steep = tl.full(low.shape, 1e308 if low.dtype == tl.float64 else 1e38, low.dtype)
    heights, inverses = (), ()
    for p in tl.static_range(1, DEGREE + 1):
        for j in tl.static_range(
            DEGREE - p if FORM.pruned else 0, CHUNK - 1 if FORM.pruned else CHUNK + DEGREE + 1 - p
        ):
            span = t[j + p] - t[j]
            is_empty = span * steep < 2  # or too short to invert
            inverse = tl.where(is_empty, steep if p == 1 else 0.0, reciprocal(span))
            if p == 1:
                # The ramp of an empty interval is a step, which has risen on the knot itself.
                height = is_empty.to(low.dtype)
                if FORM.linear:  # the last interval that is not empty takes in the grid's end
                    height = tl.where(t[j] < high, height, 0.0)
                    inverse = tl.where(t[j] < high, inverse, 0.0)
                heights = heights + (height,)
            inverses = inverses + (inverse,)
    return (low, high) + t[: FORM.knots] + heights + inverses


@triton.jit
def clamp_to_grid(x: tl.tensor, table: tl.tuple) -> tl.tensor:
    """NaN where x is not finite."""
    inner = tl.maximum(x + 0 * x, table[0], tl.PropagateNan.ALL)
    return tl.minimum(inner, table[1], tl.PropagateNan.ALL)


@triton.jit
def bsplines(x: tl.tensor, table: tl.tuple, FORM: tl.constexpr, ORDER: tl.constexpr) -> tl.tuple:
    """The chunk's functions, differentiated ORDER times."""
    if FORM.degree < ORDER:
        values = ()
        for _ in tl.static_range(CHUNK):
            values = values + (0 * x,)
    else:
        values = _recursion(x, table, FORM, ORDER)
    return values


@triton.jit
def _recursion(x: tl.tensor, table: tl.tuple, FORM: tl.constexpr, ORDER: tl.constexpr) -> tl.tuple:
    DEGREE: tl.constexpr = FORM.degree
    PLAIN: tl.constexpr = DEGREE - ORDER  # the degree at which differentiation takes over
    TANGENT: tl.constexpr = FORM.linear and (not FORM.tails and ORDER == 0)
    START: tl.constexpr = 0 if PLAIN == 0 or (TANGENT and DEGREE == 1) else 1
    low, high, t = table[0], table[1], table[2 : 2 + FORM.knots]
    heights = table[2 + FORM.knots : 2 + FORM.knots + FORM.intervals]
    inverses = table[2 + FORM.knots + FORM.intervals :]
    inner = clamp_to_grid(x, table) if FORM.linear else x + 0 * x

    sums = ()
    if START == 0:
        for j in tl.static_range(DEGREE if FORM.pruned else 0, len(t)):
            passed = (t[j] <= inner) & (t[j] < high) if FORM.linear else t[j] <= inner
            sums = sums + (passed.to(x.dtype),)
    else:
        for n in tl.static_range(len(heights)):
            ramp = (inner - t[n + DEGREE - 1 if FORM.pruned else n]) * inverses[n] + heights[n]
            sums = sums + (tl.minimum(tl.maximum(ramp, 0.0), 1.0),)
        inverses = inverses[FORM.intervals :]
    if FORM.pruned:
        sums = (tl.full(x.shape, 1, x.dtype),) + sums + (tl.zeros_like(x),)

    for p in tl.static_range(START + 1, DEGREE + 1):
        point = inner
        if TANGENT and p == DEGREE:
            # B' is the degree times the slope of the last step, so this adds the tangent.
            point = inner + DEGREE * (x - inner)
        raised = ()
        for n in tl.static_range(len(sums) - 1):
            value = sums[n] - sums[n + 1]
            if p == PLAIN + 1:
                value = _finish(value, x, low, high, FORM.linear and ORDER > 1, PLAIN == START)
            if p > PLAIN:
                raised = raised + (value * (p * inverses[n]),)
            else:
                offset = point - t[n + DEGREE - p if FORM.pruned else n]
                raised = raised + (sums[n + 1] + value * inverses[n] * offset,)
        inverses, sums = inverses[len(raised) :], raised
        if FORM.pruned:
            sums = (tl.full(x.shape, 0 if p > PLAIN else 1, x.dtype),) + sums + (tl.zeros_like(x),)

    if FORM.differenced:  # Σ c[j] B'[j] = Σ (c[j] - c[j - 1]) S'[j]
        values = sums[:CHUNK]
    else:
        values = ()
        for n in tl.static_range(CHUNK):
            value = sums[n] - sums[n + 1]
            values = values + (_finish(value, x, low, high, False, DEGREE == START),)
    return values


@triton.jit
def _finish(
    value: tl.tensor,
    x: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    GRID_ONLY: tl.constexpr,
    SPOIL: tl.constexpr,
) -> tl.tensor:
    """A tangent has no curvature. Ramps and steps are finite for any x, and so have to get NaN."""
    if GRID_ONLY:
        value *= ((low <= x) & (x < high)).to(x.dtype)
    if SPOIL:
        value += 0 * x
    return value
