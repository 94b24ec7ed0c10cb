"""Device functions for the three products of a layer of edges. `layout.py` has their operands.

The basis is always a product's right operand, which Hopper reads from shared memory. As the left
one it would stay in registers, where Triton 3.6 lets the next step overwrite it while the product
is still running (triton-lang/triton#9433).
"""

# Triton builds a list of tiles by growing a tuple.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from kan_kernels.backends.triton.blocks import (
    as_operand,
    indices,
    load_points,
    load_tile,
    store_tile,
)
from kan_kernels.backends.triton.columns import (
    CHUNK,
    activation,
    basis_columns,
    basis_table,
    extra_columns,
    knots_of,
    side_by_side,
)
from kan_kernels.backends.triton.even_splines import are_even, even_cubics
from kan_kernels.backends.triton.layout import Sizes, layout_of
from kan_kernels.backends.triton.packing import load_table

_THREADS = tl.constexpr(128)  # the fewest that a program has


@triton.jit
def output(
    program: int,
    x: tl.tensor,
    factor: tl.tensor | None,
    knots: tl.tensor,
    packed: tl.tensor,
    extras: tl.tensor,
    tables: tl.tensor,
    y: tl.tensor,
    sums: tl.tensor,  # (parts, batch, out); it takes the place of y if there are several parts
    steps: int,
    sizes: Sizes,
    PRODUCT: tl.constexpr,
) -> None:
    """A program owns a tile of y, and walks along one part of the inputs."""
    FORM: tl.constexpr = PRODUCT.form
    ROWS: tl.constexpr = PRODUCT.tile.rows
    INPUTS: tl.constexpr = PRODUCT.tile.inputs
    OUTPUTS: tl.constexpr = PRODUCT.tile.outputs
    shape = layout_of(sizes, PRODUCT)
    parts = tl.cdiv(shape.input_tiles, steps)
    output_tile, part = program % shape.output_tiles, program // shape.output_tiles % parts
    row_tile = program // (shape.output_tiles * parts)
    first, last = part * steps, tl.minimum((part + 1) * steps, shape.input_tiles)
    outputs = indices(output_tile, OUTPUTS)[:, None]
    packed += outputs * INPUTS * CHUNK + tl.arange(0, INPUTS * CHUNK)[None, :]
    extras += outputs * INPUTS * FORM.extras + tl.arange(0, INPUTS * FORM.extras)[None, :]

    total = tl.zeros((OUTPUTS, ROWS), tables.dtype.element_ty)
    is_even = are_even(knots, first * INPUTS, last * INPUTS, sizes, FORM, _THREADS)
    walk = (x, factor, tables, is_even, row_tile, first, last, sizes)
    if FORM.single:
        total = _add_inputs(total, packed, extras, 0, *walk, PRODUCT)
    else:
        for chunk in range(shape.chunks):
            total = _add_inputs(total, packed, None, chunk, *walk, PRODUCT)
        total = _add_inputs(total, None, extras, 0, *walk, PRODUCT)

    place = (row_tile, output_tile, sizes.batch, sizes.out_features)
    if parts == 1:
        store_tile(y, *place, tl.trans(total))
    else:
        own = sums + tl.cast(part, tl.int64) * sizes.batch * sizes.out_features
        store_tile(own, *place, tl.trans(total))


@triton.jit
def _add_inputs(
    total: tl.tensor,
    packed: tl.tensor | None,
    extras: tl.tensor | None,
    chunk: int,
    x: tl.tensor,
    factor: tl.tensor | None,
    tables: tl.tensor,
    is_even: tl.tensor,
    row_tile: int,
    first: int,
    last: int,
    sizes: Sizes,
    PRODUCT: tl.constexpr,
) -> tl.tensor:
    """Add one chunk of the basis, the extra columns, or both, for a range of input tiles."""
    FORM: tl.constexpr = PRODUCT.form
    ROWS: tl.constexpr = PRODUCT.tile.rows
    INPUTS: tl.constexpr = PRODUCT.tile.inputs
    PRECISION: tl.constexpr = PRODUCT.precision
    shape, batch, in_features = layout_of(sizes, PRODUCT), sizes.batch, sizes.in_features
    tl.assume(first < last)  # or ptxas serialises the products, for the sake of an empty loop
    x_next = load_points(x, row_tile, first, batch, in_features, ROWS, INPUTS)
    for step in range(first, last):
        x_tile = x_next.to(total.dtype)
        x_next = load_points(x, row_tile, step + 1, batch, in_features, ROWS, INPUTS)
        factor_tile = load_points(factor, row_tile, step, batch, in_features, ROWS, INPUTS)
        block = tl.cast(chunk, tl.int64) * shape.input_tiles + step
        table = load_table(tables, block, FORM, INPUTS)
        edges = block * shape.out_padded * INPUTS
        if packed is not None:
            weights = tl.load(packed + edges * CHUNK)
            points = (x_tile, factor_tile, table, chunk, is_even, sizes.knot_count)
            right = _basis_operand(*points, weights.dtype, PRODUCT)
        if extras is not None:
            extra_weights = tl.load(extras + edges * FORM.extras)
            values = extra_columns(x_tile, table, FORM)
            extra_right = _operand(values, factor_tile, extra_weights.dtype, PRECISION, True)
        if extras is not None:
            total = _dot(extra_weights, tl.trans(extra_right), total, PRECISION)
        if packed is not None:
            total = _dot(weights, tl.trans(right), total, PRECISION)
    return total


