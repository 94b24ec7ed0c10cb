"""Launches `csrc/cuda/rbf.cu`."""

import torch
from torch import Tensor

from kan_kernels.backends.cuda import native
from kan_kernels.backends.cuda.native import contiguous
from kan_kernels.backends.interface import RbfFields, RbfInputs
from kan_kernels.bases.options import RbfOptions, compute_dtype

_TILE_ROWS = 32
_TILE_CENTRES = 256


def forward(options: RbfOptions, x: Tensor, centres: Tensor, log_sigmas: Tensor) -> Tensor:
    batch, out_features = x.shape[0], centres.shape[0]
    y = centres.new_empty(batch, out_features)
    chunks = native.count_chunks(batch, _TILE_ROWS, -(-out_features // _TILE_CENTRES), 1)
    _launch("rbf_forward", options, _prepare(x, centres, log_sigmas), y, chunks)
    return y


def backward(
    options: RbfOptions,
    needs: RbfFields[bool],
    grad: Tensor,
    x: Tensor,
    centres: Tensor,
    log_sigmas: Tensor,
    _y: Tensor,
) -> list[Tensor | None]:
    inputs, grad = _prepare(x, centres, log_sigmas), contiguous(grad, centres.dtype)
    found = [torch.empty_like(t) if need else None for need, t in zip(needs, inputs, strict=True)]

    # x's gradient has one part per tile of centres, the others one per chunk of rows.
    tiles = -(-centres.shape[0] // _TILE_CENTRES)
    chunks = native.count_chunks(x.shape[0], _TILE_ROWS, tiles, 2 * centres.numel())
    dtype = compute_dtype(x.dtype)
    totals, partials = list(found), list(found)
    for place, (total, parts) in enumerate(zip(found, (tiles, chunks, chunks), strict=True)):
        if total is not None and (parts != 1 or total.dtype is not dtype):
            partials[place] = total.new_empty(parts * total.numel(), dtype=dtype)
        else:
            totals[place] = None  # the only part is the gradient itself
    _launch("rbf_backward", options, inputs, grad, *totals, *partials, chunks)
    return found


def _prepare(x: Tensor, centres: Tensor, log_sigmas: Tensor) -> RbfInputs:
    return RbfInputs(x.contiguous(), centres.contiguous(), contiguous(log_sigmas, centres.dtype))


def _launch(
    kernel: str, options: RbfOptions, inputs: RbfInputs, *fields: Tensor | int | None
) -> None:
    x, centres, log_sigmas = inputs
    widths_each = log_sigmas.shape[1] if log_sigmas.dim() == 2 else 1
    native.launch(
        kernel, x.get_device(), options.kernel, *x.shape, centres.shape[0], widths_each,
        native.DTYPES[x.dtype], native.DTYPES[centres.dtype], *inputs, *fields,
    )  # fmt: skip
