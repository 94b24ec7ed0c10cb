"""Launches `csrc/cuda/edge_sums.cu`."""

from torch import Tensor

from kan_kernels.backends.cuda.edges import Layer
from kan_kernels.backends.cuda.native import contiguous
from kan_kernels.backends.interface import EdgeInputs, EdgeSumFields, EdgeSumInputs, as_needed
from kan_kernels.bases.options import EdgeOptions


def forward(options: EdgeOptions, *inputs: Tensor | None) -> Tensor:
    layer, pivot = _prepare(options, EdgeSumInputs._make(inputs))
    sums = pivot.new_empty(3, *pivot.shape)
    partials, chunks = layer.partials(3)
    layer.launch("edge_sums_forward", pivot, sums, partials, chunks)
    return sums


def backward(
    options: EdgeOptions, needs: EdgeSumFields[bool], grad: Tensor, *inputs: Tensor | None
) -> list[Tensor | None]:
    layer, pivot = _prepare(options, EdgeSumInputs._make(inputs))
    sources = [pivot, contiguous(grad, pivot.dtype)]
    wanted = (needs.coefficients, needs.scale, needs.base_weight, False)
    by_x, *by_weights, _ = layer.gradients("edge_sums_backward", sources, needs.x, wanted)
    return as_needed([by_x, None, *by_weights, None], needs, inputs)


def _prepare(options: EdgeOptions, inputs: EdgeSumInputs) -> tuple[Layer, Tensor]:
    x, knots, coefficients, scale, base_weight, pivot = inputs
    coefficients = coefficients.to(knots.dtype)  # these kernels read no half-precision weights
    edges = EdgeInputs(x, None, knots, coefficients, scale, base_weight, None)
    return Layer(options, edges), contiguous(pivot, knots.dtype)
