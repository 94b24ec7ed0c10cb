"""The three products of a layer of edges. `packing.py` describes their weights.

Sizes that depend on the batch are not specialised, so they never cause a compilation. Nor is
`in_features`: x is then read an element at a time, which gives each thread many rows of one input.
"""

# Triton builds a list of tiles by growing a tuple.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from kan_kernels.backends.triton.blocks import indices, load_tile, store_tile
from kan_kernels.backends.triton.columns import (
    CHUNK,
    activation,
    basis_columns,
    extra_columns,
    knots_of,
    side_by_side,
)

_SIZES = ("batch", "in_features", "knot_count", "chunks")


@triton.jit(do_not_specialize=_SIZES)
def forward_kernel(
    x: tl.tensor,
    factor: tl.tensor | None,
    knots: tl.tensor,
    packed: tl.tensor,
    extras: tl.tensor,
    y: tl.tensor,
    batch: int,
    in_features: int,
    out_features: int,
    knot_count: int,
    chunks: int,
    in_padded: int,
    out_padded: int,
    FORM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """A program owns a tile of y, and walks along the inputs."""
    dtype: tl.constexpr = knots.dtype.element_ty
    program, across = tl.program_id(0), out_padded // OUTPUTS
    row_tile, output_tile = program // across, program % across
    outputs = indices(output_tile, OUTPUTS)[None, :]
    if FORM.single:
        chunks = 1
    packed += outputs * chunks * in_padded * CHUNK + tl.arange(0, INPUTS * CHUNK)[:, None]
    extras += outputs * in_padded * FORM.extras + tl.arange(0, INPUTS * FORM.extras)[:, None]
    total = tl.zeros((ROWS, OUTPUTS), dtype)
    x_next = load_tile(x, row_tile, 0, batch, in_features, ROWS, INPUTS)
    for step in range(in_padded // INPUTS):
        x_tile = x_next.to(dtype)
        x_next = load_tile(x, row_tile, step + 1, batch, in_features, ROWS, INPUTS)
        factor_tile = load_tile(factor, row_tile, step, batch, in_features, ROWS, INPUTS)
        own_knots = knots_of(knots, step, in_features, knot_count, INPUTS)
        extra_values = extra_columns(x_tile, own_knots, knot_count, FORM)
        extra_weights = tl.load(extras + step * INPUTS * FORM.extras)
        extra_left = _operand(extra_values, factor_tile, extra_weights.dtype, True)
        if not FORM.single:
            total = tl.dot(extra_left, extra_weights, total, PRECISION, out_dtype=dtype)
        for chunk in range(chunks):
            values = basis_columns(x_tile, own_knots, knot_count, chunk, FORM)
            weights = tl.load(
                packed + (tl.cast(in_padded, tl.int64) * chunk + step * INPUTS) * CHUNK
            )
            left = _operand(values, factor_tile, weights.dtype, False)
            if FORM.single:  # in this order, the next step's basis overlaps the larger product
                total = tl.dot(extra_left, extra_weights, total, PRECISION, out_dtype=dtype)
            total = tl.dot(left, weights, total, PRECISION, out_dtype=dtype)
    store_tile(y, row_tile, output_tile, batch, out_features, total)


@triton.jit(do_not_specialize=_SIZES)
def input_gradient_kernel(
    x: tl.tensor,
    factor: tl.tensor | None,
    knots: tl.tensor,
    packed: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    batch: int,
    in_features: int,
    out_features: int,
    knot_count: int,
    chunks: int,
    in_padded: int,
    out_padded: int,
    FORM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """A program owns a tile of x. It weights each column of `grad @ packedᵀ` by its function."""
    dtype: tl.constexpr = knots.dtype.element_ty
    program, across = tl.program_id(0), in_padded // INPUTS
    row_tile, input_tile = program // across, program % across
    x_tile = load_tile(x, row_tile, input_tile, batch, in_features, ROWS, INPUTS).to(dtype)
    own_knots = knots_of(knots, input_tile, in_features, knot_count, INPUTS)
    # Column by column, which leaves all those of an input in one thread's share of the product.
    places = tl.arange(0, CHUNK * INPUTS)[None, :]
    lines = (input_tile * INPUTS + places % INPUTS).to(tl.int64) * CHUNK + places // INPUTS
    total = tl.zeros((ROWS, INPUTS), dtype)
    for chunk in tl.range(1 if FORM.single else chunks, disable_licm=True):
        sources = packed + (lines + chunk * tl.cast(in_padded, tl.int64) * CHUNK) * out_padded
        pulled = tl.zeros((ROWS, CHUNK * INPUTS), dtype)
        for step in range(tl.cdiv(out_features, OUTPUTS)):
            weights = tl.load(sources + tl.arange(0, OUTPUTS)[:, None] + step * OUTPUTS)
            grad_tile = load_tile(grad, row_tile, step, batch, out_features, ROWS, OUTPUTS)
            pulled = tl.dot(
                grad_tile.to(weights.dtype), weights, pulled, PRECISION, out_dtype=dtype
            )
        by_column = _unstack(tl.permute(tl.reshape(pulled, (ROWS, CHUNK, INPUTS)), (0, 2, 1)))
        # This makes Triton move x to the product's threads, and not every basis value.
        moved = x_tile + 0 * by_column[0]
        values = basis_columns(moved, own_knots, knot_count, chunk, FORM)
        if FORM.has_base:
            values = (tl.where(chunk == 0, activation(moved, FORM), values[0]),) + values[1:]
        for n in tl.static_range(CHUNK):
            total += values[n] * by_column[n]
    if factor is not None:
        total *= load_tile(factor, row_tile, input_tile, batch, in_features, ROWS, INPUTS).to(dtype)
    store_tile(grad_x, row_tile, input_tile, batch, in_features, total)


@triton.jit(do_not_specialize=(*_SIZES, "steps"))
def weight_gradient_kernel(
    x: tl.tensor,
    factor: tl.tensor | None,
    knots: tl.tensor,
    grad: tl.tensor,
    sums: tl.tensor,  # (parts, lines, out)
    batch: int,
    in_features: int,
    out_features: int,
    knot_count: int,
    chunks: int,
    in_padded: int,
    out_padded: int,
    steps: int,
    FORM: tl.constexpr,
    OPERAND: tl.constexpr,
    EXTRA_OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """A program owns a tile of the packed weights, and walks down one part of the batch."""
    dtype: tl.constexpr = knots.dtype.element_ty
    program, across, down = tl.program_id(0), out_padded // OUTPUTS, in_padded // INPUTS
    input_tile, output_tile = program // across % down, program % across
    chunk = 0 if FORM.single else program // (across * down) % chunks
    part = program // (across * down * chunks)
    own_knots = knots_of(knots, input_tile, in_features, knot_count, INPUTS)

    total = tl.zeros((OUTPUTS, INPUTS * CHUNK), dtype)
    extra_total = tl.zeros((OUTPUTS, INPUTS * FORM.extras), dtype)
    x_next = load_tile(x, part * steps, input_tile, batch, in_features, ROWS, INPUTS)
    for row_tile in range(part * steps, (part + 1) * steps):
        x_tile = x_next.to(dtype)
        x_next = load_tile(x, row_tile + 1, input_tile, batch, in_features, ROWS, INPUTS)
        factor_tile = load_tile(factor, row_tile, input_tile, batch, in_features, ROWS, INPUTS)
        grad_tile = load_tile(grad, row_tile, output_tile, batch, out_features, ROWS, OUTPUTS)
        values = basis_columns(x_tile, own_knots, knot_count, chunk, FORM)
        right = _operand(values, factor_tile, OPERAND, False)
        total = tl.dot(tl.trans(grad_tile.to(OPERAND)), right, total, PRECISION, out_dtype=dtype)
        values = extra_columns(x_tile, own_knots, knot_count, FORM)
        right = _operand(values, factor_tile, EXTRA_OPERAND, True)
        extra_total = tl.dot(
            tl.trans(grad_tile.to(EXTRA_OPERAND)), right, extra_total, PRECISION, out_dtype=dtype
        )

    basis_lines = tl.cast(chunks, tl.int64) * in_padded * CHUNK
    sums += part * (basis_lines + in_padded * FORM.extras) * out_padded
    sums += indices(output_tile, OUTPUTS)[:, None]
    lines = indices(chunk * down + input_tile, INPUTS * CHUNK)[None, :]
    tl.store(sums + lines * out_padded, total)
    if chunk == 0:
        extra_lines = basis_lines + indices(input_tile, INPUTS * FORM.extras)[None, :]
        tl.store(sums + extra_lines * out_padded, extra_total)


@triton.jit
def _operand(
    values: tl.tuple, factor: tl.tensor, dtype: tl.constexpr, EXTRAS: tl.constexpr
) -> tl.tensor:
    """`(rows, inputs · columns)`, with the factor on every column but the bias's."""
    scaled = ()
    for n in tl.static_range(len(values)):
        value = values[n] if EXTRAS and n == 1 else values[n] * factor.to(values[n].dtype)
        scaled = scaled + (value.to(dtype),)
    return side_by_side(scaled)


@triton.jit
def _unstack(tile: tl.tensor) -> tl.tuple:
    """The chunk on the last of three axes, as columns."""
    values = (tl.reshape(tile, (tile.shape[0], tile.shape[1], 2, 2, 2)),)
    for _ in tl.static_range(3):
        evens, odds = (), ()
        for n in tl.static_range(len(values)):
            even, odd = tl.split(values[n])
            evens, odds = evens + (even,), odds + (odd,)
        values = evens + odds
    return values
