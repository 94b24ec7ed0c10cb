"""Fit `c·f(a·x + b) + d` to points, for many functions f and many edges at once.

For given a and b, c and d are a linear fit. So each function scans a table of argument ranges,
and Levenberg-Marquardt then refines the best few of all functions together.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.layers.library import SymbolicFunction
from kan_kernels.optim.least_squares import Array, least_squares
from kan_kernels.optim.systems import SmallSystem

_POINTS = 80  # to search on: five to a period of the fastest wave in the table
_STARTS = 2  # for each function, since the table's best range may be a look-alike's
_STEPS, _LEAST_GAIN = 14, 1e-2  # look-alikes creep on for ever, and the right function leaps
_NUDGE = 1e-7  # for a slope by finite differences: near the root of float64's precision
_EXACT = 1e-12  # a misfit below this is rounding error
# Far out or close up, every function looks like a line or a parabola, through huge cancelling
# terms. So an argument's range has a least half-width, and its middle a greatest size.
_NARROWEST, _FARTHEST = 0.02, 200
_COMPLEXITY_PRICE, _SHAPE_PRICE = 0.15, 0.25  # in decades of the misfit
# Whether the middle and the width of the argument's range matter.
_MOVES = {"neither": (0, 0), "shift": (1, 0), "scale": (0, 1), "periodic": (1, 1), "both": (1, 1)}
_MARGIN = 1.005  # where a domain has a closed end, new points must not fall just beyond it
_STEP_REACH, _STEP_PLACES = 0.03, 61  # of the scan for a step: just over the table's spacing
# Relative variation that is only rounding: of an edge, and of a function that c would magnify.
_FLAT_TARGET, _FLAT_VALUES, _TINY = 1e-14, 1e-7, 1e-30

Range = Sequence[float] | None


class Curve(NamedTuple):
    function: SymbolicFunction
    affine: Tensor  # a, b, c, d
    r2: float
    misfit: float  # 1 - r2, without its rounding

    def score(self, simplicity: float = 1.0, noise: float = 0.0) -> float:
        """Lower is better: a costlier function must clearly cut the misfit beyond `noise`."""
        shape = sum(_MOVES[self.function.shape])
        cost = _COMPLEXITY_PRICE * self.function.complexity + _SHAPE_PRICE * shape
        return math.log10(self.misfit - noise + _EXACT) + simplicity * cost


@torch.no_grad()
def fit_curves(
    x: Tensor,
    y: Tensor,
    functions: Sequence[SymbolicFunction],
    weights: Tensor | None = None,
    a_range: Range = None,
    b_range: Range = None,
) -> list[list[Curve]]:
    """For each of `(edges, rows)` points, a curve of each function that can be defined on them."""
    x, y = x.double().cpu(), y.double().cpu()
    weights = torch.ones_like(x) if weights is None else weights.cpu()
    low, high = x.aminmax(dim=1)
    centre, reach = (high + low) / 2, ((high - low) / 2).where(high > low, 1)
    u = (x - centre[:, None]) / reach[:, None]
    ranks = torch.linspace(0, x.shape[1] - 1, min(x.shape[1], _POINTS), device="cpu")
    rows = u.argsort()[:, ranks.round().long()]
    few, every = (
        _Points(*(each.gather(1, rows) for each in (u, y, weights))),
        _Points(u, y, weights),
    )

    # A wave that turned by more than half a period between neighbouring values would be an alias.
    gaps = u.sort().values.diff(append=u[:, :1] - 2)
    usual_gap = gaps.where(gaps > 0, math.nan).nanmedian(1).values.nan_to_num(0)

    def slopes_and_shifts(ranges: Tensor) -> tuple[Tensor, Tensor]:
        a = ranges[..., 1] / reach
        return a, ranges[..., 0] - a * centre

    def allowed(function: SymbolicFunction, ranges: Tensor) -> Tensor:
        middle, half = ranges.unbind(-1)
        extent = half.abs() * (_MARGIN if _has_closed_end(function) else 1)
        valid = function.covers(middle - extent, middle + extent)
        if function.shape == "periodic" and a_range is None:
            valid = valid & (extent * usual_gap <= math.pi)
        if bounded and function.shape in ("periodic", "both"):
            for value, limits in zip(slopes_and_shifts(ranges), (a_range, b_range), strict=True):
                if limits is not None:
                    valid = valid & (limits[0] <= value) & (value <= limits[1])
        return valid

    bounded = a_range is not None or b_range is not None
    found, starts, are_defined = [], [], []
    for function in functions:
        table = _table(function.shape)
        table = table[allowed(function, table[:, None]).any(1)]
        if len(table):
            valid = allowed(function, table[:, None]).expand(-1, len(x))
            misfits = few.misfits(function.apply(few.arguments(table[:, None])))
            order = misfits.where(valid, math.inf).argsort(dim=0, stable=True)[:_STARTS]
            order = order.where(valid.gather(0, order), order[0]).expand(_STARTS, -1)
            found.append(function)
            starts.append(table[order])
            are_defined.append(valid.gather(0, order)[0])
    curves: list[list[Curve]] = [[] for _ in x]
    if not found:
        return curves
    limited = [
        index
        for index, function in enumerate(found)
        if bounded or function.domain != "real" or function.shape == "periodic"
    ]
    ranges = _refine(found, torch.stack(starts), few, allowed, limited)

    for function, options, is_defined in zip(found, ranges, are_defined, strict=True):
        if function.name == "sgn":  # it has no slope to follow, so scan near the best step
            options = options[:1].repeat(_STEP_PLACES, 1, 1)
            options[..., 0] += _steps(-_STEP_REACH, _STEP_REACH, _STEP_PLACES)[:, None]
        values = function.apply(every.arguments(options))
        misfits, best = every.misfits(values).min(0)
        chosen = best, torch.arange(len(x), device="cpu")
        (a, b), (c, d) = slopes_and_shifts(options[chosen]), every.line(values[chosen])
        if function.shape == "neither":
            a, b, c, d = torch.ones_like(a), torch.zeros_like(b), c * a, d + c * b
        affines, misfits = torch.stack([a, b, c, d], 1), misfits.where(is_defined, math.inf)
        for own, affine, misfit in zip(curves, affines, misfits.tolist(), strict=True):
            if math.isfinite(misfit):
                own.append(Curve(function, affine, 1 - misfit, misfit))
    return curves


class _Points:
    """`(edges, rows)` weighted points, with u in [-1, 1].

    An argument range is its middle and half its width. Ranges are `(..., edges, 2)`, and the
    values of functions `(..., edges, rows)`.
    """

    def __init__(self, u: Tensor, y: Tensor, weights: Tensor) -> None:
        self.u, self.y, self.shares = u, y, weights / weights.sum(1, keepdim=True)
        self.roots = self.shares.sqrt()
        target = self.centred(y)
        self.size = _length(target)
        is_flat = self.size <= _FLAT_TARGET * y.abs().amax(1, keepdim=True)
        self.target = (target / self.size).where(~is_flat, 0)

    def arguments(self, ranges: Tensor) -> Tensor:
        return torch.addcmul(ranges[..., :1], ranges[..., 1:], self.u)

    def centred(self, values: Tensor) -> Tensor:
        return (values - _dot(values, self.shares)).mul_(self.roots)

    def directions(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Centred unit vectors and their lengths; zero for values that vary only by rounding."""
        centred = self.centred(values)
        lengths = _length(centred)
        is_flat = lengths <= _FLAT_VALUES * values[..., :1].abs() + _TINY
        lengths = lengths.masked_fill(is_flat, math.inf)
        return centred.div_(lengths), lengths

    def misfits(self, values: Tensor) -> Tensor:
        unit = self.directions(values)[0]
        residuals = unit.mul_(_dot(unit, self.target)).sub_(self.target)
        return _length(residuals)[..., 0].square().nan_to_num(math.inf, math.inf)

    def line(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each edge's c and d."""
        unit, lengths = self.directions(values)
        c = self.size * _dot(unit, self.target) / lengths
        return c[:, 0], _dot(self.y - c * values, self.shares)[:, 0]


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)


