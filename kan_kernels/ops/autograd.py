"""The autograd functions that carry an op's derivative rules.

The plain ones are the cheapest to call. The transformed ones add what `torch.func` and forward mode
need. Each takes its tensors first and a `Call` last, which `Function.apply` leaves untyped.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Function

from kan_kernels.backends.interface import Tensors
from kan_kernels.ops import batching
from kan_kernels.ops.interface import add
from kan_kernels.ops.reverse import (
    Context,
    reverse_backward,
    reverse_forward,
    save_backward,
    save_forward,
)


class VmapInfo(Protocol):
    batch_size: int


class Forward(Function):
    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> Tensor:
        *inputs, call = arguments
        y = call.op.run_forward(call.backend, call.options, inputs)
        save_forward(ctx, call, inputs, y)
        return y

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> Tensors:
        return (*reverse_forward(ctx, *grads), None)


class Backward(Function):
    @staticmethod
    def forward(ctx: Context, grad: Tensor, *arguments: Any) -> Tensors:
        *saved, call = arguments
        save_backward(ctx, call, (grad, *saved))
        return tuple(call.op.run_backward(call, call.needs, grad, saved))

    @staticmethod
    def backward(ctx: Context, *directions: Tensor | None) -> Tensors:
        return (*reverse_backward(ctx, directions), None)


class TransformedForward(Forward):
    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        *inputs, call = arguments
        return call.op.forward_op(*inputs, list(call.options), call.backend)

    @staticmethod
    def setup_context(ctx: Context, inputs: Sequence[Any], output: Tensor) -> None:
        *tensors, call = inputs
        ctx.save_for_forward(*save_forward(ctx, call, tensors, output))
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Context, *directions: Tensor | None) -> Tensor:
        call = ctx.call
        return call.op.jvp(call, ctx.saved_tensors[: len(call.op.inputs)], directions[:-1])

    @staticmethod
    def vmap(info: VmapInfo, in_dims: batching.Dims, *arguments: Any) -> tuple[Tensor, int]:
        *inputs, call = arguments
        return batching.forward(call, info.batch_size, inputs, in_dims[:-1]), 0


class TransformedBackward(Backward):
    @staticmethod
    def forward(*arguments: Any) -> Tensors:
        grad, *saved, call = arguments
        return tuple(call.dispatch_backward(grad, saved))

    @staticmethod
    def setup_context(ctx: Context, inputs: Sequence[Any], output: Tensors) -> None:
        *tensors, call = inputs
        save_backward(ctx, call, tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def jvp(ctx: Context, *all_directions: Tensor | None) -> Tensors:
        call, (grad, *saved) = ctx.call, ctx.saved_tensors
        count = len(call.op.inputs)
        grad_direction, *directions = all_directions[: 1 + count]
        found: Tensors = [None] * count
        if any(direction is not None for direction in directions):
            found = call.op.hvp(call, call.needs, grad, saved[:count], directions)
        if grad_direction is not None:
            found = list(
                map(add, found, call.op.gradients(call, call.needs, grad_direction, saved))
            )
        return tuple(
            torch.zeros_like(value) if needed and term is None else term
            for needed, term, value in zip(call.needs, found, saved, strict=False)
        )

    @staticmethod
    def vmap(
        info: VmapInfo, in_dims: batching.Dims, *arguments: Any
    ) -> tuple[Tensors, batching.Dims]:
        *tensors, call = arguments
        found = batching.backward(call, info.batch_size, tensors, in_dims[:-1])
        return tuple(found), tuple(None if gradient is None else 0 for gradient in found)
