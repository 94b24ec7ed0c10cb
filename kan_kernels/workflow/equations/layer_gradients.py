"""From a tap's sensitivities to each row's gradient by the weights, for the layers we know.

Rows come last in every tensor here, so that each product runs along contiguous memory.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from kan_kernels.bases.bspline import basis_kind
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.functional.activations import activate
from kan_kernels.functional.bases import fused_form
from kan_kernels.functional.splines import basis_rows
from kan_kernels.layers.basis import BasisKANLayer
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.workflow.equations.taps import Sensitivity
from kan_kernels.workflow.equations.weights import pull_back

KNOWN_LAYERS = (nn.Linear, FusedKANLayer, BasisKANLayer)


def add_gradients(
    layer: nn.Module,
    x: Tensor,
    mask: Tensor | None,
    sensitivities: list[Sensitivity],
    gradients: Mapping[str, Tensor],
) -> None:
    """Add one call's share to `gradients`, `(*parameter.shape, rows)` for each trained name.

    x is `(in, rows)`, and the sensitivities are `(in, rows)` and `(out, rows)`.
    """
    for order, _, by_output in sensitivities:
        if order == 0 and "bias" in gradients:
            gradients["bias"].add_(by_output)
    if isinstance(layer, nn.Linear):
        for order, by_input, by_output in sensitivities:
            if order <= 1 and "weight" in gradients:
                inputs = x if by_input is None else by_input
                gradients["weight"].addcmul_(by_output[:, None], inputs)
        return
    assert isinstance(layer, FusedKANLayer | BasisKANLayer)
    edges = _by_order(sensitivities, mask, len(x))
    if "base_weight" in gradients:
        slopes = _derivatives(partial(activate, layer.base_activation), x)
        for order, values in zip(range(max(edges) + 1), slopes, strict=False):
            if order in edges:
                gradients["base_weight"].addcmul_(values[:, None], edges[order])
    if "coefficients" in gradients:
        scale = layer.spline_scale[..., None] if isinstance(layer, FusedKANLayer) else 1
        for order, values in zip(range(max(edges) + 1), _bases(layer, x.T), strict=False):
            if order in edges:
                rows_last = values.flatten(1).T.contiguous().view(len(x), -1, 1, x.shape[1])
                gradients["coefficients"].addcmul_(rows_last, (edges[order] * scale)[:, None])


def _bases(layer: FusedKANLayer | BasisKANLayer, x: Tensor) -> Iterator[Tensor]:
    """The layer's `(rows, in, functions)` basis at x, then its derivatives in turn."""
    if isinstance(layer, FusedKANLayer):
        options = EdgeOptions(basis_kind(layer.outside), layer.spline_order)
    elif (fused := fused_form(layer.basis)) is not None:
        options = fused.options
    else:
        return _derivatives(layer.basis, x)
    knots, x = cast(Tensor, layer.knots), x.contiguous()
    return (basis_rows(x, knots, options.differentiated(order)) for order in itertools.count())


def _by_order(found: list[Sensitivity], mask: Tensor | None, inputs: int) -> dict[int, Tensor]:
    """For each order of derivative, `(in, out, rows)`: each row's dependence on each edge."""
    edges: dict[int, Tensor] = {}
    for order, by_input, by_output in found:
        if order not in edges:
            edges[order] = by_output.new_zeros(inputs, *by_output.shape)
        if by_input is None:
            edges[order] += by_output
        else:
            edges[order].addcmul_(by_input[:, None], by_output)
    return edges if mask is None else {order: e * mask[..., None] for order, e in edges.items()}


def _derivatives(function: Callable[[Tensor], Tensor], x: Tensor) -> Iterator[Tensor]:
    """The values of a function that treats each entry by itself, then its derivatives in turn."""
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        values = function(x)
    while True:
        yield values.detach()
        # The gradient is linear in the cotangent, with the derivatives as its slopes.
        cotangent = torch.zeros_like(values, requires_grad=True)
        (gradient,) = pull_back(values, [x], cotangent, graph=True)
        (values,) = pull_back(gradient, [cotangent], torch.ones_like(gradient), graph=True)
