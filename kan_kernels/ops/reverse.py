"""The reverse-mode rules of an op, shared by its autograd functions and its operators."""

from typing import Protocol

from torch import Tensor

from kan_kernels.backends.interface import Needs, Tensors
from kan_kernels.backends.tracing import is_autocast, without_autocast
from kan_kernels.ops.interface import AnyCall


class Context(Protocol):
    """What these rules use of the `ctx` that autograd passes."""

    call: AnyCall
    needs_input_grad: Needs
    saved_tensors: tuple[Tensor, ...]  # with None for an absent input

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def save_for_forward(self, *tensors: Tensor | None) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


def save_forward(ctx: Context, call: AnyCall, inputs: Tensors, y: Tensor) -> Tensors:
    saved = (*inputs, y) if call.op.keeps_output else inputs
    ctx.call = call
    ctx.save_for_backward(*saved)
    return saved


def reverse_forward(ctx: Context, grad: Tensor | None) -> Tensors:
    """Differentiate a forward call: one gradient per input."""
    call = ctx.call
    needs = ctx.needs_input_grad[: len(call.op.inputs)]
    if grad is None or not any(needs):
        return [None] * len(needs)
    if is_autocast(grad):  # a loss on slopes is often made inside it
        with without_autocast(grad):
            return reverse_forward(ctx, grad)
    saved = ctx.saved_tensors
    if call.op.keeps_output:  # only a shortcut for the kernel: `hvp` goes through the inputs
        saved = (*saved[:-1], saved[-1].detach())
    return call.op.gradients(call, needs, grad, saved)


def save_backward(ctx: Context, call: AnyCall, tensors: Tensors) -> None:
    ctx.call = call
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def reverse_backward(ctx: Context, directions: Tensors) -> Tensors:
    """Differentiate a backward call: one gradient for `grad`, each input, and any kept output."""
    call, (grad, *saved) = ctx.call, ctx.saved_tensors
    count = len(call.op.inputs)
    inputs, kept = saved[:count], [None] * len(saved[count:])
    by_grad, *needs = ctx.needs_input_grad[: 1 + count]
    directions = [d if made else None for d, made in zip(directions, call.needs, strict=True)]
    if all(direction is None for direction in directions):
        return [None] * (1 + len(saved))
    with without_autocast(grad):
        tangent = call.op.jvp(call, inputs, directions) if by_grad else None
        if not any(needs):
            return [tangent, *[None] * len(saved)]
        return [tangent, *call.op.hvp(call, tuple(needs), grad, inputs, directions), *kept]
