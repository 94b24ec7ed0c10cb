"""Launches `csrc/cuda/rbf.cu`."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.cuda import native
from kan_kernels.backends.cuda.native import dense
from kan_kernels.bases.options import RbfOptions, compute_dtype

_TILE_ROWS = 32
_TILE_CENTRES = 256


def forward(options: RbfOptions, x: Tensor, centres: Tensor, log_sigmas: Tensor) -> Tensor:
    batch, out_features = x.shape[0], centres.shape[0]
    y = centres.new_empty(batch, out_features)
    chunks = native.count_chunks(batch, _TILE_ROWS, -(-out_features // _TILE_CENTRES), 1)
    tensors = [x, *dense(centres.dtype, centres, log_sigmas), y]
    _launch("rbf_forward", options, tensors, chunks)
    return y


def backward(
    options: RbfOptions, needs: tuple[bool, ...], grad: Tensor, x: Tensor, *saved: Tensor
) -> list[Tensor | None]:
    centres, log_sigmas, grad = dense(saved[0].dtype, *saved[:2], grad)
    inputs = (x.contiguous(), centres, log_sigmas)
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
    _launch("rbf_backward", options, [*inputs, grad, *totals, *partials], chunks)
    return found


def _launch(kernel: str, options: RbfOptions, tensors: list[Any], chunks: int) -> None:
    x, centres, log_sigmas = tensors[:3]
    widths_each = log_sigmas.shape[1] if log_sigmas.dim() == 2 else 1
    native.launch(
        kernel, x.get_device(), options.kernel, *x.shape, centres.shape[0], widths_each,
        native.DTYPES[x.dtype], native.DTYPES[centres.dtype], *tensors, chunks,
    )  # fmt: skip
