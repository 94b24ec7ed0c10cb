"""Knots that follow a solution: they cover their inputs, and gather where the residual is large."""

import bisect
import heapq
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.functional.splines import bspline_basis
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.workflow.random_curves import set_splines

_NARROWEST = 1e-4  # of a grid's width, for an interval or the inputs' range; float32 resolves it
_SLACK = 0.3  # of the inputs' range: how much further than its margin a grid may reach
_ERROR_FLOOR = 0.02  # of the mean, so that an interval that happens to have no points is split too
_ERROR_DROP = 16.0  # in each half of a split interval; less than theory says, as errors spread
_LEAST_POINTS = 16  # in an interval to be split; between points, a spline could cheat unseen
_RIDGE = 1e-13  # for basis functions that lie beyond all inputs


def covers(layer: FusedKANLayer, x: Tensor, margin: float) -> bool:
    """Whether every grid reaches well beyond its column of x, and wastes little."""
    grid, (low, high) = _grid(layer), _range(layer, x)
    spare = torch.stack([low - grid[:, 0], grid[:, -1] - high]) / (high - low)
    return bool(((spare > margin / 4) & (spare < margin + _SLACK)).all())


def regrid(
    layer: FusedKANLayer, x: Tensor, margin: float, size: int, errors: Tensor | None
) -> None:
    """Fit the grids to x, and split intervals until there are `size`, keeping the function.

    `errors` holds the squared residual for each row of x; without it, the widest are split.
    Interior knots stay if they can, since the function is then kept exactly.
    """
    old, (low, high), degree = _grid(layer), _range(layer, x), layer.spline_order
    grid = torch.stack([_spanning(*each, margin) for each in zip(old, low, high, strict=True)])
    if size > layer.grid_size:
        grid = torch.stack([_split(*each, errors, size) for each in zip(grid, x.T, strict=True)])
    shares = torch.linspace(0, 1, 2 * degree + 2).to(grid)
    points = grid[:, :-1, None].lerp(grid[:, 1:, None], shares).flatten(1).T.contiguous()
    grid[:, 0], grid[:, -1] = low - margin * (high - low), high + margin * (high - low)
    steps = torch.arange(1, degree + 1, device=grid.device)
    widths = grid.diff()
    below, above = (
        grid[:, :1] - widths[:, :1] * steps.flip(0),
        grid[:, -1:] + widths[:, -1:] * steps,
    )
    knots = torch.cat([below, grid, above], 1)

    # The margins get no points, so they continue the end pieces, and not the old grid's tangents.
    before = bspline_basis(points, layer.knots, degree, outside=layer.outside).transpose(0, 1)
    after = bspline_basis(points, knots, degree).transpose(0, 1)
    ridge = _RIDGE * torch.eye(after.shape[2]).to(after).expand(len(after), -1, -1)
    values = F.pad(before @ layer.coefficients, (0, 0, 0, after.shape[2]))
    coefficients = torch.linalg.lstsq(torch.cat([after, ridge], 1), values, driver="gels").solution
    set_splines(layer, knots, coefficients)


def _grid(layer: FusedKANLayer) -> Tensor:
    return layer.knots[:, layer.spline_order : -layer.spline_order]


def _range(layer: FusedKANLayer, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's ends. A constant one counts as filling most of its grid."""
    (low, high), grid = x.aminmax(dim=0), _grid(layer)
    width = grid[:, -1] - grid[:, 0]
    reach = (0.35 * width).where(high - low < _NARROWEST * width, 0)
    return low - reach, high + reach


def _spanning(grid: Tensor, low: Tensor, high: Tensor, margin: float) -> Tensor:
    """One input's grid, ending at `low` and `high`."""
    reach = (grid[-1] - grid[0]) * margin / (1 + 2 * margin)
    grid = grid.clone()
    if len(grid) > 2:
        # The ends of the range that this grid was made for.
        start = torch.minimum(grid[0] + reach, grid[1].lerp(grid[0], _NARROWEST))
        end = torch.maximum(grid[-1] - reach, grid[-2].lerp(grid[-1], _NARROWEST))
        if min((grid[1] - low) / (grid[1] - start), (high - grid[-2]) / (end - grid[-2])) < 0.4:
            grid = low + (grid - start) * (high - low) / (end - start)
    grid[0], grid[-1] = low, high
    return grid


def _split(grid: Tensor, x: Tensor, errors: Tensor | None, size: int) -> Tensor:
    """Halve one input's interval of the largest error, again and again."""
    totals, places = grid.diff(), x.sort().values.tolist()
    if errors is not None:
        intervals = torch.bucketize(x.contiguous(), grid[1:-1].contiguous())
        totals = torch.bincount(intervals, errors, len(totals))
        padded = torch.cat([totals[:1], totals, totals[-1:]])
        totals = (padded[:-2] + padded[2:]) / 4 + totals / 2 + _ERROR_FLOOR * totals.mean()
    ends = grid.tolist()

    def interval(error: float, start: float, end: float) -> _Interval:
        points = bisect.bisect_left(places, end) - bisect.bisect_right(places, start)
        is_open = points >= _LEAST_POINTS and end - start > _NARROWEST * (ends[-1] - ends[0])
        return _Interval(-error * is_open, start - end, start, end)

    queue = sorted(map(interval, totals.tolist(), ends, ends[1:]))
    while len(queue) < size:
        worst = heapq.heappop(queue)
        error, middle = -worst.minus_error / _ERROR_DROP, (worst.start + worst.end) / 2
        heapq.heappush(queue, interval(error, worst.start, middle))
        heapq.heappush(queue, interval(error, middle, worst.end))
    return grid.new_tensor([*sorted(each.start for each in queue), ends[-1]])


class _Interval(NamedTuple):
    """It sorts first if its error is largest, and else if it is widest."""

    minus_error: float
    minus_width: float
    start: float
    end: float