def _length(vectors: Tensor) -> Tensor:
    return vectors.norm(dim=-1, keepdim=True)


def _refine(
    functions: list[SymbolicFunction],
    ranges: Tensor,
    points: _Points,
    allowed: Callable[[SymbolicFunction, Tensor], Tensor],
    limited: list[int],
) -> Tensor:
    """`ranges` is `(functions, starts, edges, 2)`; only the `limited` functions need checks."""
    moving = ranges.new_tensor([_MOVES[function.shape] for function in functions])
    powers = torch.stack([torch.ones_like(points.u), points.u])[:, None, None]
    powers = powers * moving.T[..., None, None, None]  # (2, functions, 1, edges, rows)

    def applied(arguments: Tensor) -> Tensor:
        return torch.stack([f.apply(z) for f, z in zip(functions, arguments, strict=True)])

    def loss(trial: Array) -> Array:
        ranges = torch.from_numpy(trial)
        misfits = points.misfits(applied(points.arguments(ranges)))
        middles, halves = ranges.abs().unbind(-1)
        valid = (halves > _NARROWEST) & (middles < _FARTHEST)
        for index in limited:
            valid[index] &= allowed(functions[index], ranges[index])
        return misfits.where(valid, math.inf).numpy()

    def linearise(ranges: Array) -> SmallSystem:
        """With c and d projected out, as they follow from a linear fit."""
        arguments = points.arguments(torch.from_numpy(ranges))
        values = applied(arguments)
        unit, lengths = points.directions(values)
        match = _dot(unit, points.target)
        slopes = (applied(arguments + _NUDGE) - values) * (match / lengths / _NUDGE)
        columns = points.centred(slopes * powers)
        columns.addcmul_(_dot(columns, unit), unit, value=-1)
        return SmallSystem(columns.movedim(0, -2).numpy(), (match * unit - points.target).numpy())

    solution = least_squares(
        loss, linearise, ranges.numpy(), steps=_STEPS, tolerance=_LEAST_GAIN, goal=_EXACT**2
    )
    return torch.from_numpy(solution.x)


