"""The tile rule, and how a call is shared out among a card's multiprocessors.

Tiles depend on the operands' dtype, the basis, the layer's width and the card. They never depend
on the batch, so a new batch size compiles nothing.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from kan_kernels.backends import costs
from kan_kernels.backends.triton.form import Form

# A loop of up to this many products takes less time than the launch that splitting it would add.
SHORT_LOOP = 16
INPUTS = 8  # in a tile of the forward product
MOST_NARROW_OUTPUTS, MOST_MEDIUM_OUTPUTS = 64, 128
MOST_RBF_DIFFERENCES = 16  # with more inputs, products are quicker than true differences
# The interpreter gets few programs, but enough to split a batch.
_INTERPRETER = costs.Card(multiprocessors=2, capability=(9, 0))


@dataclass(frozen=True)  # not a tuple, which Triton would take apart
class Tile:
    """The share of a product that one program takes in one step."""

    rows: int
    inputs: int
    outputs: int
    warps: int = 4
    stages: int = 3  # of the pipeline that fetches operands

    @property
    def settings(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


class LayerTiles(NamedTuple):
    forward: Tile
    input_gradient: Tile
    weight_gradient: Tile


# At least two programs of each kind share a multiprocessor, so that one builds its basis while
# another multiplies.
NARROW = LayerTiles(Tile(128, 8, 64), Tile(128, 8, 64, stages=2), Tile(128, 8, 64, stages=2))
MEDIUM = NARROW._replace(forward=Tile(128, 8, 128, stages=2), weight_gradient=Tile(64, 8, 128))
WIDE = MEDIUM._replace(input_gradient=Tile(128, 16, 64, warps=8))
FLOAT16 = LayerTiles(Tile(128, 8, 64, stages=2), NARROW.input_gradient, Tile(64, 8, 64))
FLOAT32 = LayerTiles(Tile(64, 8, 64, stages=2), Tile(64, 8, 32), Tile(32, 8, 64))
FLOAT64 = LayerTiles(Tile(64, 8, 64, 8, 1), Tile(64, 8, 32, 8, 1), Tile(32, 8, 64, 8, 1))
# Without the products of Hopper and Blackwell, both float32 operands must fit in registers.
SMALL_FLOAT32 = FLOAT32._replace(forward=Tile(32, 8, 64, stages=2))

BASIS = Tile(64, 8, 1, stages=1)
EDGE_SUMS = Tile(64, 1, 32, stages=1)
RBF_DIFFERENCES = LayerTiles(Tile(8, 16, 128, 1, 1), *[Tile(64, 16, 64, stages=1)] * 2)
RBF_EXPANDED = LayerTiles(Tile(64, 32, 64, 4, 2), Tile(64, 64, 16, 4, 1), Tile(32, 64, 32, 4, 1))


def card(device: torch.device) -> costs.Card:
    return costs.card(device) if device.type == "cuda" else _INTERPRETER


def layer_tiles(
    operand: torch.dtype, form: Form, out_features: int, device: torch.device
) -> LayerTiles:
    generation, _ = card(device).capability
    if operand is torch.float64:
        return FLOAT64
    if operand is torch.float32:
        return FLOAT32 if generation in (9, 10) else SMALL_FLOAT32
    if operand is torch.float16:
        tiles = FLOAT16
    elif out_features <= MOST_NARROW_OUTPUTS:
        tiles = NARROW
    else:  # other generations lack the shared memory for WIDE
        tiles = WIDE if out_features > MOST_MEDIUM_OUTPUTS and generation == 9 else MEDIUM
    if form.single and (form.pruned or not form.spline):
        return tiles
    # A long table or recurrence leaves registers for only half as many points.
    return LayerTiles(*(replace(tile, rows=64) for tile in tiles))


def expands_distance(dtype: torch.dtype, in_features: int) -> bool:
    return dtype is torch.float32 and in_features > MOST_RBF_DIFFERENCES


def rbf_tiles(expands: bool) -> LayerTiles:
    return RBF_EXPANDED if expands else RBF_DIFFERENCES


class Split(NamedTuple):
    """A long sum as several partial sums, each of which gets its own programs."""

    parts: int
    steps: int  # tiles in each part but the last


def split_batch(
    batch: int, rows: int, programs: int, device: torch.device, serial: bool = False
) -> Split:
    """Split a sum over the batch so that `programs` per part fill the card twice over.

    `serial` says that the parts are then added one after another. Each costs about a quarter of a
    step, so the quickest number of parts is at most twice the root of the number of tiles.
    """
    tiles = max(count_tiles(batch, rows), 1)
    parts = 2 * card(device).multiprocessors // programs
    return _split(tiles, min(parts, math.isqrt(4 * tiles)) if serial else parts)


def split_inputs(input_tiles: int, chunks: int, programs: int, device: torch.device) -> Split:
    """Split the sum over the inputs, if `programs` alone would leave the card partly idle."""
    if not is_long_loop(input_tiles, chunks):
        return Split(1, input_tiles)
    return _split(input_tiles, 2 * card(device).multiprocessors // max(programs, 1))


def is_long_loop(input_tiles: int, chunks: int) -> bool:
    return input_tiles * chunks > SHORT_LOOP


def _split(tiles: int, parts: int) -> Split:
    steps = count_tiles(tiles, max(parts, 1))
    return Split(count_tiles(tiles, steps), steps)


def count_tiles(size: int, tile: int) -> int:
    return -(-size // tile)
