"""Kernels that lay the weights out as one product's operand, and read its gradient back.

An operand has a line for each `(chunk, input, column)`, and then one for each `(input, extra)`. It
is padded with zeros to whole tiles, so the products read it aligned and without masks.
"""

import triton
import triton.language as tl

from kan_kernels.backends.triton.columns import CHUNK, bsplines, grid_ends, stack

INPUTS = tl.constexpr(8)
OUTPUTS = tl.constexpr(64)

_SIZES = ("in_features", "knot_count", "count", "chunks")


@triton.jit(do_not_specialize=_SIZES)
def pack_kernel(
    knots: tl.tensor,
    coefficients: tl.tensor,
    scale: tl.tensor | None,
    base_weight: tl.tensor | None,
    bias: tl.tensor | None,
    packed: tl.tensor,
    extras: tl.tensor | None,  # without them, column 0 takes the base weight
    in_features: int,
    out_features: int,
    knot_count: int,
    count: int,
    chunks: int,
    in_padded: int,
    out_padded: int,
    FORM: tl.constexpr,
) -> None:
    """With extras the operands are `(out, lines)`, otherwise `(lines, out)`."""
    dtype: tl.constexpr = knots.dtype.element_ty
    inputs, outputs, is_edge = _edge_tile(in_features, out_features, out_padded)
    edges = inputs * out_features + outputs
    scale_tile = _load_or(scale, edges, is_edge, 1, dtype)
    base_tile = _load_or(base_weight, edges, is_edge, 0, dtype)
    below, above = tl.zeros_like(base_tile), tl.zeros_like(base_tile)
    for chunk in tl.range(chunks, num_stages=1):
        columns = tl.arange(0, CHUNK)[None, :, None]
        functions = columns + chunk * CHUNK - FORM.shift
        sources = coefficients + (inputs * count + functions) * out_features + outputs
        tile = tl.load(sources, is_edge & (functions >= 0) & (functions < count), 0.0).to(dtype)
        if FORM.differenced:
            has_lower = is_edge & (functions > 0) & (functions <= count)
            tile -= tl.load(sources - out_features, has_lower, 0.0).to(dtype)
        tile *= scale_tile
        if FORM.tails:
            low, high = _end_slopes(knots, inputs, in_features, knot_count, chunk, FORM)
            below += tl.sum(low * tile, 1, keep_dims=True)
            above += tl.sum(high * tile, 1, keep_dims=True)
        lines = (inputs + chunk * tl.cast(in_padded, tl.int64)) * CHUNK + columns
        if extras is not None:
            tl.store(packed + outputs * chunks * in_padded * CHUNK + lines, tile)
        else:
            if FORM.has_base:
                tile = tl.where(columns + chunk * CHUNK == 0, base_tile, tile)
            tl.store(packed + lines * out_padded + outputs, tile)

    if extras is not None:
        kinds = tl.arange(0, FORM.extras)[None, :, None]
        bias_tile = _load_or(bias, edges, is_edge & (inputs == 0), 0, dtype)
        extra_tile = tl.where(kinds == 0, base_tile, bias_tile)
        extra_tile = tl.where(kinds < 2, extra_tile, tl.where(kinds == 2, below, above))
        tl.store(extras + (outputs * in_padded + inputs) * FORM.extras + kinds, extra_tile)


@triton.jit(do_not_specialize=_SIZES)
def unpack_kernel(
    knots: tl.tensor,
    coefficients: tl.tensor,
    scale: tl.tensor | None,
    sums: tl.tensor,  # the operand's gradient, `(lines, out)`
    grad_coefficients: tl.tensor | None,
    grad_scale: tl.tensor | None,
    grad_base_weight: tl.tensor | None,
    grad_bias: tl.tensor | None,
    in_features: int,
    out_features: int,
    knot_count: int,
    count: int,
    chunks: int,
    in_padded: int,
    out_padded: int,
    FORM: tl.constexpr,
) -> None:
    dtype: tl.constexpr = knots.dtype.element_ty
    inputs, outputs, is_edge = _edge_tile(in_features, out_features, out_padded)
    edges = inputs * out_features + outputs
    extra_lines = tl.cast(chunks, tl.int64) * in_padded * CHUNK + inputs * FORM.extras
    extras = sums + extra_lines * out_padded + outputs
    if grad_base_weight is not None:
        tl.store(grad_base_weight + edges, tl.load(extras), is_edge)
    if grad_bias is not None:
        tl.store(grad_bias + edges, tl.load(extras + out_padded), is_edge & (inputs == 0))

    scale_tile = _load_or(scale, edges, is_edge, 1, dtype)
    by_scale = tl.zeros_like(scale_tile)
    for chunk in tl.range(chunks, num_stages=1):
        columns = tl.arange(0, CHUNK)[None, :, None]
        lines = (inputs + chunk * tl.cast(in_padded, tl.int64)) * CHUNK + columns
        tile = tl.load(sums + lines * out_padded + outputs)
        if FORM.tails:
            low, high = _end_slopes(knots, inputs, in_features, knot_count, chunk, FORM)
            tile += low * tl.load(extras + 2 * out_padded) + high * tl.load(extras + 3 * out_padded)
        functions = columns + chunk * CHUNK
        places = (inputs * count + functions) * out_features + outputs
        exists = is_edge & (functions < count)
        if grad_coefficients is not None:
            tl.store(grad_coefficients + places, tile * scale_tile, exists)
        if grad_scale is not None:
            products = tile * tl.load(coefficients + places, exists).to(dtype)
            by_scale += tl.sum(tl.where(exists, products, 0.0), 1, keep_dims=True)
    if grad_scale is not None:
        tl.store(grad_scale + edges, by_scale, is_edge)


@triton.jit
def _edge_tile(in_features: int, out_features: int, out_padded: int) -> tl.tuple:
    """This program's inputs and outputs, on the first and last of three axes."""
    program, across = tl.program_id(0).to(tl.int64), out_padded // OUTPUTS
    inputs = (program // across * INPUTS + tl.arange(0, INPUTS))[:, None, None]
    outputs = (program % across * OUTPUTS + tl.arange(0, OUTPUTS))[None, None, :]
    return inputs, outputs, (inputs < in_features) & (outputs < out_features)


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
def _end_slopes(
    knots: tl.tensor,
    inputs: tl.tensor,
    in_features: int,
    knot_count: int,
    chunk: int,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The slopes of a chunk's functions at each end of the grid, as `(inputs, CHUNK, 1)`."""
    knots += tl.reshape(tl.minimum(inputs, in_features - 1), (INPUTS, 1)) * knot_count
    low, high = grid_ends(knots, knot_count, FORM)
    ends = tl.where(tl.arange(0, 2)[None, :] == 0, low, high)
    slopes = stack(bsplines(ends, knots, knot_count, chunk * CHUNK, FORM, 1))
    at_low, at_high = tl.split(tl.permute(slopes, (0, 2, 1)))
    return at_low[:, :, None], at_high[:, :, None]
