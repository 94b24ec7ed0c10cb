"""Coordinates in which equal damping favours smooth changes to a spline.

A derivative magnifies a spline's finest wiggles, so damping all coefficients alike would hold back
the smooth changes and let the wiggles soak up the residual. Here each mode of a spline is shrunk
by its roughness, which is damping in a Sobolev norm. A finer grid then behaves like a coarse one.
"""

import functools
import math

import torch
from torch import Tensor, nn

from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.workflow.equations.weights import Weights

_FREE_MODES = 4  # half-waves along a spline that are damped little more than a constant


class SmoothCoordinates:
    def __init__(self, model: nn.Module, weights: Weights) -> None:
        layers = (module for module in model.modules() if isinstance(module, FusedKANLayer))
        splines = {layer.coefficients for layer in layers}
        self.parts = [(span, p.shape) for p, span in weights.spans.items() if p in splines]

    def to_weights(self, move: Tensor) -> Tensor:
        """A move in these coordinates, as a move of the weights."""
        move = move.clone()
        for span, shape in self.parts:
            move[span] = (_modes(shape[1]).to(move) @ move[span].view(shape)).flatten()
        return move

    def convert_(self, gradients: Tensor) -> Tensor:
        """Turn `(weights, ...)` derivatives by the weights into ones by these coordinates."""
        for span, (inputs, count, _) in self.parts:
            modes = _modes(count).to(gradients)
            for edges in gradients[span].view(inputs, count, -1):
                edges.copy_(modes.T @ edges)
        return gradients


@functools.lru_cache(maxsize=16)
def _modes(count: int) -> Tensor:
    """`(coefficients, modes)`."""
    unit = torch.eye(count, dtype=torch.float64, device="cpu")
    bends = unit.diff(n=2, dim=0) * (count / (math.pi * _FREE_MODES)) ** 2
    roughness, modes = torch.linalg.eigh(unit + bends.T @ bends)
    scaled: Tensor = modes * (count / roughness).sqrt()
    return scaled
