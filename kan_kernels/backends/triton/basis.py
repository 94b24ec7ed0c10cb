"""The dense basis, a chunk of columns at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kan_kernels.backends.triton.blocks import indices
from kan_kernels.backends.triton.columns import CHUNK, basis_columns, knots_of, stack
from kan_kernels.backends.triton.device import contiguous, launch
from kan_kernels.backends.triton.form import plain_form
from kan_kernels.backends.triton.tiles import count_tiles
from kan_kernels.bases.options import EdgeOptions

ROWS = tl.constexpr(128)
INPUTS = tl.constexpr(4)


@triton.jit(do_not_specialize=("batch", "in_features", "knot_count", "chunks"))
def basis_kernel(
    x: tl.tensor,
    knots: tl.tensor,
    dense: tl.tensor,
    grad_x: tl.tensor | None,  # with it, `dense` is the basis's gradient and is only read
    batch: int,
    in_features: int,
    knot_count: int,
    count: int,
    chunks: int,
    FORM: tl.constexpr,
) -> None:
    program, across = tl.program_id(0), tl.cdiv(in_features, INPUTS)
    rows = indices(program // across, ROWS)[:, None]
    inputs = indices(program % across, INPUTS)[None, :]
    places, exists = rows * in_features + inputs, (rows < batch) & (inputs < in_features)
    x_tile = tl.load(x + places, exists, 0.0).to(knots.dtype.element_ty)
    own_knots = knots_of(knots, program % across, in_features, knot_count, INPUTS)
    total = tl.zeros_like(x_tile)
    for chunk in tl.range(1 if FORM.single else chunks, num_stages=1):
        values = stack(basis_columns(x_tile, own_knots, knot_count, chunk, FORM))
        functions = tl.arange(0, CHUNK)[None, None, :] + chunk * CHUNK
        targets = dense + places[:, :, None] * count + functions
        mask = exists[:, :, None] & (functions < count)
        if grad_x is None:
            tl.store(targets, values, mask)
        else:
            total += tl.sum(values * tl.load(targets, mask, 0.0).to(values.dtype), 2)
    if grad_x is not None:
        tl.store(grad_x + places, total, exists)


def forward(
    options: EdgeOptions, x: Tensor, knots: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """`dtype` is the result's, if it is not x's. Both have the knots' dtype for arithmetic."""
    dense = x.new_empty(*x.shape, options.basis_count(knots.shape[1]), dtype=dtype)
    _run(options, x, knots, dense, None)
    return dense


def backward(
    options: EdgeOptions, needs: tuple[bool, ...], grad: Tensor, x: Tensor, knots: Tensor
) -> list[Tensor | None]:
    if not needs[0]:
        return [None, None]
    grad_x = x.new_empty(x.shape)
    _run(options.differentiated(), x, knots, grad.contiguous(), grad_x)
    return [grad_x, None]


def _run(
    options: EdgeOptions, x: Tensor, knots: Tensor, dense: Tensor, grad_x: Tensor | None
) -> None:
    batch, in_features, count = dense.shape
    form, chunks = plain_form(options, count)
    programs = count_tiles(batch, ROWS.value) * count_tiles(in_features, INPUTS.value)
    sizes = (batch, in_features, knots.shape[1], count, chunks)
    launch(basis_kernel, programs, *contiguous(x, knots), dense, grad_x, *sizes, form)
