"""Where the knots go. Each function returns `(in, G + 2k + 1)` knots."""

import torch
from torch import Tensor

_LEAST_ULPS = 16  # between knots, so that rounding cannot merge them
_TAIL = 20  # one row in so many, at each end, is not part of a column's bulk
_PULL_REACH = 0.02  # of the bulk's width: the farthest that the pull towards even moves a knot
_MOST_PULL = 1e-3  # the even grid's largest share


def data_knots(x: Tensor, grid_size: int, degree: int, dtype: torch.dtype) -> Tensor:
    """Knots that span each column of `(rows, in)` data.

    Their density is half that of the distinct values and half even: the bulk of a skewed column
    is resolved, its tails are not starved, and repeated values do not make knots pile up.
    """
    values = x.T.contiguous().sort().values.double()
    low, high = values[:, :1], values[:, -1:]
    span = high - low

    steps = torch.linspace(0, 1, grid_size + 1, dtype=torch.float64, device=x.device)
    ranks = (values.diff(prepend=low) > 0).cumsum(1)
    even_share = (values - low) / torch.where(span > 0, span, 1)
    shares = (ranks / ranks[:, -1:].clamp(min=1).double() + even_share) / 2
    places = _interpolate(steps.expand(len(values), -1).contiguous(), shares, even_share)
    # A pull towards even keeps knots apart inside a tight cluster. Far outliers must not make it
    # wider than the bulk, nor may it be less than `dtype` resolves there.
    bulk = values[:, [len(x) // _TAIL, -1 - len(x) // _TAIL]]
    resolution = _LEAST_ULPS * grid_size * torch.finfo(dtype).eps
    resolved = resolution * bulk.abs().amax(1, keepdim=True)
    reach = torch.maximum(_PULL_REACH * bulk.diff(), resolved).where(bulk.diff() > 0, span)
    places = places.lerp(steps, (reach / span).nan_to_num(1).clamp(max=_MOST_PULL))

    # A column too narrow for distinct knots in `dtype` gets an even grid around it.
    least_span = resolution * torch.maximum(low.abs(), high.abs())
    least_span = torch.where(span > 0, least_span, least_span.clamp(min=2))
    widened = (low + high) / 2 + least_span * (steps - 0.5)
    grid = torch.where(span < least_span, widened, low.lerp(high, places))
    return _extend(grid, degree).to(dtype)


def subdivided_knots(knots: Tensor, grid_size: int, degree: int, keep_margins: bool) -> Tensor:
    """The same range and density in `grid_size` intervals; a multiple keeps every old knot."""
    old = knots[:, degree:-degree].double()
    old_size = old.shape[1] - 1
    scaled = torch.arange(grid_size + 1, device=knots.device) * old_size
    left = (scaled // grid_size).clamp(max=old_size - 1)
    grid = old[:, left].lerp(old[:, left + 1], (scaled - left * grid_size).double() / grid_size)
    if keep_margins:
        return torch.cat([knots[:, :degree], grid.to(knots.dtype), knots[:, -degree:]], 1)
    return _extend(grid, degree).to(knots.dtype)


def check_knots(name: str, knots: Tensor, degree: int) -> None:
    problems = {
        "be finite": ~knots.isfinite().all(1),
        "not decrease": (knots.diff() < 0).any(1),
        "span a grid of some width": knots[:, degree] >= knots[:, -1 - degree],
    }
    for rule, broken in problems.items():
        if broken.any():
            row = int(broken.nonzero()[0])
            raise ValueError(f"{name} must {rule}, but input {row} has {knots[row].detach()}")


def _extend(grid: Tensor, degree: int) -> Tensor:
    low, high = grid[:, :1], grid[:, -1:]
    margin = (high - low) / (grid.shape[1] - 1) * torch.arange(1, degree + 1, device=grid.device)
    return torch.cat([low - margin.flip(1), grid, high + margin], 1)


def _interpolate(at: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """`numpy.interp` for each row."""
    right = torch.searchsorted(xs, at).clamp(max=xs.shape[1] - 1)
    left = (right - 1).clamp(min=0)
    x0, x1 = xs.gather(1, left), xs.gather(1, right)
    return ys.gather(1, left).lerp(
        ys.gather(1, right), (at - x0) / torch.where(x1 > x0, x1 - x0, 1)
    )
