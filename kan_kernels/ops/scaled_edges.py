"""A layer of edges with its `Scaling`, in one call of the C++ kernels.

In a small network the torch calls around a layer cost more than the layer. This is a shortcut for
plain eager calls only, and no operator: whatever records or transforms a call sees its parts.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from kan_kernels.backends.cpu import scaled_edges as kernels
from kan_kernels.backends.interface import (
    NO_EDGE_GRADIENTS,
    EdgeFields,
    EdgeInputs,
    Scaling,
    Tensors,
)
from kan_kernels.backends.tracing import is_final, without_autocast
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.ops.edges import edges
from kan_kernels.ops.interface import add
from kan_kernels.ops.reverse import Context
from kan_kernels.ops.shortcuts import are_vectors, shortcut_call


def scaled_edges(options: EdgeOptions, layer: EdgeInputs, scaling: Scaling) -> Tensor | None:
    """The result, or None if the caller has to compose it from torch's calls and `edges`."""
    call = shortcut_call(options, layer, scaling) if _suits(layer, scaling) else None
    if call is None:
        return None
    if not torch.is_grad_enabled():
        return kernels.forward(options, layer, scaling)[0]
    if any(each is not None and each.requires_grad for each in scaling):
        return None
    return _ScaledEdges.apply(*layer, call, scaling)[0]


def _suits(layer: EdgeInputs, scaling: Scaling) -> bool:
    """Whether no part of the scaling has to be cast or broadcast."""
    (inputs, _, outputs), dtype, mask = layer.coefficients.shape, layer.knots.dtype, scaling.mask
    return (
        are_vectors((scaling.shift, scaling.divisor), inputs, dtype)
        and are_vectors((scaling.gain, scaling.offset), outputs, dtype)
        and (mask.is_cpu and mask.dtype is torch.bool and mask.shape == (inputs, outputs))
    )


class _ScaledEdges(Function):
    """The normalised rows are a second output, so that second derivatives reach x through them."""

    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> tuple[Tensor, Tensor]:
        *inputs, ctx.call, scaling = arguments
        y, normalised = kernels.forward(ctx.call.options, EdgeInputs._make(inputs), scaling)
        ctx.save_for_backward(normalised, *inputs[1:], scaling.divisor, scaling.mask, scaling.gain)
        ctx.set_materialize_grads(False)
        return y, normalised

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Tensors:
        grad, by_normalised = grads
        saved = ctx.saved_tensors
        layer, (divisor, mask, gain) = EdgeInputs._make(saved[:-3]), saved[-3:]
        call, needs = ctx.call, EdgeFields[bool]._make(ctx.needs_input_grad[:-2])
        fused = grad is not None and by_normalised is None and is_final((grad, *saved))
        if fused and _suits(layer, Scaling(None, divisor, mask, gain, gain)):
            assert grad is not None
            edges.check_backward(call.options, needs, grad, layer)
            found = kernels.backward(call.options, needs, grad, layer, divisor, mask, gain)
            return (*found, None, None)

        def masked(values: Tensor | None) -> Tensor | None:
            return None if values is None else values * mask

        by: EdgeFields[Tensor | None] = NO_EDGE_GRADIENTS
        if grad is not None:
            layer = layer._replace(scale=masked(layer.scale), base_weight=masked(layer.base_weight))
            with without_autocast(grad):
                by = EdgeFields._make(edges.gradients(call, needs, grad * gain, layer))
        by_x = add(by.x, by_normalised) if needs.x else None
        if by_x is not None and divisor is not None:
            by_x = by_x / divisor
        by = by._replace(x=by_x, scale=masked(by.scale), base_weight=masked(by.base_weight))
        return (*by, None, None)
