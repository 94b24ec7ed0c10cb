"""The kernels of the RBF layer. The centres' tables are `(in, out)`.

Without an origin they take true differences. With one they expand `(z - m)²` about it and use
matrix products, where z and m are x and the centre, less the origin, times `unit`. That cancels
only for a pair whose distance d is small beside the centre's own from the origin, its `norm`.
A tile that holds such pairs takes true differences for them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kan_kernels.backends.triton.blocks import load_tile, store_tile

# Pairs with norm > CANCELLATION · max(d, 1) are recomputed. In the others the expanded terms
# add up to at most 20 max(d, 1), and no profile's slope exceeds 1 / max(d, 1).
CANCELLATION = tl.constexpr(3.0)
PRECISION = tl.constexpr("tf32x3")
LARGEST = tl.constexpr(3e38)


class Pairs(NamedTuple):
    """A tile of samples against a tile of centres."""

    x: tl.tensor
    centres: tl.tensor
    inverse_widths: tl.tensor
    row_tile: int
    output_tile: int
    batch: int
    in_features: int
    out_features: int


@triton.jit(do_not_specialize=("batch",))
def rbf_kernel(
    x: tl.tensor,
    centres: tl.tensor,
    inverse_widths: tl.tensor,  # one row, or with PER_INPUT one for each input
    origin: tl.tensor | None,
    unit: tl.tensor | None,
    norms: tl.tensor | None,
    y: tl.tensor,
    batch: int,
    in_features: int,
    out_features: int,
    PROFILE: tl.constexpr,
    PER_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """A program owns a tile of y."""
    program, across = tl.program_id(0), tl.cdiv(out_features, OUTPUTS)
    row_tile, output_tile = program // across, program % across
    pairs = Pairs(
        x, centres, inverse_widths, row_tile, output_tile, batch, in_features, out_features
    )
    distance = tl.zeros((ROWS, OUTPUTS), centres.dtype.element_ty)
    if origin is None:
        distance = _true_distance(pairs, distance, PER_INPUT)
    else:
        norm = load_tile(norms, 0, output_tile, 1, out_features, 1, OUTPUTS)
        for step in range(tl.cdiv(in_features, INPUTS)):
            z = _shifted_rows(x, origin, unit, row_tile, step, batch, in_features, ROWS, INPUTS)
            m, weight = _shifted_centres(pairs, origin, unit, step, PER_INPUT, INPUTS, OUTPUTS)
            distance = tl.dot(z, -2 * weight * m, distance, PRECISION)
            if PER_INPUT:
                distance = tl.dot(z * z, weight, distance, PRECISION)
            else:
                distance += weight * tl.sum(z * z, 1, keep_dims=True)
        distance += norm
        is_sound = (norm <= CANCELLATION * tl.maximum(distance, 1.0)) & (tl.abs(distance) < LARGEST)
        distance = tl.maximum(distance, 0.0)
        if not _all(is_sound):
            distance = tl.where(is_sound, distance, _true_distance(pairs, distance, PER_INPUT))
    store_tile(y, row_tile, output_tile, batch, out_features, _profile(distance, PROFILE))


@triton.jit(do_not_specialize=("batch",))
def rbf_input_gradient_kernel(
    x: tl.tensor,
    centres: tl.tensor,
    inverse_widths: tl.tensor,
    origin: tl.tensor | None,
    unit: tl.tensor | None,
    norms: tl.tensor | None,
    y: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    batch: int,
    in_features: int,
    out_features: int,
    PROFILE: tl.constexpr,
    PER_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """A program owns a tile of x, and walks along the centres."""
    program, across = tl.program_id(0), tl.cdiv(in_features, INPUTS)
    row_tile, input_tile = program // across, program % across
    first = input_tile * INPUTS
    total = tl.zeros((ROWS, INPUTS), centres.dtype.element_ty)
    pull = tl.zeros((ROWS, INPUTS if PER_INPUT else 1), total.dtype)  # the factor of z
    for step in range(tl.cdiv(out_features, OUTPUTS)):
        pairs = Pairs(x, centres, inverse_widths, row_tile, step, batch, in_features, out_features)
        expanded, exact, count = _by_distance(
            pairs, y, grad, norms, first, PROFILE, ROWS, INPUTS, OUTPUTS
        )
        if origin is not None:
            m, weight = _shifted_centres(
                pairs, origin, unit, input_tile, PER_INPUT, INPUTS, OUTPUTS
            )
            if PER_INPUT:
                pull = tl.dot(expanded, tl.trans(weight), pull, PRECISION)
            else:
                pull += tl.sum(expanded * weight, 1, keep_dims=True)
            total = tl.dot(expanded, tl.trans(weight * m * -tl.load(unit)), total, PRECISION)
        for n in range(count):
            u, inverse_width = _difference(pairs, first + n, PER_INPUT, ROWS, OUTPUTS)
            column = tl.sum(exact * u * inverse_width, 1, keep_dims=True)
            total += tl.where(tl.arange(0, INPUTS)[None, :] == n, column, 0.0)
    if origin is not None:
        z = _shifted_rows(x, origin, unit, row_tile, input_tile, batch, in_features, ROWS, INPUTS)
        total += z * pull * tl.load(unit)
    store_tile(grad_x, row_tile, input_tile, batch, in_features, 2 * total)


@triton.jit(do_not_specialize=("batch", "steps"))
def rbf_weight_gradient_kernel(
    x: tl.tensor,
    centres: tl.tensor,
    inverse_widths: tl.tensor,
    origin: tl.tensor | None,
    unit: tl.tensor | None,
    norms: tl.tensor | None,
    y: tl.tensor,
    grad: tl.tensor,
    sums: tl.tensor,  # (parts, 2, in, out): the gradients by centres and by a log sigma per input
    batch: int,
    in_features: int,
    out_features: int,
    steps: int,
    PROFILE: tl.constexpr,
    PER_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """A program owns a tile of the centres, and walks down one part of the batch."""
    program = tl.program_id(0)
    down, across = tl.cdiv(in_features, INPUTS), tl.cdiv(out_features, OUTPUTS)
    input_tile, output_tile = program % down, program // down % across
    part, first = program // (down * across), input_tile * INPUTS
    by_centre = tl.zeros((INPUTS, OUTPUTS), centres.dtype.element_ty)
    by_sigma = tl.zeros_like(by_centre)
    for step in range(part * steps, (part + 1) * steps):
        pairs = Pairs(
            x, centres, inverse_widths, step, output_tile, batch, in_features, out_features
        )
        expanded, exact, count = _by_distance(
            pairs, y, grad, norms, first, PROFILE, ROWS, INPUTS, OUTPUTS
        )
        if origin is not None:
            z = _shifted_rows(x, origin, unit, step, input_tile, batch, in_features, ROWS, INPUTS)
            z = tl.trans(z)
            m, weight = _shifted_centres(
                pairs, origin, unit, input_tile, PER_INPUT, INPUTS, OUTPUTS
            )
            moment = tl.dot(z, expanded, None, PRECISION)
            central = moment - m * tl.sum(expanded, 0, keep_dims=True)
            by_centre += central * weight * tl.load(unit)
            # A far row has no gradient, which an infinite square would turn into NaN.
            squares = tl.dot(tl.minimum(z * z, LARGEST), expanded, None, PRECISION)
            by_sigma += weight * (squares - m * (moment + central))
        for n in range(count):
            u, inverse_width = _difference(pairs, first + n, PER_INPUT, ROWS, OUTPUTS)
            is_row, term = tl.arange(0, INPUTS)[:, None] == n, exact * u
            by_centre += tl.where(is_row, tl.sum(term, 0, keep_dims=True) * inverse_width, 0.0)
            by_sigma += tl.where(is_row, tl.sum(term * u, 0, keep_dims=True), 0.0)
    size = tl.cast(in_features, tl.int64) * out_features
    place = (input_tile, output_tile, in_features, out_features)
    store_tile(sums + 2 * part * size, *place, -2 * by_centre)
    store_tile(sums + (2 * part + 1) * size, *place, -by_sigma)


@triton.jit
def _profile(distance: tl.tensor, PROFILE: tl.constexpr) -> tl.tensor:
    if PROFILE == 0:
        y = tl.exp(-distance)
    elif PROFILE == 1:
        y = 1 / (1 + distance)
    else:
        y = 1 / tl.sqrt(1 + distance)
    return y


@triton.jit
def _by_distance(
    pairs: Pairs,
    y: tl.tensor,
    grad: tl.tensor,
    norms: tl.tensor | None,
    first: int,
    PROFILE: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tuple:
    """The gradient by d, parted between the expanded form and true differences.

    Also for how many inputs, from `first` on, the tile has to take differences.
    """
    dtype: tl.constexpr = pairs.centres.dtype.element_ty
    output_tile, out_features = pairs.output_tile, pairs.out_features
    place = (pairs.row_tile, output_tile, pairs.batch, out_features)
    value = load_tile(y, *place, ROWS, OUTPUTS).to(dtype)
    exact = load_tile(grad, *place, ROWS, OUTPUTS).to(dtype) * value * -1
    if PROFILE > 0:
        exact *= value if PROFILE == 1 else 0.5 * value * value
    expanded = tl.zeros_like(exact)
    count = tl.minimum(pairs.in_features - first, INPUTS)
    if norms is not None:
        nearest = load_tile(norms, 0, output_tile, 1, out_features, 1, OUTPUTS) / CANCELLATION
        is_sound = value <= tl.where(nearest <= 1, 1.0, _profile(nearest, PROFILE))
        expanded, exact = tl.where(is_sound, exact, 0.0), tl.where(is_sound, 0.0, exact)
        count = tl.where(_all(is_sound), 0, count)
    return expanded, exact, count


@triton.jit
def _true_distance(pairs: Pairs, like: tl.tensor, PER_INPUT: tl.constexpr) -> tl.tensor:
    distance = tl.zeros_like(like)
    for source in range(pairs.in_features):
        u, _ = _difference(pairs, source, PER_INPUT, like.shape[0], like.shape[1])
        distance += u * u
    return distance


@triton.jit
def _difference(
    pairs: Pairs, source: int, PER_INPUT: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tuple:
    """One input's `(x - centre) / width` for a tile of pairs, and the inverse widths."""
    x, centres, inverse_widths, row_tile, output_tile, batch, in_features, out_features = pairs
    place = (output_tile, in_features, out_features)
    centre = load_tile(centres, source, *place, 1, OUTPUTS)
    inverse_width = load_tile(inverse_widths, source if PER_INPUT else 0, *place, 1, OUTPUTS)
    column = load_tile(x, row_tile, source, batch, in_features, ROWS, 1).to(centre.dtype)
    column += 0 * column  # an infinite x must not pass for a far-away one
    return (column - centre) * inverse_width, inverse_width