@triton.jit
def input_gradient(
    program: int,
    x: tl.tensor,
    factor: tl.tensor | None,
    packed: tl.tensor,
    tables: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    sizes: Sizes,
    PRODUCT: tl.constexpr,
) -> None:
    """A program owns a tile of x. It weights each column of `grad @ packedᵀ` by its function."""
    FORM: tl.constexpr = PRODUCT.form
    ROWS: tl.constexpr = PRODUCT.tile.rows
    INPUTS: tl.constexpr = PRODUCT.tile.inputs
    OUTPUTS: tl.constexpr = PRODUCT.tile.outputs
    PRECISION: tl.constexpr = PRODUCT.precision
    dtype: tl.constexpr = tables.dtype.element_ty
    shape = layout_of(sizes, PRODUCT)
    row_tile, input_tile = program // shape.input_tiles, program % shape.input_tiles
    place = (row_tile, input_tile, sizes.batch, sizes.in_features)
    x_tile = load_points(x, *place, ROWS, INPUTS).to(dtype)
    total = tl.zeros((ROWS, INPUTS), dtype)
    tl.assume(shape.output_tiles > 0)
    for chunk in tl.range(shape.chunks, disable_licm=True):
        # Column by column, which leaves all those of an input in one thread's share of the product.
        block = tl.cast(chunk, tl.int64) * shape.input_tiles + input_tile
        lines = packed + indices(block, CHUNK * INPUTS)[None, :] * shape.out_padded
        pulled = tl.zeros((ROWS, CHUNK * INPUTS), dtype)
        for step in range(shape.output_tiles):
            weights = tl.load(lines + tl.arange(0, OUTPUTS)[:, None] + step * OUTPUTS)
            left = load_tile(grad, row_tile, step, sizes.batch, sizes.out_features, ROWS, OUTPUTS)
            left = as_operand(left, weights.dtype, PRECISION)
            pulled = _dot(left, weights, pulled, PRECISION)
            if PRECISION == "tf32" and weights.dtype == tl.float32:
                pulled += 0.0  # rounding put `left` in registers, so wait for the product
        by_column = _unstack(tl.permute(tl.reshape(pulled, (ROWS, CHUNK, INPUTS)), (0, 2, 1)))
        # This makes Triton move x to the product's threads, and not every basis value.
        moved = x_tile + 0 * by_column[0]
        values = basis_columns(moved, load_table(tables, block, FORM, INPUTS), chunk, FORM)
        if FORM.has_base:
            values = (tl.where(chunk == 0, activation(moved, FORM), values[0]),) + values[1:]
        for n in tl.static_range(CHUNK):
            total += values[n] * by_column[n]
    if factor is not None:
        total *= load_points(factor, *place, ROWS, INPUTS).to(dtype)
    store_tile(grad_x, *place, total)


@triton.jit
def weight_gradient(
    program: int,
    x: tl.tensor,
    factor: tl.tensor | None,
    knots: tl.tensor,
    grad: tl.tensor,
    sums: tl.tensor,
    steps: int,
    sizes: Sizes,
    PRODUCT: tl.constexpr,
) -> None:
    """A program owns a tile of the packed weights, and walks down one part of the batch."""
    FORM: tl.constexpr = PRODUCT.form
    INPUTS: tl.constexpr = PRODUCT.tile.inputs
    OUTPUTS: tl.constexpr = PRODUCT.tile.outputs
    shape = layout_of(sizes, PRODUCT)
    blocks = shape.chunks * shape.input_tiles
    output_tile, block = program % shape.output_tiles, program // shape.output_tiles % blocks
    chunk, input_tile = 0 if FORM.single else block // shape.input_tiles, block % shape.input_tiles
    part = program // (shape.output_tiles * blocks)
    walk = (x, factor, knots, grad, input_tile, output_tile, chunk, part * steps, steps, sizes)
    total, extra_total = _add_rows(*walk, PRODUCT)

    basis_lines = tl.cast(blocks, tl.int64) * INPUTS * CHUNK
    part_lines = basis_lines + shape.input_tiles * INPUTS * FORM.extras
    sums += part * part_lines * shape.out_padded + indices(output_tile, OUTPUTS)[:, None]
    tl.store(sums + indices(block, INPUTS * CHUNK)[None, :] * shape.out_padded, total)
    if chunk == 0:
        extra_lines = basis_lines + indices(input_tile, INPUTS * FORM.extras)[None, :]
        tl.store(sums + extra_lines * shape.out_padded, extra_total)


