"""Dense bases: `(batch, in) -> (batch, in, basis)`."""

import torch
from torch import Tensor

from kan_kernels.backends.options import GAUSSIAN, LINEAR_SPLINE, EdgeOptions


def forward(options: EdgeOptions, x: Tensor, knots: Tensor) -> Tensor:
    return evaluate(options, x.to(knots.dtype), knots).to(x.dtype)


def evaluate(options: EdgeOptions, x: Tensor, knots: Tensor) -> Tensor:
    x = x.unsqueeze(-1)
    if options.basis == GAUSSIAN:
        values = _gaussians(x, knots)
    else:
        values = _bsplines(x, knots, options.degree, linear=options.basis == LINEAR_SPLINE)
    return values + 0 * x  # an infinite x must not pass for a far-away one


def _gaussians(x: Tensor, centres: Tensor) -> Tensor:
    spacing = (centres[:, -1:] - centres[:, :1]) / (centres.shape[1] - 1)
    distance = ((x - centres) / spacing).clamp(-40, 40)  # beyond this, exp gives 0 in any dtype
    return torch.exp(-distance * distance)


def _bsplines(x: Tensor, knots: Tensor, degree: int, linear: bool) -> Tensor:
    """The Cox-de Boor recursion."""
    margin = degree if linear else 0
    low, high = knots[:, margin, None], knots[:, -1 - margin, None]
    inner = torch.where(x < low, low, torch.where(x >= high, high, x))

    left, right = knots[:, :-1], knots[:, 1:]
    inside = (left <= x) & (x < right)
    if linear:  # the tangent comes from the first or last interval that is not empty
        last = (left < high) & (high <= right)
        inside = ((left <= inner) & (inner < right) & (inner < high)) | (last & (inner >= high))
    values = inside.to(x.dtype)

    for p in range(1, degree + 1):
        offset = inner - knots
        if linear and p == degree:
            # B' is `degree` times the slope of this last step, so this adds (x - inner) B'(inner).
            offset = offset + degree * (x - inner)
        span = knots[:, p:] - knots[:, :-p]
        share = values / torch.where(span > 0, span, 1)  # 0/0 = 0: values is 0 where span is
        values = offset[..., : -p - 1] * share[..., :-1] - offset[..., p + 1 :] * share[..., 1:]
    return values
