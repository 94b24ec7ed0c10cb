"""The reverse-mode rules of `FusedOp`, shared by its autograd functions and its dispatcher ops."""

from typing import Any

from torch import Tensor

from kan_kernels.ops.call import Call, Tensors


def save_forward(ctx: Any, call: Call, inputs: Tensors, y: Tensor) -> Tensors:
    saved = (*inputs, y) if call.op.keeps_output else inputs
    ctx.call = call
    ctx.save_for_backward(*saved)
    return saved


def reverse_forward(ctx: Any, grad: Tensor | None) -> Tensors:
    """One gradient per input."""
    call: Call = ctx.call
    needs = ctx.needs_input_grad[: len(call.op.inputs)]
    if grad is None:
        return [None] * len(needs)
    saved = ctx.saved_tensors
    if call.op.keeps_output:  # only a shortcut for the kernel: curvature goes through the inputs
        saved = (*saved[:-1], saved[-1].detach())
    return call.op.gradients(call, needs, grad, saved)


def save_backward(ctx: Any, call: Call, tensors: Tensors) -> None:
    ctx.call = call
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def reverse_backward(ctx: Any, directions: Tensors) -> Tensors:
    """One gradient per tensor of a backward call: `grad`, the inputs, and any kept output."""
    call: Call = ctx.call
    count = len(call.op.inputs)
    grad, *saved = ctx.saved_tensors
    needs = ctx.needs_input_grad[1 : 1 + count]
    directions = [d if made else None for d, made in zip(directions, call.needs, strict=True)]
    found: list[Tensor | None] = [None] * (1 + len(saved))
    if any(direction is not None for direction in directions):
        if ctx.needs_input_grad[0]:
            found[0] = call.op.tangent(call, saved[:count], directions)
        if any(needs):
            found[1 : 1 + count] = call.op.curvature(call, needs, grad, saved[:count], directions)
    return found
