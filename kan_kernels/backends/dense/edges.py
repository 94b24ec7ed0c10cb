"""A layer of edges as matrix products. The backward pass builds the basis again."""

import torch
from torch import Tensor

from kan_kernels.backends.dense.basis import contracted
from kan_kernels.backends.dense.chunks import chunks, product_dtype
from kan_kernels.backends.dense.columns import (
    basis_columns,
    basis_gradient,
    plain_columns_and_slopes,
)
from kan_kernels.backends.interface import (
    NO_EDGE_GRADIENTS,
    EdgeFields,
    EdgeInputs,
    Tensors,
    as_needed,
)
from kan_kernels.bases.activation import base_activation
from kan_kernels.bases.base import Support
from kan_kernels.bases.options import LINEAR_SPLINE, EdgeOptions

_LARGEST_SLOPE = 2.0**14  # that float16 holds with room to spare


class Layer:
    """A layer as a sum of products, each of `(rows, in, n)` columns and `(in, n, out)` weights.

    The columns are the basis, then the activation if there is a base weight, then any tails.
    `rounds` says that the products may round float32 operands to TF32.
    """

    def __init__(self, options: EdgeOptions, inputs: EdgeInputs, rounds: bool = False) -> None:
        self.options, self.inputs = options, inputs
        # Derivatives of a basis have any size and cancel, so half precision cannot hold them.
        is_plain = options.derivative == 0
        self.dtype = product_dtype(inputs.coefficients) if is_plain else inputs.knots.dtype
        # So does a spline's basis far outside the grid. There it stops at the grid's ends, and two
        # tails hold the distance beyond them.
        is_short = self.dtype.itemsize == 2 or (rounds and is_plain)
        self.has_tails = is_short and options.basis == LINEAR_SPLINE
        if self.has_tails:
            self.ends = inputs.knots.T[options.degree : -options.degree]
            self.ends = self.ends[:: len(self.ends) - 1]

    def chunks(self) -> list[slice]:
        in_features, count, out_features = self.inputs.coefficients.shape
        return list(chunks(self.inputs.x, in_features * count, out_features))

    def columns(
        self, rows: slice, tail_units: Tensor | None = None, basis: Tensor | None = None
    ) -> list[Tensor]:
        """Those of some rows. The caller may have built their `basis` already."""
        x, factor, knots = self.inputs.x[rows], self.inputs.factor, self.inputs.knots
        inside = x.to(knots.dtype).clamp(*self.ends) if self.has_tails else x
        found = [basis_columns(self.options, inside, knots, self.dtype) if basis is None else basis]
        if self.inputs.base_weight is not None:
            wide = x if x.itemsize >= self.dtype.itemsize else x.to(self.dtype)
            found.append(base_activation(self.options, wide).to(self.dtype).unsqueeze(2))
        if self.has_tails:
            beyond = x - inside if tail_units is None else (x - inside).mul_(tail_units)
            beyond = beyond.to(self.dtype)
            found.append(torch.stack([beyond.clamp(max=0), beyond.clamp(min=0)], 2))
        if factor is not None:
            found = [columns * factor[rows, :, None] for columns in found]
        return found

    def weights(self) -> list[Tensor]:
        """Those of the basis and of the activation."""
        spline, scale, base = self.inputs.coefficients, self.inputs.scale, self.inputs.base_weight
        spline = spline.to(self.dtype)
        found = [spline if scale is None else spline * scale.unsqueeze(1)]
        return found if base is None else [*found, base.to(self.dtype).unsqueeze(1)]

    def end_slopes(self) -> Tensor:
        """The basis's slopes at both ends of the grid, as `(in, 2, basis)`."""
        knots = self.inputs.knots
        slopes = basis_columns(self.options.differentiated(), self.ends, knots, knots.dtype)
        return slopes.transpose(0, 1)

    def tail_weights(self) -> tuple[Tensor, Tensor | None]:
        """Each spline's slopes beyond the grid, and for float16 the units that make them fit."""
        scale = self.inputs.scale
        slopes = self.end_slopes() @ self.inputs.coefficients.float()
        if scale is not None:
            slopes *= scale.unsqueeze(1)
        if self.dtype is not torch.float16:
            return slopes.to(self.dtype), None
        units = (slopes.abs().amax((1, 2)) / _LARGEST_SLOPE).clamp_(min=1)
        return slopes.div_(units[:, None, None]).to(self.dtype), units

    def input_gradient(
        self, rows: slice, by_columns: list[Tensor], slopes: Support | None = None
    ) -> Tensor:
        """The gradient by x, from those by the basis and by the activation."""
        x, factor, knots = self.inputs.x[rows], self.inputs.factor, self.inputs.knots
        x = x.to(knots.dtype)
        if slopes is None:
            by_x = basis_gradient(self.options, by_columns[0], x, knots)
        else:
            by_x = contracted(slopes, by_columns[0])
        for by_activation in by_columns[1:]:
            slope = base_activation(self.options.differentiated(), x)
            by_x.addcmul_(slope, by_activation.squeeze(2))
        return by_x if factor is None else by_x.mul_(factor[rows])

    def weight_gradients(self, sums: list[Tensor]) -> EdgeFields[Tensor | None]:
        """The gradients by the parameters, from those by the weights of each kind of column."""
        coefficients, scale = self.inputs.coefficients, self.inputs.scale
        by_spline, by_scale = sums[0], None
        if self.has_tails:
            by_spline = by_spline.float().baddbmm_(self.end_slopes().mT, sums[-1].float())
        if scale is not None:
            by_scale = (by_spline * coefficients).sum(1)
            by_spline *= scale.unsqueeze(1)
        by_base = None if self.inputs.base_weight is None else sums[1].squeeze(1)
        return NO_EDGE_GRADIENTS._replace(
            coefficients=by_spline, scale=by_scale, base_weight=by_base
        )


