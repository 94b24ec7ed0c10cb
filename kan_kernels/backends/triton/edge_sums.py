"""Per-edge sums. A program makes one input's φ for a tile of rows and outputs by a thin product.

The product has 16 lines for each chunk: its basis functions, the activation, and zeros. It does
not use tensor cores in float32: they round towards zero, and that bias adds up over a batch.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kan_kernels.backends.interface import EdgeSumFields
from kan_kernels.backends.triton.blocks import indices, load_tile, store_tile
from kan_kernels.backends.triton.columns import (
    CHUNK,
    activation,
    basis_columns,
    basis_table,
    knots_of,
    side_by_side,
)
from kan_kernels.backends.triton.device import aligned, fresh_copy, launch
from kan_kernels.backends.triton.form import Form, plain_form
from kan_kernels.backends.triton.tiles import EDGE_SUMS, count_tiles, split_batch
from kan_kernels.bases.options import EdgeOptions

LINES = tl.constexpr(2 * CHUNK.value)
ROWS = tl.constexpr(EDGE_SUMS.rows)
OUTPUTS = tl.constexpr(EDGE_SUMS.outputs)
PRECISION = tl.constexpr("ieee")

_SIZES = ("batch", "in_features", "knot_count", "chunks", "steps")


@triton.jit(do_not_specialize=_SIZES)
def edge_sums_kernel(
    x: tl.tensor,
    knots: tl.tensor,
    weights: tl.tensor,  # (in, chunks, LINES, out)
    pivot: tl.tensor,
    sums: tl.tensor,  # (parts, 3, in, out)
    batch: int,
    in_features: int,
    out_features: int,
    knot_count: int,
    chunks: int,
    steps: int,
    FORM: tl.constexpr,
) -> None:
    """A program owns one input's edges to a tile of outputs, for one part of the batch."""
    program, across = tl.program_id(0), tl.cdiv(out_features, OUTPUTS)
    source, part = (program % in_features).to(tl.int64), program // in_features // across
    output_tile = program // in_features % across
    knots = knots_of(knots, source, in_features, knot_count, 1)
    weights += source * chunks * LINES * out_features
    pivot_tile = load_tile(pivot, source, output_tile, in_features, out_features, 1, OUTPUTS)
    # In float64, since a part may have thousands of tiles.
    magnitudes = tl.zeros((1, OUTPUTS), tl.float64)
    shifts, squares = magnitudes, magnitudes
    for row_tile in range(part * steps, (part + 1) * steps):
        x_tile = load_tile(x, row_tile, source, batch, in_features, ROWS, 1).to(pivot_tile.dtype)
        phi = _edge_values(
            x_tile, knots, weights, output_tile, out_features, knot_count, chunks, FORM
        )
        exists = indices(row_tile, ROWS)[:, None] < batch
        shifted = tl.where(exists, phi - pivot_tile, 0.0)
        magnitudes += tl.sum(tl.where(exists, tl.abs(phi), 0.0), 0, keep_dims=True)
        shifts += tl.sum(shifted, 0, keep_dims=True)
        squares += tl.sum(shifted * shifted, 0, keep_dims=True)
    edges = tl.cast(in_features, tl.int64) * out_features
    totals = (magnitudes, shifts, squares)
    for n in tl.static_range(3):
        plane = sums + (part * 3 + n) * edges
        store_tile(plane, source, output_tile, in_features, out_features, totals[n])


@triton.jit(do_not_specialize=_SIZES)
def edge_sums_backward_kernel(
    x: tl.tensor,
    knots: tl.tensor,
    weights: tl.tensor,
    pivot: tl.tensor,
    grad: tl.tensor,  # (3, in, out)
    grad_x: tl.tensor | None,
    grad_weights: tl.tensor | None,  # (parts, in, chunks, LINES, out), zero at the start
    batch: int,
    in_features: int,
    out_features: int,
    knot_count: int,
    chunks: int,
    steps: int,
    FORM: tl.constexpr,
    SLOPES: tl.constexpr,  # the form of the next derivative
) -> None:
    """A program owns one input for one part of the batch, so it alone adds to their gradients."""
    dtype: tl.constexpr = knots.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    source, part = program % in_features, program // in_features
    lines, edges = chunks * LINES, tl.cast(in_features, tl.int64) * out_features
    knots = knots_of(knots, source, in_features, knot_count, 1)
    weights += source * lines * out_features
    for row_tile in range(part * steps, (part + 1) * steps):
        x_tile = load_tile(x, row_tile, source, batch, in_features, ROWS, 1).to(dtype)
        by_x = tl.zeros((ROWS, LINES), dtype)
        for output_tile in range(tl.cdiv(out_features, OUTPUTS)):
            phi = _edge_values(
                x_tile, knots, weights, output_tile, out_features, knot_count, chunks, FORM
            )
            place = (source, output_tile, in_features, out_features)
            by_magnitude = load_tile(grad, *place, 1, OUTPUTS)
            by_phi = tl.where(phi > 0, by_magnitude, tl.where(phi < 0, -by_magnitude, 0.0))
            by_phi += load_tile(grad + edges, *place, 1, OUTPUTS)
            shifted = phi - load_tile(pivot, *place, 1, OUTPUTS)
            by_phi += 2 * load_tile(grad + 2 * edges, *place, 1, OUTPUTS) * shifted
            by_phi = tl.where(indices(row_tile, ROWS)[:, None] < batch, by_phi, 0.0)
            for chunk in range(1 if FORM.single else chunks):
                spot = (chunk, output_tile, lines, out_features)
                if grad_x is not None:
                    tile = tl.trans(load_tile(weights, *spot, LINES, OUTPUTS))
                    pulled = tl.dot(by_phi, tile, None, PRECISION, out_dtype=dtype)
                    by_x += pulled * _operand(x_tile, knots, knot_count, chunk, SLOPES)
                if grad_weights is not None:
                    own = grad_weights + program * lines * out_features
                    left = tl.trans(_operand(x_tile, knots, knot_count, chunk, FORM))
                    added = tl.dot(left, by_phi, None, PRECISION, out_dtype=dtype)
                    store_tile(own, *spot, load_tile(own, *spot, LINES, OUTPUTS) + added)
        if grad_x is not None:
            total = tl.sum(by_x, 1, keep_dims=True)
            store_tile(grad_x, row_tile, source, batch, in_features, total)
        tl.debug_barrier()  # other threads may read these sums for the next rows