def _steps(low: float, high: float, count: int) -> Tensor:
    return torch.linspace(low, high, count, dtype=torch.float64, device="cpu")


@functools.lru_cache(maxsize=256)
def _has_closed_end(function: SymbolicFunction) -> bool:
    end = {"positive": 0.0, "unit": 1.0}.get(function.domain)
    return end is not None and bool(function.apply(torch.tensor(end)).isfinite())


@functools.cache
def _table(shape: str) -> Tensor:
    """`(n, 2)` argument ranges to start from."""

    def both_signs(values: Tensor) -> Tensor:
        return torch.cat([values, -values])

    one = _steps(1, 1, 1)
    if shape == "neither":
        return torch.cartesian_prod(0 * one, one)
    if shape == "shift":
        places = torch.cat([both_signs(1 + 10 ** _steps(-5, 1.5, 27)), _steps(-1, 1, 81)])
        return torch.cartesian_prod(places, both_signs(one))
    if shape == "scale":
        return torch.cartesian_prod(0 * one, both_signs(10 ** _steps(-1.3, 1.5, 20)))
    if shape == "periodic":
        halves = torch.cat([_steps(0.2, 3, 8), _steps(3.7, 45, 60)])
        return torch.cartesian_prod(_steps(-1.5, 1.1, 6), halves)
    places = torch.cat([_steps(-1, 1, 9), both_signs(_steps(1.3, 2.9, 3))])
    pairs = torch.cartesian_prod(places, both_signs(10 ** _steps(-0.8, 1.3, 11)))
    # Ranges that end just short of a pole or of the domain's end, at 1 or at π / 2.
    ends = torch.cartesian_prod(both_signs(_steps(0.98, 1.53, 2)), _steps(0.2, 1, 5))
    near_ends = torch.stack([ends[:, 0] * (1 - ends[:, 1]), ends[:, 0].abs() * ends[:, 1]], 1)
    return torch.cat([torch.stack([pairs.prod(1), pairs[:, 1]], 1), near_ends])
