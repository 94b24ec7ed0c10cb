"""The dense basis, a chunk of columns at a time."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kan_kernels.backends.interface import BasisFields
from kan_kernels.backends.triton.blocks import indices
from kan_kernels.backends.triton.columns import (
    CHUNK,
    basis_columns,
    basis_table,
    functions_of,
    knots_of,
    stack,
)
from kan_kernels.backends.triton.device import aligned, launch
from kan_kernels.backends.triton.form import plain_form
from kan_kernels.backends.triton.tiles import BASIS, count_tiles
from kan_kernels.bases.options import EdgeOptions

ROWS = tl.constexpr(BASIS.rows)
INPUTS = tl.constexpr(BASIS.inputs)


@triton.jit(do_not_specialize=("batch", "in_features", "knot_count", "runs"))
def basis_kernel(
    x: tl.tensor,
    knots: tl.tensor,
    dense: tl.tensor,
    grad_x: tl.tensor | None,  # with it, `dense` is the basis's gradient and is only read
    batch: int,
    in_features: int,
    knot_count: int,
    runs: int,
    RUN: tl.constexpr,  # there are `runs · RUN` functions, and so RUN can move in one instruction
    FORM: tl.constexpr,
) -> None:
    program, across, count = tl.program_id(0), tl.cdiv(in_features, INPUTS), runs * RUN
    rows = indices(program // across, ROWS)[:, None]
    inputs = indices(program % across, INPUTS)[None, :]
    places, exists = rows * in_features + inputs, (rows < batch) & (inputs < in_features)
    x_tile = tl.load(x + places, exists, 0.0).to(knots.dtype.element_ty)
    own_knots = knots_of(knots, program % across, in_features, knot_count, INPUTS)
    total = tl.zeros_like(x_tile)
    for chunk in tl.range(1 if FORM.single else tl.cdiv(count, CHUNK), num_stages=1):
        table = basis_table(own_knots, knot_count, chunk, FORM)
        values = stack(basis_columns(x_tile, table, chunk, FORM))
        functions = functions_of(tl.arange(0, CHUNK)[None, None, :] + chunk * CHUNK, count, FORM)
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
    options: EdgeOptions, needs: BasisFields[bool], grad: Tensor, x: Tensor, knots: Tensor
) -> list[Tensor | None]:
    if not needs.x:
        return [None, None]
    grad_x = x.new_empty(x.shape)
    _run(options.differentiated(), x, knots, grad, grad_x)
    return [grad_x, None]


def _run(
    options: EdgeOptions, x: Tensor, knots: Tensor, dense: Tensor, grad_x: Tensor | None
) -> None:
    batch, in_features, count = dense.shape
    programs = count_tiles(batch, BASIS.rows) * count_tiles(in_features, BASIS.inputs)
    run = math.gcd(count, CHUNK.value)
    launch(
        basis_kernel,
        programs,
        aligned(x, knots, dense, grad_x),
        *(batch, in_features, knots.shape[1], count // run, run, plain_form(options, count)),
        **BASIS.settings,
    )
