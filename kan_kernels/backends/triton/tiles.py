"""The tile rule. It reads the operands' dtype, the layer's width and the card, never the batch."""

from typing import NamedTuple

import torch

from kan_kernels.backends.triton.device import card
from kan_kernels.backends.triton.form import Form


class Tiles(NamedTuple):
    """The fields are named as the kernels' arguments."""

    ROWS: int
    INPUTS: int
    OUTPUTS: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = None


class LayerTiles(NamedTuple):
    forward: Tiles
    input_gradient: Tiles
    weight_gradient: Tiles


# Four warps and at most 168 registers let three programs share a multiprocessor, and 255 let two.
# One then builds its basis while another multiplies.
NARROW = LayerTiles(
    Tiles(64, 8, 64, 4, 3, 168), Tiles(128, 8, 64, 4, 2, 168), Tiles(64, 8, 64, 4, 3, 168)
)
MEDIUM = LayerTiles(Tiles(64, 8, 128, 4, 3), NARROW.input_gradient, Tiles(64, 8, 128, 4, 3))
WIDE = LayerTiles(Tiles(128, 8, 256, 8, 3), Tiles(128, 16, 64, 8, 3), Tiles(64, 16, 128, 8, 3))
LAYER_TILES = {
    torch.float16: LayerTiles(MEDIUM.forward, NARROW.input_gradient, Tiles(64, 8, 64, 4, 3)),
    torch.float32: LayerTiles(
        Tiles(64, 8, 64, 4, 3), Tiles(64, 8, 32, 4, 3), Tiles(32, 8, 64, 4, 3)
    ),
    torch.float64: LayerTiles(
        Tiles(64, 8, 64, 8, 1), Tiles(64, 8, 32, 8, 1), Tiles(32, 8, 64, 8, 1)
    ),
}

# Without the products of Hopper and Blackwell, both float32 operands must fit in registers.
SMALL_FLOAT32 = LAYER_TILES[torch.float32]._replace(forward=Tiles(32, 8, 64, 4, 2))
EDGE_SUM_TILES = {"ROWS": 128, "OUTPUTS": 32, "num_warps": 4, "num_stages": 1}
RBF_DIFFERENCES = LayerTiles(Tiles(8, 16, 128, 1, 1), *[Tiles(64, 16, 64, 4, 1)] * 2)
RBF_EXPANDED = LayerTiles(Tiles(64, 32, 64, 4, 2), Tiles(64, 64, 16, 4, 1), Tiles(32, 64, 32, 4, 1))


def layer_tiles(operand: torch.dtype, out_features: int, device: torch.device) -> LayerTiles:
    generation = card(device).generation
    if operand is torch.float32 and generation not in (9, 10):
        return SMALL_FLOAT32
    if operand is not torch.bfloat16:
        return LAYER_TILES[operand]
    if out_features <= 64:
        return NARROW
    # Other generations lack the shared memory for WIDE, or on Blackwell the tensor memory.
    return WIDE if out_features > 128 and generation == 9 else MEDIUM


def expands_distance(dtype: torch.dtype, in_features: int) -> bool:
    return dtype is torch.float32 and in_features > 16


def rbf_tiles(expands: bool) -> LayerTiles:
    return RBF_EXPANDED if expands else RBF_DIFFERENCES


def launch_settings(tiles: Tiles, form: Form, device: torch.device) -> dict[str, int | None]:
    """Only the cheapest bases fit under a cap on registers, and only on Hopper."""
    cheap = form.single if form.gaussian else form.pruned and form.degree <= 3
    capped = cheap and card(device).generation == 9
    return (tiles if capped else tiles._replace(maxnreg=None))._asdict()


def split_batch(batch: int, rows: int, programs: int, device: torch.device) -> tuple[int, int]:
    """Split a sum over the batch so that `programs` per part fill the card twice over.

    Returns the number of parts, at least one, and the tiles of `rows` rows in each.
    """
    tiles = max(count_tiles(batch, rows), 1)
    steps = count_tiles(tiles, max(2 * card(device).multiprocessors // programs, 1))
    return count_tiles(tiles, steps), steps


def count_tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def padded(size: int, tile: int) -> int:
    return count_tiles(size, tile) * tile
