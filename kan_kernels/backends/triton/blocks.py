"""Device functions that every kernel family uses."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from kan_kernels.backends.triton import INTERPRETED

COMPILED = tl.constexpr(not INTERPRETED)  # the interpreter has neither PTX nor libdevice
_LOG2_E = tl.constexpr(math.log2(math.e))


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
def load_points(
    matrix: tl.tensor | None,
    down: int,
    across: int,
    height: int,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Like `load_tile`, but past the edges the last row and column repeat, which needs no masks.

    The tile's rows must span fewer than 2³¹ elements.
    """
    if matrix is None:
        tile = 1.0
    else:
        top = tl.minimum(tl.cast(down, tl.int64) * ROWS, height - 1)
        last = tl.minimum(height - 1 - top, ROWS).to(tl.int32) * width
        columns = tl.minimum(across * COLUMNS + tl.arange(0, COLUMNS), width - 1)[None, :]
        offsets = tl.minimum(tl.arange(0, ROWS)[:, None] * width + columns, last + columns)
        # The hint lays threads out along a row. Rows are not aligned, so nothing is vectorised.
        tile = tl.load(matrix + top * width + tl.max_contiguous(offsets, [1, COLUMNS]))
    return tile


@triton.jit
def load_quad(places: tl.tensor) -> tl.tuple:
    """The four values from each aligned address on, in tiles shaped like `places`.

    Triton would load them one by one, and stage each in shared memory.
    """
    if COMPILED and places.dtype.element_ty == tl.float32:
        quad = tl.inline_asm_elementwise(
            "ld.global.nc.v4.b32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l",
            [places],
            (tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=True,
            pack=1,
        )
    else:
        quad = (tl.load(places), tl.load(places + 1), tl.load(places + 2), tl.load(places + 3))
    return quad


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
    return places, rows < tl.where(columns < columns_left, rows_left, 0)


@triton.jit
def reciprocal(value: tl.tensor) -> tl.tensor:
    """To one ulp. Triton's division spends four more instructions on extreme exponents."""
    if COMPILED and value.dtype == tl.float32:
        inverse = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [value], tl.float32, is_pure=True, pack=1
        )
    else:
        inverse = 1 / value
    return inverse


@triton.jit
def exponential(value: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """`exp(FACTOR · value)`. `tl.exp` spends three more instructions on denormal results."""
    return tl.exp2(value * (FACTOR * _LOG2_E))


@triton.jit
def tanh(value: tl.tensor) -> tl.tensor:
    if COMPILED:
        result = libdevice.tanh(value)
    else:
        result = (2 / (1 + tl.exp(-2 * value.to(tl.float64))) - 1).to(value.dtype)
    return result


@triton.jit
def as_operand(tile: tl.tensor, dtype: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Round to the nearest value that a product can take. Tensor cores would truncate to TF32."""
    operand = tile.to(dtype)
    if COMPILED and (PRECISION == "tf32" and (dtype == tl.float32 and tile.dtype == tl.float32)):
        operand = tl.inline_asm_elementwise(
            "cvt.rna.tf32.f32 $0, $1;", "=r,r", [operand], tl.float32, is_pure=True, pack=1
        )
    return operand
