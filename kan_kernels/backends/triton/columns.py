"""Device functions that evaluate a chunk of the basis, and the columns beside it.

A set of columns is a tuple of tiles, each shaped like x. Whatever depends on the knots alone is in
the chunk's table, a tuple of tiles that broadcast against x and so serve all the rows of a thread.
No address depends on x, so nothing is gathered.
"""

# Triton builds a list of tiles by growing a tuple.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from kan_kernels.backends.triton import form
from kan_kernels.backends.triton.blocks import exponential, indices, reciprocal
from kan_kernels.backends.triton.series import harmonics, polynomials
from kan_kernels.backends.triton.splines import bsplines, clamp_to_grid, spline_table

CHUNK = tl.constexpr(form.CHUNK)


@triton.jit
def knots_of(
    knots: tl.tensor, input_tile: int, in_features: int, knot_count: int, INPUTS: tl.constexpr
) -> tl.tensor:
    """Each input's first knot, as `(1, INPUTS)` addresses. Inputs past the last borrow its row."""
    return knots + tl.minimum(indices(input_tile, INPUTS)[None, :], in_features - 1) * knot_count


@triton.jit
def functions_of(columns: tl.tensor, count: int, FORM: tl.constexpr) -> tl.tensor:
    """The basis function in each column. Where there is none, it is outside `range(count)`."""
    functions = columns - FORM.shift
    if FORM.fourier:  # the kernels keep each cosine beside its sine
        exists = (functions >= 0) & (functions < count)
        functions = tl.where(exists, functions // 2 + functions % 2 * FORM.degree, count)
    return functions


@triton.jit
def basis_table(knots: tl.tensor, knot_count: int, chunk: int, FORM: tl.constexpr) -> tl.tuple:
    first = chunk * CHUNK - FORM.shift
    table = ()
    if FORM.spline:
        table = spline_table(knots, knot_count, first, FORM)
    elif FORM.gaussian:  # the centres, and then the inverse of their spacing
        for j in tl.static_range(CHUNK):
            table = table + (tl.load(knots + tl.minimum(tl.maximum(first + j, 0), knot_count - 1)),)
        table = table + ((knot_count - 1) / (tl.load(knots + (knot_count - 1)) - tl.load(knots)),)
    return table


@triton.jit
def basis_columns(x: tl.tensor, table: tl.tuple, chunk: int, FORM: tl.constexpr) -> tl.tuple:
    """All are NaN where x is not finite. Columns past the last function hold finite filler."""
    if FORM.spline:
        values = bsplines(x, table, FORM, FORM.order)
    elif FORM.gaussian:
        values = _gaussians(x, table, FORM.order)
    elif FORM.fourier:
        values = harmonics(x, chunk, FORM)
    else:
        values = polynomials(x, chunk, FORM)
    return values


@triton.jit
def extra_columns(x: tl.tensor, table: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """The activation, a one for the bias, and any distances below and above the grid."""
    values = (activation(x, FORM), tl.full(x.shape, 1, x.dtype))
    if FORM.tails:
        beyond = x - clamp_to_grid(x, table)
        values = values + (tl.minimum(beyond, 0.0), tl.maximum(beyond, 0.0))
    return values


@triton.jit
def _gaussians(x: tl.tensor, table: tl.tuple, ORDER: tl.constexpr) -> tl.tuple:
    inverse_spacing = table[CHUNK]
    x += 0 * x  # an infinite x must not pass for a far-away one
    values = ()
    for j in tl.static_range(CHUNK):
        u = (x - table[j]) * inverse_spacing
        if ORDER > 0:  # exp gives 0 beyond this, and nothing overflows
            u = tl.minimum(tl.maximum(u, -40.0, tl.PropagateNan.ALL), 40.0, tl.PropagateNan.ALL)
        value = exponential(u * u, -1)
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
    elif FORM.order == 0:
        value = x * reciprocal(1 + exponential(x, -1))
    else:
        small = exponential(tl.abs(x), -1)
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
        value = x * current + FORM.order * previous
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
    return tl.reshape(stack(values), (values[0].shape[0], values[0].shape[1] * len(values)))
