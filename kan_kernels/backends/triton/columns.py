"""Device functions that evaluate a chunk of the basis, and the columns beside it.

A set of columns is a tuple of tiles, each shaped like x. `knots` points at the first knot of each
input and broadcasts against x. No address depends on x, so nothing is gathered, and work on the
knots alone is shared by all the rows of a thread.
"""

# Triton builds a list of tiles by growing a tuple.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from kan_kernels.backends.triton import form
from kan_kernels.backends.triton.blocks import indices, reciprocal

CHUNK = tl.constexpr(form.CHUNK)


@triton.jit
def knots_of(
    knots: tl.tensor, input_tile: int, in_features: int, knot_count: int, INPUTS: tl.constexpr
) -> tl.tensor:
    """For a tile of inputs, as `(1, INPUTS)`. Those past the last borrow its knots."""
    return knots + tl.minimum(indices(input_tile, INPUTS)[None, :], in_features - 1) * knot_count


@triton.jit
def basis_columns(
    x: tl.tensor, knots: tl.tensor, knot_count: int, chunk: int, FORM: tl.constexpr
) -> tl.tuple:
    """All are NaN where x is not finite. Columns past the last function hold finite filler."""
    first = chunk * CHUNK - FORM.shift
    if FORM.gaussian:
        values = _gaussians(x, knots, knot_count, first, FORM.order)
    elif FORM.order > FORM.degree:
        values = ()
        for _ in tl.static_range(CHUNK):
            values = values + (x - x,)
    else:
        values = bsplines(x, knots, knot_count, first, FORM, FORM.order)
    return values


@triton.jit
def extra_columns(x: tl.tensor, knots: tl.tensor, knot_count: int, FORM: tl.constexpr) -> tl.tuple:
    values = (activation(x, FORM), tl.full(x.shape, 1, x.dtype))
    if FORM.tails:
        low, high = grid_ends(knots, knot_count, FORM)
        values = values + (tl.minimum(x - low, 0.0), tl.maximum(x - high, 0.0))
    return values


@triton.jit
def grid_ends(knots: tl.tensor, knot_count: int, FORM: tl.constexpr) -> tl.tuple:
    margin: tl.constexpr = FORM.degree if FORM.linear else 0
    return tl.load(knots + margin), tl.load(knots + (knot_count - 1 - margin))


@triton.jit
def bsplines(
    x: tl.tensor,
    knots: tl.tensor,
    knot_count: int,
    first: int,
    FORM: tl.constexpr,
    ORDER: tl.constexpr,
) -> tl.tuple:
    """The Cox-de Boor recursion over the intervals under one chunk."""
    DEGREE: tl.constexpr = FORM.degree
    SKIPPED: tl.constexpr = DEGREE if FORM.pruned else 0  # intervals off the grid, at each end
    low, high = grid_ends(knots, knot_count, FORM)
    inner = tl.minimum(tl.maximum(x, low), high) + (x - x)
    # A straight line has only a value and a slope; a tapered spline has nothing outside.
    probe = inner
    if not FORM.linear or ORDER > 1:
        probe = tl.where((low <= x) & (x < high), x, float("-inf"))
    t = ()
    for j in tl.static_range(CHUNK + DEGREE + 1):
        t = t + (tl.load(knots + tl.minimum(tl.maximum(first + j, 0), knot_count - 1)),)

    values = ()
    for j in tl.static_range(SKIPPED, CHUNK + DEGREE - SKIPPED):
        # The last interval that is not empty takes in the grid's end.
        end = tl.where(t[j + 1] < high, t[j + 1], float("inf"))
        start = tl.where(t[j] < high, t[j], float("inf"))
        share = tl.where((start <= probe) & (probe < end), _inverse_span(t[j], t[j + 1]), 0.0)
        values = values + (share + (x - x) if ORDER == DEGREE else share,)

    for p in tl.static_range(1, DEGREE + 1):
        if p == DEGREE and FORM.linear and not FORM.tails and ORDER == 0:
            # B' is the degree times the slope of the last step, so this adds the tangent.
            inner += DEGREE * (x - inner)
        values = _raise_degree(values, inner, t, p, FORM, p + ORDER > DEGREE)
    return values


