"""Device functions that lay the weights out for a product, and read their gradient back.

`layout.py` describes the operands. Tiles here have three axes: inputs, columns and outputs.
"""

# Triton builds a list of tiles by growing a tuple.
# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

import triton
import triton.language as tl

from kan_kernels.backends.triton import form, layout
from kan_kernels.backends.triton.blocks import as_operand, indices, load_quad
from kan_kernels.backends.triton.columns import CHUNK, basis_table, functions_of, knots_of, stack
from kan_kernels.backends.triton.layout import Sizes, layout_of
from kan_kernels.backends.triton.splines import bsplines

OUTPUTS = tl.constexpr(layout.PACKED_OUTPUTS)
QUAD = tl.constexpr(form.QUAD)


class Weights(NamedTuple):
    """A layer's weights, or their gradients."""

    coefficients: tl.tensor
    scale: tl.tensor | None
    base_weight: tl.tensor | None
    bias: tl.tensor | None


@triton.jit
def pack(
    program: int,
    knots: tl.tensor,
    weights: Weights,
    packed: tl.tensor,
    extras: tl.tensor | None,  # without them, these are slope weights: column 0 takes the base
    tables: tl.tensor,
    sizes: Sizes,
    PRODUCT: tl.constexpr,
) -> None:
    """Pack one tile of edges. The programs of the first outputs also write the inputs' tables."""
    FORM: tl.constexpr = PRODUCT.form
    INPUTS: tl.constexpr = PRODUCT.tile.inputs
    PRECISION: tl.constexpr = PRODUCT.precision
    dtype: tl.constexpr = knots.dtype.element_ty
    shape, count, out_features = layout_of(sizes, PRODUCT), sizes.functions, sizes.out_features
    input_tile, inputs, outputs, is_edge = _edge_tile(program, sizes, shape.out_padded, INPUTS)
    own_knots = knots_of(knots, input_tile, sizes.in_features, sizes.knot_count, INPUTS)
    own, columns = tl.arange(0, INPUTS)[:, None, None], tl.arange(0, CHUNK)[None, :, None]
    edges = inputs * out_features + outputs
    scale = _load_or(weights.scale, edges, is_edge, 1, dtype)
    base = _load_or(weights.base_weight, edges, is_edge, 0, dtype)
    below, above = tl.zeros_like(base), tl.zeros_like(base)
    for chunk in tl.range(shape.chunks, num_stages=1):
        block = tl.cast(chunk, tl.int64) * shape.input_tiles + input_tile
        table = basis_table(own_knots, sizes.knot_count, chunk, FORM)
        if program % (shape.out_padded // OUTPUTS) == 0:
            _store_table(tables, block, table, FORM, INPUTS)
        functions = functions_of(columns + chunk * CHUNK, count, FORM)
        sources = weights.coefficients + (inputs * count + functions) * out_features + outputs
        tile = tl.load(sources, is_edge & (functions >= 0) & (functions < count), 0.0).to(dtype)
        if FORM.differenced:
            has_lower = is_edge & (functions > 0) & (functions <= count)
            tile -= tl.load(sources - out_features, has_lower, 0.0).to(dtype)
        tile *= scale
        if FORM.tails:
            low, high = _end_slopes(table, FORM)
            below += tl.sum(low * tile, 1, keep_dims=True)
            above += tl.sum(high * tile, 1, keep_dims=True)
        if extras is not None:
            places = ((block * shape.out_padded + outputs) * INPUTS + own) * CHUNK + columns
        else:
            if FORM.has_base:
                tile = tl.where(columns + chunk * CHUNK == 0, base, tile)
            places = ((block * CHUNK + columns) * INPUTS + own) * shape.out_padded + outputs
        tl.store(packed + places, as_operand(tile, packed.dtype.element_ty, PRECISION))

    if extras is not None:
        kinds = tl.arange(0, FORM.extras)[None, :, None]
        bias = _load_or(weights.bias, edges, is_edge & (inputs == 0), 0, dtype)
        extra = tl.where(kinds == 0, base, bias)
        extra = tl.where(kinds < 2, extra, tl.where(kinds == 2, below, above))
        lines = (tl.cast(input_tile, tl.int64) * shape.out_padded + outputs) * INPUTS + own
        extra = as_operand(extra, extras.dtype.element_ty, PRECISION)
        tl.store(extras + lines * FORM.extras + kinds, extra)


@triton.jit
def unpack(
    program: int,
    knots: tl.tensor,
    weights: Weights,
    sums: tl.tensor,
    parts: int,
    gradients: Weights,
    sizes: Sizes,
    PRODUCT: tl.constexpr,
) -> None:
    """Add up the parts of the operand's gradient, and turn it into one tile of edges' gradients."""
    FORM: tl.constexpr = PRODUCT.form
    INPUTS: tl.constexpr = PRODUCT.tile.inputs
    dtype: tl.constexpr = knots.dtype.element_ty
    shape, count, out_features = layout_of(sizes, PRODUCT), sizes.functions, sizes.out_features
    input_tile, inputs, outputs, is_edge = _edge_tile(program, sizes, shape.out_padded, INPUTS)
    own_knots = knots_of(knots, input_tile, sizes.in_features, sizes.knot_count, INPUTS)
    edges = inputs * out_features + outputs
    in_padded = tl.cast(shape.input_tiles, tl.int64) * INPUTS
    part_size = in_padded * (shape.chunks * CHUNK + FORM.extras) * shape.out_padded

    kinds = tl.arange(0, FORM.extras)[None, :, None]
    extra_lines = in_padded * shape.chunks * CHUNK + inputs * FORM.extras + kinds
    extra = sum_parts(sums + extra_lines * shape.out_padded + outputs, None, parts, part_size)
    if gradients.base_weight is not None:
        tl.store(gradients.base_weight + edges + 0 * kinds, extra, is_edge & (kinds == 0))
    if gradients.bias is not None:
        tl.store(gradients.bias + edges + 0 * kinds, extra, is_edge & (kinds == 1) & (inputs == 0))

    scale = _load_or(weights.scale, edges, is_edge, 1, dtype)
    by_scale = tl.zeros_like(scale)
    for chunk in tl.range(shape.chunks, num_stages=1):
        columns = tl.arange(0, CHUNK)[None, :, None]
        lines = (inputs + chunk * in_padded) * CHUNK + columns
        tile = sum_parts(sums + lines * shape.out_padded + outputs, None, parts, part_size)
        if FORM.tails:
            low, high = _end_slopes(basis_table(own_knots, sizes.knot_count, chunk, FORM), FORM)
            tile += low * tl.sum(tl.where(kinds == 2, extra, 0.0), 1, keep_dims=True)
            tile += high * tl.sum(tl.where(kinds == 3, extra, 0.0), 1, keep_dims=True)
        functions = functions_of(columns + chunk * CHUNK, count, FORM)
        places = (inputs * count + functions) * out_features + outputs
        exists = is_edge & (functions < count)
        tl.store(gradients.coefficients + places, tile * scale, exists)
        if gradients.scale is not None:
            products = tile * tl.load(weights.coefficients + places, exists).to(dtype)
            by_scale += tl.sum(tl.where(exists, products, 0.0), 1, keep_dims=True)
    if gradients.scale is not None:
        tl.store(gradients.scale + edges, by_scale, is_edge)


@triton.jit
def sum_parts(places: tl.tensor, mask: tl.tensor | None, parts: int, stride: int) -> tl.tensor:
    """The sum of `parts` tiles that lie `stride` apart, always in the same order."""
    total = tl.zeros(places.shape, places.dtype.element_ty)
    for part in tl.range(parts, num_stages=1, loop_unroll_factor=4):
        total += tl.load(places + tl.cast(part, tl.int64) * stride, mask)
    return total


@triton.jit
def load_table(tables: tl.tensor, block: int, FORM: tl.constexpr, INPUTS: tl.constexpr) -> tl.tuple:
    """What `basis_table` gave for this block when the weights were packed."""
    places = _table_places(tables, block, FORM, INPUTS)
    table = ()
    for quad in tl.static_range(tl.constexpr(FORM.quads)):
        table = table + load_quad(places + quad * INPUTS * QUAD)
    return table


@triton.jit
def _store_table(
    tables: tl.tensor, block: int, table: tl.tuple, FORM: tl.constexpr, INPUTS: tl.constexpr
) -> None:
    tl.static_assert((len(table) + QUAD - 1) // QUAD == FORM.quads)
    places = _table_places(tables, block, FORM, INPUTS)
    for n in tl.static_range(len(table)):
        tl.store(places + (n + n // QUAD * (INPUTS - 1) * QUAD), table[n])


@triton.jit
def _table_places(
    tables: tl.tensor, block: int, FORM: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    first = tl.cast(block, tl.int64) * (FORM.quads * INPUTS * QUAD)
    return tables + first + tl.arange(0, INPUTS)[None, :] * QUAD


@triton.jit
def _edge_tile(program: int, sizes: Sizes, out_padded: int, INPUTS: tl.constexpr) -> tl.tuple:
    """A program's tile of inputs, its inputs and outputs, and which of their edges exist."""
    input_tile, output_tile = program // (out_padded // OUTPUTS), program % (out_padded // OUTPUTS)
    inputs = indices(input_tile, INPUTS)[:, None, None]
    outputs = indices(output_tile, OUTPUTS)[None, None, :]
    is_edge = (inputs < sizes.in_features) & (outputs < sizes.out_features)
    return input_tile, inputs, outputs, is_edge


@triton.jit
def _load_or(
    weights: tl.tensor | None,
    places: tl.tensor,
    mask: tl.tensor,
    DEFAULT: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    if weights is None:
        tile = tl.full(places.shape, DEFAULT, dtype)
    else:
        tile = tl.load(weights + places, mask, 0.0).to(dtype)
    return tile


@triton.jit
def _end_slopes(table: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """The slopes of a chunk's functions at each end of the grid, as `(inputs, CHUNK, 1)`."""
    ends = tl.where(tl.arange(0, 2)[:, None] == 0, table[0], table[1])
    at_low, at_high = tl.split(tl.permute(stack(bsplines(ends, table, FORM, 1)), (1, 2, 0)))
    return at_low[:, :, None], at_high[:, :, None]