@triton.jit
def _shifted_rows(
    x: tl.tensor,
    origin: tl.tensor,
    unit: tl.tensor,
    row_tile: int,
    input_tile: int,
    batch: int,
    in_features: int,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    tile = load_tile(x, row_tile, input_tile, batch, in_features, ROWS, INPUTS).to(tl.float32)
    return (tile - load_tile(origin, 0, input_tile, 1, in_features, 1, INPUTS)) * tl.load(unit)


@triton.jit
def _shifted_centres(
    pairs: Pairs,
    origin: tl.tensor,
    unit: tl.tensor,
    input_tile: int,
    PER_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> tl.tuple:
    """m, and the weight of each `(z - m)²` in d."""
    _, centres, inverse_widths, _, output_tile, _, in_features, out_features = pairs
    place = (output_tile, in_features, out_features)
    tile = load_tile(centres, input_tile, *place, INPUTS, OUTPUTS)
    tile -= load_tile(origin, input_tile, 0, in_features, 1, INPUTS, 1)
    if PER_INPUT:
        relative = load_tile(inverse_widths, input_tile, *place, INPUTS, OUTPUTS)
    else:
        relative = load_tile(inverse_widths, 0, *place, 1, OUTPUTS)
    relative *= 1 / tl.load(unit)
    return tile * tl.load(unit), relative * relative


@triton.jit
def _all(tile: tl.tensor) -> tl.tensor:
    return tl.min(tile.to(tl.int32)) > 0