def forward(options: EdgeOptions, *tensors: Tensor | None) -> Tensor:
    inputs = EdgeInputs._make(tensors)
    layer = Layer(options, inputs)
    weights, tail_units = layer.weights(), None
    if layer.has_tails:
        tails, tail_units = layer.tail_weights()
        weights.append(tails)
    matrices = [each.flatten(0, 1) for each in weights]
    y = matrices[0].new_empty(len(inputs.x), matrices[0].shape[1])
    y[:] = 0 if inputs.bias is None else inputs.bias
    for rows in layer.chunks():
        for columns, matrix in zip(layer.columns(rows, tail_units), matrices, strict=True):
            y[rows].addmm_(columns.flatten(1), matrix)
    return y.to(inputs.coefficients.dtype)


def backward(
    options: EdgeOptions, needs: EdgeFields[bool], grad: Tensor, *tensors: Tensor | None
) -> Tensors:
    inputs = EdgeInputs._make(tensors)
    layer = Layer(options, inputs)
    grad = grad.to(layer.dtype).contiguous()
    by_weights = needs.coefficients or needs.scale or needs.base_weight
    by_x = inputs.x.new_empty(inputs.x.shape) if needs.x else None
    weights = layer.weights() if needs.x else []
    sums: list[Tensor] = []
    for rows in layer.chunks():
        basis, slopes, rows_grad = None, None, grad[rows]
        if needs.x and by_weights and not layer.has_tails:
            x = inputs.x[rows]
            basis, slopes = plain_columns_and_slopes(options, x, inputs.knots, layer.dtype)
        if by_weights:
            parts = [_by_weights(each, rows_grad) for each in layer.columns(rows, basis=basis)]
            sums = accumulate(sums, parts)
        if by_x is not None:
            by_columns = [torch.inner(rows_grad, each) for each in weights]
            by_x[rows] = layer.input_gradient(rows, by_columns, slopes)
    found = (layer.weight_gradients(sums) if sums else NO_EDGE_GRADIENTS)._replace(x=by_x)
    if needs.bias:
        found = found._replace(bias=grad.sum(0))
    return as_needed(found, needs, inputs)


def accumulate(sums: list[Tensor], parts: list[Tensor]) -> list[Tensor]:
    """Add one chunk's parts to the sums so far, in at least float32."""
    if not sums:
        return parts
    pairs = zip(sums, parts, strict=True)
    return [(total.float() if total.itemsize == 2 else total).add_(part) for total, part in pairs]


def _by_weights(columns: Tensor, grad: Tensor) -> Tensor:
    return (columns.flatten(1).T @ grad).unflatten(0, columns.shape[1:])