@triton.jit
def _raise_degree(
    values: tl.tuple,
    x: tl.tensor,
    t: tl.tuple,
    P: tl.constexpr,
    FORM: tl.constexpr,
    DIFFERENTIATE: tl.constexpr,
) -> tl.tuple:
    """One step of the recursion, to degree P. For P = 1, `values` are divided by their spans."""
    FIRST: tl.constexpr = FORM.degree - P + 1 if FORM.pruned else 0  # the function in values[0]
    rises, falls = (), ()
    for n in tl.static_range(len(values)):
        left, right = t[FIRST + n], t[FIRST + n + P]
        share = values[n] if P == 1 else values[n] * _inverse_span(left, right)
        rises = rises + (share * (P if DIFFERENTIATE else x - left),)
        falls = falls + (share * (P if DIFFERENTIATE else x - right),)
    raised = ()
    if FORM.pruned:
        raised = (-1 * falls[0],)
    for n in tl.static_range(len(values) - 1):
        raised = raised + (rises[n] - falls[n + 1],)
    if FORM.pruned:
        raised = raised + (rises[len(values) - 1],)
    if FORM.differenced and FORM.degree == P:  # Σ c[j] B'[j] = Σ (c[j] - c[j - 1]) rises[j]
        raised = (tl.zeros_like(x),) + rises if FORM.pruned else rises[:CHUNK]
    return raised


@triton.jit
def _inverse_span(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """A function over an empty span is zero already, so any finite number will do there."""
    TINY: tl.constexpr = 1e-307 if left.dtype == tl.float64 else 1e-37
    return reciprocal(tl.maximum(right - left, tl.full(left.shape, TINY, left.dtype)))


@triton.jit
def _gaussians(
    x: tl.tensor, centres: tl.tensor, count: int, first: int, ORDER: tl.constexpr
) -> tl.tuple:
    inverse_spacing = (count - 1) / (tl.load(centres + (count - 1)) - tl.load(centres))
    values = ()
    for j in tl.static_range(CHUNK):
        centre = tl.load(centres + tl.minimum(tl.maximum(first + j, 0), count - 1))
        u = (x - centre) * inverse_spacing
        if ORDER > 0:  # exp gives 0 beyond this, and nothing overflows
            u = tl.minimum(tl.maximum(u, -40.0), 40.0)
        value = tl.exp((x - x) - u * u)
        lower = value
        for n in tl.static_range(ORDER):  # Hermite's recurrence
            higher = u * value + n * inverse_spacing * lower if n else u * value
            lower, value = value, higher * (-2 * inverse_spacing)
        values = values + (value,)
    return values


@triton.jit
def activation(x: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The base branch's activation, differentiated like the basis."""
    if not FORM.has_base:
        value = tl.zeros_like(x)
    elif not FORM.silu:
        value = x if FORM.order == 0 else tl.full(x.shape, 1 if FORM.order == 1 else 0, x.dtype)
    else:
        small = tl.exp(-tl.abs(x))
        larger = reciprocal(1 + small)
        sigmoid = tl.where(x < 0, small * larger, larger)
        complement = tl.where(x < 0, larger, small * larger)
        # Each derivative of the sigmoid is a sum of powers of it and of its complement, weighted
        # by Eulerian numbers. Using both avoids cancellation in the tails.
        terms = (sigmoid,)
        current, previous = sigmoid, sigmoid
        for n in tl.static_range(tl.constexpr(FORM.order)):
            raised = (complement * terms[0],)
            current, previous = raised[0], current
            for j in tl.static_range(1, n + 1):
                term = -(n - j + 1) * sigmoid * terms[j - 1]
                if j < n:
                    term += (j + 1) * complement * terms[j]
                raised = raised + (term,)
                current += term
            terms = raised
        value = x * current + FORM.order * previous if FORM.order else x * current
    return value


@triton.jit
def stack(values: tl.tuple) -> tl.tensor:
    """Make the columns, 2, 4, 8 or 16 of them, a new last axis within each thread."""
    COUNT: tl.constexpr = len(values)
    shape: tl.constexpr = values[0].shape + (COUNT,)
    for _ in tl.static_range(COUNT // 2 if COUNT < 8 else COUNT // 8 + 2):
        joined = ()
        for n in tl.static_range(len(values) // 2):
            joined = joined + (tl.join(values[n], values[n + len(values) // 2]),)
        values = joined
    return tl.reshape(values[0], shape)


@triton.jit
def side_by_side(values: tl.tuple) -> tl.tensor:
    """A product's operand, `(rows, inputs · columns)`."""
    tile = tl.reshape(stack(values), (values[0].shape[0], values[0].shape[1] * len(values)))
    if tile.dtype == tl.float32:
        tile += 0.0  # Triton 3.6 fails to compile a reshape that feeds a TF32 product directly
    return tile
