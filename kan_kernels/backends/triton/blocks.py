"""Device functions that every kernel family uses."""

import triton
import triton.language as tl

from kan_kernels.backends.triton import INTERPRETED

_COMPILED = tl.constexpr(not INTERPRETED)


@triton.jit
def indices(tile: int, SIZE: tl.constexpr) -> tl.tensor:
    return tl.cast(tile, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def load_tile(
    matrix: tl.tensor | None,
    down: int,
    across: int,
    height: int,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Tile `(down, across)` of a contiguous matrix, with zeros past its edges. None gives 1."""
    if matrix is None:
        tile = 1.0
    else:
        places, exists = _locate(matrix, down, across, height, width, ROWS, COLUMNS)
        tile = tl.load(places, exists, 0.0)
    return tile


@triton.jit
def store_tile(
    matrix: tl.tensor, down: int, across: int, height: int, width: int, tile: tl.tensor
) -> None:
    places, exists = _locate(matrix, down, across, height, width, tile.shape[0], tile.shape[1])
    tl.store(places, tile, exists)


@triton.jit
def _locate(
    matrix: tl.tensor,
    down: int,
    across: int,
    height: int,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Offsets have 64 bits. The masks need only 32, and are much cheaper so."""
    top, left = tl.cast(down, tl.int64) * ROWS, tl.cast(across, tl.int64) * COLUMNS
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    rows_left = tl.minimum(height - top, ROWS).to(tl.int32)
    columns_left = tl.minimum(width - left, COLUMNS).to(tl.int32)
    places = matrix + (top * width + left) + (rows.to(tl.int64) * width + columns)
    return places, (rows < rows_left) & (columns < columns_left)


@triton.jit
def reciprocal(value: tl.tensor) -> tl.tensor:
    """To one ulp. Triton's division spends four more instructions on extreme exponents."""
    if _COMPILED and value.dtype == tl.float32:
        inverse = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [value], tl.float32, is_pure=True, pack=1
        )
    else:
        inverse = 1 / value
    return inverse
