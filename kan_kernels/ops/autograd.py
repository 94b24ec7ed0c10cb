"""The derivative rules of `FusedOp`, and the autograd functions that carry them.

The eager functions are the cheapest to call. The transformed ones add what `torch.func` and
forward mode need. Each takes its tensors first and a `Call` last.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from kan_kernels.ops import batching, library
from kan_kernels.ops.call import Call, Tensors, add
from kan_kernels.ops.reverse import (
    reverse_backward,
    reverse_forward,
    save_backward,
    save_forward,
)


class _EagerForward(Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        inputs, call = arguments[:-1], arguments[-1]
        y = call.op.run_forward(call.backend, call.options, inputs)
        save_forward(ctx, call, inputs, y)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return (*reverse_forward(ctx, grads[0]), None)


class _EagerBackward(Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        tensors, call = arguments[:-1], arguments[-1]
        save_backward(ctx, call, tensors)
        return tuple(call.op.run_backward(call, call.needs, tensors[0], tensors[1:]))

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> Any:
        return (*reverse_backward(ctx, directions), None)


# Function.apply spends microseconds looking for torch.func, which the caller has ruled out.
apply_eager_forward = super(Function, _EagerForward).apply  # type: ignore[misc]
apply_eager_backward = super(Function, _EagerBackward).apply  # type: ignore[misc]


class TransformedForward(_EagerForward):
    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        call = arguments[-1]
        return call.op.forward_op(*arguments[:-1], list(call.options), call.backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_forward(*save_forward(ctx, inputs[-1], inputs[:-1], output))
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *directions: Any) -> Tensor:
        call: Call = ctx.call
        return call.op.tangent(call, ctx.saved_tensors[: len(call.op.inputs)], directions[:-1])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> Any:
        return batching.forward(arguments[-1], info.batch_size, arguments[:-1], in_dims[:-1]), 0


class TransformedBackward(_EagerBackward):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return tuple(library.dispatch_backward(arguments[-1], arguments[0], arguments[1:-1]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save_backward(ctx, inputs[-1], inputs[:-1])
        ctx.save_for_forward(*inputs[:-1])

    @staticmethod
    def jvp(ctx: Any, *all_directions: Any) -> Any:
        call: Call = ctx.call
        count = len(call.op.inputs)
        grad, *saved = ctx.saved_tensors
        grad_direction, *directions = all_directions[: 1 + count]
        found: Tensors = [None] * count
        if any(direction is not None for direction in directions):
            found = call.op.curvature(call, call.needs, grad, saved[:count], directions)
        if grad_direction is not None:
            found = list(
                map(add, found, call.op.gradients(call, call.needs, grad_direction, saved))
            )
        return tuple(
            torch.zeros_like(value) if needed and term is None else term
            for needed, term, value in zip(call.needs, found, saved, strict=False)
        )

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> Any:
        found = batching.backward(arguments[-1], info.batch_size, arguments[:-1], in_dims[:-1])
        return tuple(found), tuple(None if gradient is None else 0 for gradient in found)