@triton.jit
def _edge_values(
    x: tl.tensor,
    knots: tl.tensor,
    weights: tl.tensor,
    output_tile: int,
    out_features: int,
    knot_count: int,
    chunks: int,
    FORM: tl.constexpr,
) -> tl.tensor:
    phi = tl.zeros((x.shape[0], OUTPUTS), x.dtype)
    for chunk in range(1 if FORM.single else chunks):
        tile = load_tile(weights, chunk, output_tile, chunks * LINES, out_features, LINES, OUTPUTS)
        left = _operand(x, knots, knot_count, chunk, FORM)
        phi = tl.dot(left, tile, phi, PRECISION, out_dtype=x.dtype)
    return phi


@triton.jit
def _operand(
    x: tl.tensor, knots: tl.tensor, knot_count: int, chunk: int, FORM: tl.constexpr
) -> tl.tensor:
    table = basis_table(knots, knot_count, chunk, FORM)
    values = basis_columns(x, table, chunk, FORM) + (activation(x, FORM),)
    return side_by_side(values + (tl.zeros_like(x),) * (CHUNK.value - 1))


def forward(
    options: EdgeOptions,
    x: Tensor,
    knots: Tensor,
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
    pivot: Tensor,
) -> Tensor:
    in_features, count, out_features = coefficients.shape
    form = plain_form(options, count, base_weight is not None)
    chunks = form.chunks(count)
    programs = in_features * count_tiles(out_features, EDGE_SUMS.outputs)
    parts, steps = split_batch(len(x), EDGE_SUMS.rows, programs, x.device)
    weights = _pack(coefficients, scale, base_weight, form, knots.dtype)
    sums = pivot.new_empty(parts, 3, in_features, out_features)
    launch(
        edge_sums_kernel,
        parts * programs,
        aligned(x, knots, weights, pivot, sums),
        *(len(x), in_features, out_features, knots.shape[1], chunks, steps, form),
        **EDGE_SUMS.settings,
    )
    return sums.sum(0)


def backward(
    options: EdgeOptions,
    needs: EdgeSumFields[bool],
    grad: Tensor,
    x: Tensor,
    knots: Tensor,
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
    pivot: Tensor,
) -> list[Tensor | None]:
    in_features, count, out_features = coefficients.shape
    form = plain_form(options, count, base_weight is not None)
    chunks = form.chunks(count)
    wants_weights = needs.coefficients or needs.scale or needs.base_weight
    slopes = plain_form(options.differentiated(), count, base_weight is not None)
    parts, steps = split_batch(len(x), EDGE_SUMS.rows, in_features, x.device)
    weights = _pack(coefficients, scale, base_weight, form, knots.dtype)
    grad_x = x.new_empty(x.shape) if needs.x else None
    sums = weights.new_zeros(parts, *weights.shape) if wants_weights else None
    launch(
        edge_sums_backward_kernel,
        parts * in_features,
        aligned(x, knots, weights, pivot, grad, grad_x, sums),
        *(len(x), in_features, out_features, knots.shape[1], chunks, steps, form, slopes),
        **EDGE_SUMS.settings,
    )
    by_coefficients = by_scale = by_base = None
    if sums is not None:
        sums = sums.sum(0)
        by_product = sums[:, :, : CHUNK.value].flatten(1, 2)[:, :count]
        if form.fourier:
            by_product = _interleaved(by_product, form.degree)
        if needs.coefficients:
            by_coefficients = by_product if scale is None else by_product * scale.unsqueeze(1)
        if needs.scale:
            by_scale = (by_product * coefficients).sum(1)
        if needs.base_weight:
            by_base = sums[:, 0, CHUNK.value]
    found = (by_coefficients, by_scale, by_base)
    fresh = (each if each is None else fresh_copy(each, coefficients.dtype) for each in found)
    return [grad_x, None, *fresh, None]


def _pack(
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
    form: Form,
    dtype: torch.dtype,
) -> Tensor:
    weights, chunks = coefficients.to(dtype), form.chunks(coefficients.shape[1])
    if form.fourier:  # the kernels keep each cosine beside its sine
        weights = _interleaved(weights, 2)
    if scale is not None:
        weights = weights * scale.unsqueeze(1)
    weights = F.pad(weights, (0, 0, 0, chunks * CHUNK.value - weights.shape[1]))
    weights = F.pad(weights.unflatten(1, (chunks, -1)), (0, 0, 0, CHUNK.value))
    if base_weight is not None:
        weights[:, 0, CHUNK.value] = base_weight
    return weights


def _interleaved(weights: Tensor, runs: int) -> Tensor:
    """Cut the functions into equal runs, and take one from each in turn."""
    return weights.unflatten(1, (runs, -1)).transpose(1, 2).flatten(1, 2)
