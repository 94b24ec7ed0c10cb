"""Per-edge sums over the batch, from every edge's values on a bounded chunk of rows."""

import torch
from torch import Tensor

from kan_kernels.backends.dense.chunks import chunks
from kan_kernels.backends.dense.edges import Layer, accumulate
from kan_kernels.backends.interface import EdgeInputs, EdgeSumFields, Tensors, as_needed
from kan_kernels.bases.options import EdgeOptions


def forward(options: EdgeOptions, *inputs: Tensor | None) -> Tensor:
    layer, pivot, slices = _prepare(options, inputs)
    weights, sums = layer.weights(), pivot.new_zeros(3, *pivot.shape)
    for rows in slices:
        phi = _values(layer.columns(rows), weights)
        shifted = phi - pivot.unsqueeze(1)
        sums += torch.stack([phi.abs().sum(1), shifted.sum(1), shifted.square().sum(1)])
    return sums


def backward(
    options: EdgeOptions, needs: EdgeSumFields[bool], grad: Tensor, *inputs: Tensor | None
) -> Tensors:
    layer, pivot, slices = _prepare(options, inputs)
    by_size, by_sum, by_squares = grad.unsqueeze(2)
    weights, by_x = layer.weights(), layer.inputs.x.new_empty(layer.inputs.x.shape)
    sums: list[Tensor] = []
    for rows in slices:
        columns = layer.columns(rows)
        phi = _values(columns, weights)
        by_phi = by_size * phi.sign() + by_sum + 2 * by_squares * (phi - pivot.unsqueeze(1))
        sums = accumulate(sums, [each.permute(1, 2, 0) @ by_phi for each in columns])
        if needs.x:
            by_columns = [(by_phi @ each.mT).transpose(0, 1) for each in weights]
            by_x[rows] = layer.input_gradient(rows, by_columns)
    found = layer.weight_gradients(sums)
    gradients = (by_x, None, found.coefficients, found.scale, found.base_weight, None)
    return as_needed(gradients, needs, inputs)


def _prepare(options: EdgeOptions, inputs: Tensors) -> tuple[Layer, Tensor, list[slice]]:
    """The layer in the dtype of its sums, the pivot, and the chunks of rows."""
    x, knots, *weights, pivot = inputs
    assert pivot is not None
    weights = [None if each is None else each.to(pivot.dtype) for each in weights]
    edges = EdgeInputs._make((x, None, knots, *weights, None))
    in_features, count, out_features = edges.coefficients.shape
    return Layer(options, edges), pivot, list(chunks(edges.x, in_features * (count + out_features)))


def _values(columns: list[Tensor], weights: list[Tensor]) -> Tensor:
    """Every edge's φ, as `(in, rows, out)`."""
    spline, *base = (a.transpose(0, 1) @ b for a, b in zip(columns, weights, strict=True))
    return sum(base, spline)
