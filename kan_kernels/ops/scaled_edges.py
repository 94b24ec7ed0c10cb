"""A layer of edges with its `Scaling`, in one call of the C++ kernels.

In a small network the torch calls around a layer cost more than the layer. This is a shortcut for
plain eager calls only, and no operator: whatever records or transforms a call sees its parts.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from kan_kernels.backends import choice
from kan_kernels.backends.cpu import scaled_edges as kernels
from kan_kernels.backends.interface import (
    NO_EDGE_GRADIENTS,
    EdgeFields,
    EdgeInputs,
    KernelCall,
    Scaling,
    Tensors,
)
from kan_kernels.backends.tracing import is_autocast, is_final, is_plain_eager, without_autocast
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.compat import is_transformed
from kan_kernels.ops.edges import edges
from kan_kernels.ops.interface import Call, add
from kan_kernels.ops.reverse import Context


def scaled_edges(options: EdgeOptions, layer: EdgeInputs, scaling: Scaling) -> Tensor | None:
    """The result, or None if the caller has to compose it from torch's calls and `edges`."""
    x, knots, coefficients = layer.x, layer.knots, layer.coefficients
    if is_transformed() or not (is_plain_eager(layer + scaling) and _suits(layer, scaling)):
        return None
    if knots.dtype is not x.dtype:
        return None
    backend = choice.request(knots)
    edges.check(options, layer)
    call = KernelCall(edges.name, options, x, coefficients, layer)
    if backend == choice.AUTOTUNE or not choice.is_cpu_kernel(backend, call):
        return None
    if not torch.is_grad_enabled():
        return kernels.forward(options, layer, scaling)[0]
    return _ScaledEdges.apply(*layer, Call(edges, backend, options), scaling)[0]


def _suits(layer: EdgeInputs, scaling: Scaling) -> bool:
    """Whether nothing has to be cast or broadcast, and the scaling is constant."""
    x, dtype = layer.x, layer.coefficients.dtype
    inputs, _, outputs = layer.coefficients.shape
    shift, divisor, mask, gain, offset = scaling
    if not (x.dtype is dtype and dtype.itemsize >= 4 and x.is_cpu) or is_autocast(x):
        return False
    for values, size in ((shift, inputs), (divisor, inputs), (gain, outputs), (offset, outputs)):
        if values is None:
            continue
        if values.dtype is not dtype or values.shape != (size,):
            return False
        if values.requires_grad or not values.is_cpu:
            return False
    return mask.is_cpu and mask.dtype is torch.bool and mask.shape == (inputs, outputs)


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
