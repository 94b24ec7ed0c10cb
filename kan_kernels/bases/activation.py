"""The base activations that the kernels know, differentiated any number of times."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.bases.options import SILU, EdgeOptions


def base_activation(options: EdgeOptions, x: Tensor) -> Tensor:
    """Derivative `options.derivative` of SiLU or of the identity."""
    order = options.derivative
    if options.activation != SILU:
        return torch.full_like(x, order == 1) if order else x
    if order == 0:
        return F.silu(x)
    rising, falling = torch.sigmoid(x), torch.sigmoid(-x)
    higher, lower = (_sigmoid_derivative(n, rising, falling) for n in (order, order - 1))
    return (x * higher).add_(lower, alpha=order)


def _sigmoid_derivative(order: int, rising: Tensor, falling: Tensor) -> Tensor:
    """A polynomial in s = sigmoid(x) and c = 1 - s, which does not cancel in the tails."""
    if order <= 1:
        return rising * falling if order else rising
    weights = [1]  # of s^(j+1) c^(n-j) in derivative n; s' = sc and c' = -sc give the next
    for n in range(1, order):
        pairs = enumerate(zip([*weights, 0], [0, *weights], strict=True))
        weights = [(j + 1) * own - (n - j + 1) * before for j, (own, before) in pairs]
    terms = (w * rising ** (j + 1) * falling ** (order - j) for j, w in enumerate(weights))
    return sum(terms, torch.zeros_like(rising))
