"""A FastKAN layer with its LayerNorm and its base branch, in one call of the C++ kernels.

Like `scaled_edges`, this is a shortcut for plain eager calls only, and no operator.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Function

from kan_kernels.backends.cpu import fastkan as kernels
from kan_kernels.backends.interface import NO_EDGE_GRADIENTS, EdgeFields, EdgeInputs, Norm, Tensors
from kan_kernels.backends.tracing import is_final, without_autocast
from kan_kernels.bases.activation import base_activation
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.ops.edges import edges
from kan_kernels.ops.interface import Call
from kan_kernels.ops.reverse import Context
from kan_kernels.ops.shortcuts import are_vectors, shortcut_call


def fastkan(options: EdgeOptions, layer: EdgeInputs, norm: Norm) -> Tensor | None:
    """The result, or None if the caller has to compose it from torch's calls and `edges`."""
    if layer.knots.shape[1] > kernels.MOST_CENTRES or not _suits(layer, norm):
        return None
    call = shortcut_call(options, layer, norm[:2])
    if call is None:
        return None
    if not torch.is_grad_enabled():
        return kernels.forward(options, layer, norm)
    return _FastKAN.apply(*layer, norm.weight, norm.bias, (call, norm.epsilon))


def _suits(layer: EdgeInputs, norm: Norm) -> bool:
    return are_vectors(norm[:2], layer.knots.shape[0], layer.knots.dtype)


class _Context(Context, Protocol):
    epsilon: float


class _FastKAN(Function):
    @staticmethod
    def forward(ctx: _Context, *arguments: Any) -> Tensor:
        *inputs, weight, bias, (ctx.call, epsilon) = arguments
        ctx.epsilon = epsilon
        ctx.save_for_backward(*inputs, weight, bias)
        return kernels.forward(
            ctx.call.options, EdgeInputs._make(inputs), Norm(weight, bias, epsilon)
        )

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor) -> Tensors:
        (grad,), call, saved, needs = grads, ctx.call, ctx.saved_tensors, ctx.needs_input_grad
        layer, norm = EdgeInputs._make(saved[:-2]), Norm(saved[-2], saved[-1], ctx.epsilon)
        wanted, wants_norm = EdgeFields[bool]._make(needs[:-3]), any(needs[-3:])
        if is_final((grad, *saved)) and _suits(layer, norm):
            edges.check_backward(call.options, wanted, grad, layer)
            return (*kernels.backward(call.options, wanted, wants_norm, grad, layer, norm), None)
        with without_autocast(grad):
            return (*_backward_in_steps(call, wanted, wants_norm, grad, layer, norm), None)


def _backward_in_steps(
    call: Call[EdgeOptions],
    needs: EdgeFields[bool],
    needs_norm: bool,
    grad: Tensor,
    layer: EdgeInputs,
    norm: Norm,
) -> Tensors:
    """As the backward kernel, in calls that can be differentiated again."""
    x, base_weight, shape = layer.x, layer.base_weight, norm.weight.shape
    assert base_weight is not None
    rows, *moments = torch.native_layer_norm(x, shape, *norm)
    of_rows = needs._replace(x=needs.x or needs_norm, base_weight=False)
    by: EdgeFields[Tensor | None] = NO_EDGE_GRADIENTS
    if any(of_rows):
        gaussians = layer._replace(x=rows, base_weight=None)
        by = EdgeFields._make(edges.gradients(call, of_rows, grad, gaussians))
    by_x, *by_norm = None, None, None
    if of_rows.x:
        by_x, *by_norm = torch.ops.aten.native_layer_norm_backward(
            by.x, x, shape, *moments, norm.weight, norm.bias, [needs.x, needs_norm, needs_norm]
        )
    if by_x is not None:
        slopes = base_activation(call.options.differentiated(), x)
        by_x = by_x.addcmul(grad @ base_weight.T, slopes)
    by_base = base_activation(call.options, x).T @ grad if needs.base_weight else None
    return (*by._replace(x=by_x, base_weight=by_base), *by_norm)
