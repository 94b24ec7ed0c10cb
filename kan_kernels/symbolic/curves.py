"""Fit `c·f(a·x + b) + d` to points, for many functions f at once.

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
) -> list[Curve]:
    """One curve for each function that can be defined over all of x."""
    x, y = x.double().cpu(), y.double().cpu()
    weights = torch.ones_like(x) if weights is None else weights
    centre, reach = float(x.max() + x.min()) / 2, float(x.max() - x.min()) / 2 or 1.0
    u = (x - centre) / reach
    rows = u.argsort()[torch.linspace(0, len(u) - 1, min(len(u), _POINTS)).round().long()]
    few = _Points(u[rows], y[rows], weights[rows])

    def allowed(function: SymbolicFunction, ranges: Tensor) -> Tensor:
        middle, half = ranges.unbind(-1)
        extent = half.abs() * (_MARGIN if _has_closed_end(function) else 1)
        valid = function.covers(middle - extent, middle + extent)
        for value, limits in ((half / reach, a_range), (middle - half * centre / reach, b_range)):
            if limits is not None and function.shape in ("periodic", "both"):
                valid &= (limits[0] <= value) & (value <= limits[1])
        return valid

    found, starts = [], []
    for function in functions:
        table = _table(function.shape)
        table = table[allowed(function, table)]
        if len(table):
            misfits = few.misfits(function.apply(few.arguments(table)))
            starts.append(table[misfits.argsort(stable=True)[torch.arange(_STARTS) % len(table)]])
            found.append(function)
    if not found:
        return []
    bounded = a_range is not None or b_range is not None
    limited = [index for index, f in enumerate(found) if bounded or f.domain != "real"]
    ranges = _refine(found, torch.stack(starts), few, allowed, limited)

    every = _Points(u, y, weights)
    curves = []
    for function, options in zip(found, ranges, strict=True):
        if function.name == "sgn":  # it has no slope to follow, so scan near the best step
            offsets = torch.linspace(-0.03, 0.03, 61, dtype=torch.float64)
            options = options[0] + offsets[:, None] * torch.tensor([1, 0])
        values = function.apply(every.arguments(options))
        best = int(every.misfits(values).argmin())
        middle, half = options[best].tolist()
        a, b, c, d, misfit = half / reach, middle - half * centre / reach, *every.line(values[best])
        if function.shape == "neither":
            a, b, c, d = 1.0, 0.0, c * a, d + c * b
        if math.isfinite(misfit):
            affine = torch.tensor([a, b, c, d], dtype=torch.float64)
            curves.append(Curve(function, affine, 1 - misfit, misfit))
    return curves


class _Points:
    """Weighted points, with x in [-1, 1]. An argument range is its middle and half its width."""

    def __init__(self, u: Tensor, y: Tensor, weights: Tensor) -> None:
        self.u, self.y, self.shares = u, y, weights / weights.sum()
        self.roots = self.shares.sqrt()
        self.target = self.centred(y)
        self.size = float(self.target.norm())
        self.is_flat = self.size <= 1e-14 * float(y.abs().max())
        self.target = self.target * 0 if self.is_flat else self.target / self.size

    def arguments(self, ranges: Tensor) -> Tensor:
        return torch.addcmul(ranges[..., :1], ranges[..., 1:], self.u)

    def centred(self, values: Tensor) -> Tensor:
        return (values - (values @ self.shares)[..., None]) * self.roots

    def directions(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Centred unit vectors and their lengths; zero for values that vary only by rounding."""
        centred = self.centred(values)
        lengths = centred.norm(dim=-1, keepdim=True)
        lengths = lengths.masked_fill(lengths <= 1e-7 * values[..., :1].abs() + 1e-30, math.inf)
        return centred / lengths, lengths

    def misfits(self, values: Tensor) -> Tensor:
        unit = self.directions(values)[0]
        residuals = self.target - (unit @ self.target)[..., None] * unit
        return residuals.square().sum(-1).nan_to_num(math.inf, math.inf)

    def line(self, values: Tensor) -> tuple[float, float, float]:
        """c, d and the misfit."""
        unit, length = self.directions(values)
        c = self.size * float(unit @ self.target / length)
        return c, float((self.y - c * values) @ self.shares), float(self.misfits(values))


