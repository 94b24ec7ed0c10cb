"""Where a product's operands lie in memory, as both the host and the kernels see it.

An operand has a line for each column of each chunk of each input. It is padded with zeros to whole
tiles, so the products read it aligned and without masks. A block is one chunk of one tile of
inputs, and blocks are numbered chunk by chunk.

    forward weights     (blocks, outputs, inputs, CHUNK)
    extra weights       (input tiles, outputs, inputs, extras)
    slope weights       (blocks, CHUNK, inputs, outputs)
    tables              (blocks, quads, inputs, QUAD)
    weights' gradient   (parts, lines, outputs): (blocks, inputs, CHUNK), then (all inputs, extras)
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from kan_kernels.backends.triton.form import CHUNK, QUAD, Form
from kan_kernels.backends.triton.tiles import Tile, count_tiles

PACKED_OUTPUTS = 32  # that one program packs or unpacks


@dataclass(frozen=True)  # not a tuple, which Triton would take apart
class Product:
    """All that is fixed when one of a layer's three products is compiled."""

    form: Form
    tile: Tile
    precision: str  # for float32 operands
    half: bool  # the basis is rounded to the weights' dtype


class Sizes(NamedTuple):
    batch: int
    in_features: int
    out_features: int
    knot_count: int
    functions: int


class Layout(NamedTuple):
    chunks: int
    input_tiles: int
    output_tiles: int
    out_padded: int


class Footprint(NamedTuple):
    """How many elements and programs a layout takes."""

    weights: int
    extras: int
    tables: int
    packing_programs: int


def plan_layout(sizes: Sizes, product: Product) -> tuple[Layout, Footprint]:
    form, tile = product.form, product.tile
    chunks, input_tiles = form.chunks(sizes.functions), count_tiles(sizes.in_features, tile.inputs)
    output_tiles = count_tiles(sizes.out_features, tile.outputs)
    in_padded, out_padded = input_tiles * tile.inputs, output_tiles * tile.outputs
    footprint = Footprint(
        weights=chunks * in_padded * CHUNK * out_padded,
        extras=in_padded * form.extras * out_padded,
        tables=chunks * in_padded * form.quads * QUAD,
        packing_programs=input_tiles * out_padded // PACKED_OUTPUTS,
    )
    return Layout(chunks, input_tiles, output_tiles, out_padded), footprint


_CHUNK = tl.constexpr(CHUNK)


@triton.jit
def layout_of(sizes: Sizes, PRODUCT: tl.constexpr) -> Layout:
    """The same as `plan_layout` gives. Each argument of a kernel would cost the host time."""
    FORM: tl.constexpr = PRODUCT.form
    TILE: tl.constexpr = PRODUCT.tile
    chunks = 1 if FORM.single else tl.cdiv(sizes.functions + FORM.spare, _CHUNK)
    output_tiles = tl.cdiv(sizes.out_features, TILE.outputs)
    input_tiles = tl.cdiv(sizes.in_features, TILE.inputs)
    return Layout(chunks, input_tiles, output_tiles, output_tiles * TILE.outputs)
