"""The reverse-mode rules of `FusedOp`, shared by its autograd functions and its dispatcher ops."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from kan_kernels.backends.tracing import is_autocast, wants_gradient, without_autocast
from kan_kernels.ops.call import Call, Needs, Tensors

_LEAST_VALUES_TO_ASK = 1 << 15  # of x; asking autograd can cost as much as a smaller kernel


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
    if is_autocast(grad):  # a loss on slopes is often made inside it
        with without_autocast(grad):
            return reverse_forward(ctx, grad)
    saved = ctx.saved_tensors
    needs = _still_needed(ctx, needs, saved, call.op.row_inputs)
    if call.op.keeps_output:  # only a shortcut for the kernel: curvature goes through the inputs
        saved = (*saved[:-1], saved[-1].detach())
    return call.op.gradients(call, needs, grad, saved) if any(needs) else [None] * len(needs)


def save_backward(ctx: Any, call: Call, tensors: Tensors) -> None:
    ctx.call = call
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def reverse_backward(ctx: Any, directions: Tensors) -> Tensors:
    """One gradient per tensor of a backward call: `grad`, the inputs, and any kept output."""
    call: Call = ctx.call
    count = len(call.op.inputs)
    grad, *saved = ctx.saved_tensors
    needs = ctx.needs_input_grad[: 1 + count]
    needs = _still_needed(ctx, needs, (grad, *saved), 1 + call.op.row_inputs)
    by_grad, needs = needs[0], needs[1:]
    directions = [d if made else None for d, made in zip(directions, call.needs, strict=True)]
    found: list[Tensor | None] = [None] * (1 + len(saved))
    if any(direction is not None for direction in directions):
        inputs = saved[:count]
        with without_autocast(grad):
            if by_grad:
                found[0] = call.op.tangent(call, inputs, directions)
            if any(needs):
                found[1 : 1 + count] = call.op.curvature(call, needs, grad, inputs, directions)
    return found


def _still_needed(ctx: Any, needs: Needs, tensors: Tensors, first_weight: int) -> Needs:
    """`needs_input_grad` names the weights even if `autograd.grad` asks for x alone, and so on."""
    rows = tensors[0]
    if is_compiling() or type(rows) is not Tensor:
        return needs
    if not is_grad_enabled() and rows.numel() < _LEAST_VALUES_TO_ASK:
        return needs
    nodes = (node for node, _ in ctx.next_functions)  # one for each tensor that is not None
    by_rows = tuple(
        tensor is not None and wants_gradient(next(nodes)) for tensor in tensors[:first_weight]
    )
    by_weights = any(map(wants_gradient, nodes))  # kernels make theirs together
    return by_rows + tuple(needed and by_weights for needed in needs[first_weight:])