def _refine(
    functions: list[SymbolicFunction],
    ranges: Tensor,
    points: _Points,
    allowed: Callable[[SymbolicFunction, Tensor], Tensor],
    limited: list[int],
) -> Tensor:
    """`ranges` is `(functions, starts, 2)`; only those of the `limited` functions need checks."""
    moving = torch.tensor([_MOVES[function.shape] for function in functions])
    powers = torch.stack([torch.ones_like(points.u), points.u]) * moving[:, None, :, None]
    nudges = torch.tensor([0, _NUDGE], dtype=torch.float64)[:, None]

    def loss(trial: Array) -> Array:
        ranges = torch.from_numpy(trial)
        arguments = points.arguments(ranges)
        misfits = points.misfits(
            torch.stack([f.apply(z) for f, z in zip(functions, arguments, strict=True)])
        )
        middles, halves = ranges.abs().unbind(-1)
        valid = (halves > _NARROWEST) & (middles < _FARTHEST)
        for index in limited:
            valid[index] &= allowed(functions[index], ranges[index])
        return misfits.where(valid, math.inf).numpy()

    def linearise(ranges: Array) -> SmallSystem:
        """With c and d projected out, as they follow from a linear fit."""
        arguments = points.arguments(torch.from_numpy(ranges))[:, :, None] + nudges
        both = torch.stack([f.apply(z) for f, z in zip(functions, arguments, strict=True)])
        unit, lengths = points.directions(both[:, :, 0])
        match = (unit @ points.target)[..., None]
        slopes = (both[:, :, 1] - both[:, :, 0]) * (match / lengths / _NUDGE)
        columns = points.centred(slopes[:, :, None] * powers)
        columns = columns - (columns @ unit[..., None]) * unit[:, :, None]
        return SmallSystem(columns.numpy(), (match * unit - points.target).numpy())

    solution = least_squares(
        loss, linearise, ranges.numpy(), steps=_STEPS, tolerance=_LEAST_GAIN, goal=_EXACT**2
    )
    return torch.from_numpy(solution.x)


@functools.lru_cache(maxsize=256)
def _has_closed_end(function: SymbolicFunction) -> bool:
    end = {"positive": 0.0, "unit": 1.0}.get(function.domain)
    return end is not None and bool(function.apply(torch.tensor(end)).isfinite())


@functools.cache
def _table(shape: str) -> Tensor:
    """`(n, 2)` argument ranges to start from."""

    def steps(low: float, high: float, count: int) -> Tensor:
        return torch.linspace(low, high, count, dtype=torch.float64, device="cpu")

    def both_signs(values: Tensor) -> Tensor:
        return torch.cat([values, -values])

    one = steps(1, 1, 1)
    if shape == "neither":
        return torch.cartesian_prod(0 * one, one)
    if shape == "shift":
        places = torch.cat([both_signs(1 + 10 ** steps(-5, 1.5, 27)), steps(-1, 1, 81)])
        return torch.cartesian_prod(places, both_signs(one))
    if shape == "scale":
        return torch.cartesian_prod(0 * one, both_signs(10 ** steps(-1.3, 1.5, 20)))
    if shape == "periodic":
        halves = torch.cat([steps(0.2, 3, 8), steps(3.7, 45, 60)])
        return torch.cartesian_prod(steps(-1.5, 1.1, 6), halves)
    places = torch.cat([steps(-1, 1, 9), both_signs(steps(1.3, 2.9, 3))])
    pairs = torch.cartesian_prod(places, both_signs(10 ** steps(-0.8, 1.3, 11)))
    # Ranges that end just short of a pole or of the domain's end, at 1 or at π / 2.
    ends = torch.cartesian_prod(both_signs(steps(0.98, 1.53, 2)), steps(0.2, 1, 5))
    near_ends = torch.stack([ends[:, 0] * (1 - ends[:, 1]), ends[:, 0].abs() * ends[:, 1]], 1)
    return torch.cat([torch.stack([pairs.prod(1), pairs[:, 1]], 1), near_ends])
