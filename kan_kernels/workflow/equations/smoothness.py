"""Coordinates in which equal damping favours smooth changes to a spline.

A derivative magnifies a spline's finest wiggles, so damping all coefficients alike would hold back
the smooth changes and let the wiggles soak up the residual. Here each mode of a spline is shrunk
by its roughness, which is damping in a Sobolev norm. A finer grid then behaves like a coarse one.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.layers.stack import KANStack
from kan_kernels.workflow.differences import derivative_rows
from kan_kernels.workflow.equations.weights import Weights

# So many half-waves along a spline are damped little more than a constant. Curves of hidden nodes
# get fewer, because a fold in one of them is hard to undo.
_FREE_MODES, _HIDDEN_FREE_MODES = 12, 4
_ORDER = 4  # of the derivative that measures roughness; lower ones leave wiggles that stay for good


class _Part(NamedTuple):
    span: slice
    shape: torch.Size
    modes: Tensor  # (in, coefficients, modes)


class SmoothCoordinates:
    """They belong to the knots that the model has now."""

    def __init__(self, model: nn.Module, weights: Weights) -> None:
        layers = {m.coefficients: m for m in model.modules() if isinstance(m, FusedKANLayer)}
        stacks = (module for module in model.modules() if isinstance(module, KANStack))
        free = {b.splines: _HIDDEN_FREE_MODES for stack in stacks for b in stack.blocks[1:]}
        self.parts = [
            _Part(span, parameter.shape, _modes(layer, free.get(layer, _FREE_MODES)))
            for parameter, span in weights.spans.items()
            if (layer := layers.get(parameter)) is not None
        ]

    def to_weights(self, move: Tensor) -> Tensor:
        """A move in these coordinates, as a move of the weights."""
        move = move.clone()
        for span, shape, modes in self.parts:
            move[span] = (modes @ move[span].view(shape)).flatten()
        return move

    def convert_(self, gradients: Tensor) -> Tensor:
        """Turn `(weights, ...)` derivatives by the weights into ones by these coordinates."""
        for span, (inputs, count, _), modes in self.parts:
            for edges, each in zip(gradients[span].view(inputs, count, -1), modes, strict=True):
                edges.copy_(each.T @ edges)
        return gradients


def _modes(layer: FusedKANLayer, free: int) -> Tensor:
    """Roughness is measured against the local width of the intervals, so dense knots may bend."""
    knots, degree, count = layer.knots, layer.spline_order, layer.coefficients.shape[1]
    unit = torch.eye(count).to(knots).expand(len(knots), -1, -1)
    order = min(_ORDER, degree)
    derivative, widths = derivative_rows(knots, degree, order)
    roughness = derivative * (widths[..., None] * count / (math.pi * free)) ** order
    _, sizes, modes = torch.linalg.svd(torch.cat([unit, roughness], 1), full_matrices=False)
    scaled: Tensor = modes.mT * (math.sqrt(count) / sizes)[:, None]
    return scaled