@triton.jit
def _add_rows(
    x: tl.tensor,
    factor: tl.tensor | None,
    knots: tl.tensor,
    grad: tl.tensor,
    input_tile: int,
    output_tile: int,
    chunk: int,
    first: int,
    steps: int,
    sizes: Sizes,
    PRODUCT: tl.constexpr,
) -> tl.tuple:
    """`gradᵀ` times one chunk of the basis and times the extra columns, over some tiles of rows."""
    FORM: tl.constexpr = PRODUCT.form
    ROWS: tl.constexpr = PRODUCT.tile.rows
    INPUTS: tl.constexpr = PRODUCT.tile.inputs
    OUTPUTS: tl.constexpr = PRODUCT.tile.outputs
    PRECISION: tl.constexpr = PRODUCT.precision
    dtype: tl.constexpr = knots.dtype.element_ty
    operand: tl.constexpr = grad.dtype.element_ty if PRODUCT.half else dtype
    # The extra columns have any size, which float16 cannot hold.
    extra_operand: tl.constexpr = dtype if operand == tl.float16 else operand
    batch, in_features = sizes.batch, sizes.in_features
    own_knots = knots_of(knots, input_tile, in_features, sizes.knot_count, INPUTS)
    table = basis_table(own_knots, sizes.knot_count, chunk, FORM)
    is_even = are_even(knots, input_tile * INPUTS, (input_tile + 1) * INPUTS, sizes, FORM, INPUTS)
    total = tl.zeros((OUTPUTS, INPUTS * CHUNK), dtype)
    extra_total = tl.zeros((OUTPUTS, INPUTS * FORM.extras), dtype)
    tl.assume(first < first + steps)
    x_next = load_points(x, first, input_tile, batch, in_features, ROWS, INPUTS)
    for row_tile in range(first, first + steps):
        x_tile = x_next.to(dtype)
        x_next = load_points(x, row_tile + 1, input_tile, batch, in_features, ROWS, INPUTS)
        factor_tile = load_points(factor, row_tile, input_tile, batch, in_features, ROWS, INPUTS)
        grad_tile = load_tile(grad, row_tile, output_tile, batch, sizes.out_features, ROWS, OUTPUTS)
        points = (x_tile, factor_tile, table, chunk, is_even, sizes.knot_count)
        right = _basis_operand(*points, operand, PRODUCT)
        values = extra_columns(x_tile, table, FORM)
        extra_right = _operand(values, factor_tile, extra_operand, PRECISION, True)
        total = _dot(tl.trans(as_operand(grad_tile, operand, PRECISION)), right, total, PRECISION)
        left = tl.trans(as_operand(grad_tile, extra_operand, PRECISION))
        extra_total = _dot(left, extra_right, extra_total, PRECISION)
    return total, extra_total


@triton.jit
def _basis_operand(
    x: tl.tensor,
    factor: tl.tensor,
    table: tl.tuple,
    chunk: int,
    is_even: tl.tensor,
    knot_count: int,
    dtype: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> tl.tensor:
    FORM: tl.constexpr = PRODUCT.form
    PRECISION: tl.constexpr = PRODUCT.precision
    if FORM.has_even_shortcut and is_even:  # half precision never comes with a factor
        operand = side_by_side(even_cubics(x, table, knot_count, dtype)).to(dtype, bitcast=True)
    else:
        operand = _operand(basis_columns(x, table, chunk, FORM), factor, dtype, PRECISION, False)
    return operand


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(left, right, total, PRECISION, out_dtype=total.dtype)


@triton.jit
def _operand(
    values: tl.tuple,
    factor: tl.tensor,
    dtype: tl.constexpr,
    PRECISION: tl.constexpr,
    EXTRAS: tl.constexpr,
) -> tl.tensor:
    """`(rows, inputs · columns)`, with the factor on every column but the bias's."""
    scaled = ()
    for n in tl.static_range(len(values)):
        value = values[n] if EXTRAS and n == 1 else values[n] * factor.to(values[n].dtype)
        scaled = scaled + (value,)
    # Rounding comes last: Triton 3.6 fails to compile a reshape that feeds a product directly.
    return as_operand(side_by_side(scaled), dtype, PRECISION)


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
