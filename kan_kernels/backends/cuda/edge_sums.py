"""Launches `csrc/cuda/edge_sums.cu`."""

from typing import Any

from torch import Tensor

from kan_kernels.backends.cuda.edges import Layer
from kan_kernels.backends.cuda.native import dense
from kan_kernels.bases.options import EdgeOptions


def forward(options: EdgeOptions, *inputs: Any) -> Tensor:
    layer, pivot = _prepare(options, *inputs)
    sums = pivot.new_empty(3, *pivot.shape)
    partials, chunks = layer.partials(3)
    layer.launch("edge_sums_forward", pivot, sums, partials, chunks)
    return sums


def backward(
    options: EdgeOptions, needs: tuple[bool, ...], grad: Tensor, *inputs: Any
) -> list[Tensor | None]:
    layer, pivot = _prepare(options, *inputs)
    sources = dense(pivot.dtype, pivot, grad)
    by_x, *by_weights, _ = layer.gradients(
        "edge_sums_backward", sources, needs[0], (*needs[2:5], False)
    )
    dtype = inputs[2].dtype
    return [by_x, None, *(g if g is None else g.to(dtype) for g in by_weights), None]


def _prepare(options: EdgeOptions, x: Tensor, knots: Tensor, *rest: Any) -> tuple[Layer, Tensor]:
    *weights, pivot = dense(knots.dtype, *rest)  # these kernels read no half-precision weights
    return Layer(options, x, None, knots, *weights, None), pivot
