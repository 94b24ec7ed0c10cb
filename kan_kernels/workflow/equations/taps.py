"""Each row's gradient by a layer's weights, from one backward pass through all rows.

A layer computes `y[o] = Σ_i φ[i,o](x[i])`, and a residual may differentiate that by x any number of
times. A tap adds a change δφ of the edges to the layer's output. The change is zero, so the tap
computes nothing, but autograd carries it through the residual's derivatives. The last backward
pass then tells how much each row depends on each derivative of each edge.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function


class Sensitivity(NamedTuple):
    """Row n moves by `Σ by_input[n,i] · by_output[n,o] · δφ[i,o]⁽ᵒʳᵈᵉʳ⁾(x[n,i])`."""

    order: int
    by_input: Tensor | None  # None stands for ones
    by_output: Tensor


class Tap:
    """One call of a layer. A backward pass to `anchor` fills `found`, while that is a list.

    `order` is the highest derivative by x that has been taken of the layer's output.
    """

    def __init__(self, x: Tensor, anchor: Tensor) -> None:
        self.x, self.anchor = x.detach(), anchor
        self.order = 0
        self.found: list[Sensitivity] | None = None

    def attach(self, x: Tensor, y: Tensor) -> Tensor:
        self.output_shape = y.shape
        return y + _ToOutputs.run(self, 0, x, None)


class _Change(Function):
    @classmethod
    def run(cls, tap: Tap, order: int, x: Tensor, other: Tensor | None) -> Tensor:
        tap.order = max(tap.order, order)
        zeros: Tensor = cls.apply(tap, order, x, other, tap.anchor)  # type: ignore[no-untyped-call]
        return zeros


class _ToOutputs(_Change):
    """`Σ_i by_input[i] · δφ[i,o]⁽ᵒʳᵈᵉʳ⁾(x[i])`."""

    @staticmethod
    def forward(ctx: Any, tap: Tap, order: int, x: Tensor, by_input: Tensor, _: Tensor) -> Tensor:
        ctx.tap, ctx.order = tap, order
        ctx.save_for_backward(x, by_input)
        return x.new_zeros(tap.output_shape)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, by_input), by_output = ctx.saved_tensors, grads[0]
        if not _goes_on(ctx.tap, Sensitivity(ctx.order, by_input, by_output)):
            return (None,) * 5
        slope = _ToInputs.run(ctx.tap, ctx.order + 1, x, by_output)
        if by_input is None:
            return None, None, slope, None, None
        return None, None, slope * by_input, _ToInputs.run(ctx.tap, ctx.order, x, by_output), None


class _ToInputs(_Change):
    """`Σ_o by_output[o] · δφ[i,o]⁽ᵒʳᵈᵉʳ⁾(x[i])`."""

    @staticmethod
    def forward(ctx: Any, tap: Tap, order: int, x: Tensor, by_output: Tensor, _: Tensor) -> Tensor:
        ctx.tap, ctx.order = tap, order
        ctx.save_for_backward(x, by_output)
        return torch.zeros_like(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, by_output), by_input = ctx.saved_tensors, grads[0]
        if not _goes_on(ctx.tap, Sensitivity(ctx.order, by_input, by_output)):
            return (None,) * 5
        slope = _ToInputs.run(ctx.tap, ctx.order + 1, x, by_output)
        return None, None, slope * by_input, _ToOutputs.run(ctx.tap, ctx.order, x, by_input), None


def _goes_on(tap: Tap, sensitivity: Sensitivity) -> bool:
    """Record a sensitivity if asked to, and tell whether this backward pass builds a graph."""
    if tap.found is not None:
        # The graph holds the tap, so a tap that held the graph would keep both alive for good.
        order, by_input, by_output = sensitivity
        by_input = None if by_input is None else by_input.detach()
        tap.found.append(Sensitivity(order, by_input, by_output.detach()))
    return torch.is_grad_enabled()
