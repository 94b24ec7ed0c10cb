"""Formulas `m · g(P / Q)`, for short sums of terms P and Q and a known product of powers m.

With `t = g⁻¹(y / m)` and Q scaled to contain 1, `t = P - t·(Q - 1)` is linear in every
coefficient. That makes the choice of terms a sparse linear regression.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.evaluation import Points, evaluate
from kan_kernels.symbolic.expressions import Sum
from kan_kernels.symbolic.search.pool import Pool
from kan_kernels.symbolic.search.terms import Stocks, Terms
from kan_kernels.symbolic.sizes import size

SOURCE = "linear regression"
_BEAM_ROWS = 96  # several for each coefficient; more only slow the search on exact data
_BEAM = 24  # sums that are kept at each length
_CHILDREN = 10  # terms that are tried on each
_SIZE_HANDICAP = 0.015  # in decades of the error, for each nat: decides between near equals
_LENGTH_HANDICAP = 0.05  # the same, between sums of different lengths
_SOLVED = 1e-7  # the least relative error that normal equations can resolve
_LONGEST_SUM = 16  # terms; it must be exact to be of use at that length
_LARGEST_APPROXIMATION = 45  # the size of an inexact sum that can still lead to the law
_NEGLIGIBLE = 1e-5  # a share of the labels, in a sum that is exact
_HIGHEST_DEGREE = 6  # of a ratio of polynomials


class Outer(NamedTuple):
    inverse: Callable[[Array], Array]
    build: Callable[[Sum], Sum]
    is_scale_free: bool = False  # its inverse also serves for any multiple of it


def _reciprocal_of_exp(shift: float) -> Outer:
    def build(t: Sum) -> Sum:
        return ex.power(ex.add(ex.number(shift), ex.call("exp", t)), -1)

    return Outer(lambda y: np.log(1 / y - shift), build)


PLAIN = Outer(lambda y: y, lambda t: t, True)
ROOT = Outer(np.square, lambda t: ex.power(t, 0.5), True)
RECIPROCAL = Outer(np.reciprocal, lambda t: ex.power(t, -1), True)
RECIPROCAL_ROOT = Outer(lambda y: y**-2, lambda t: ex.power(t, -0.5), True)
EXPONENTIAL = Outer(lambda y: np.log(np.abs(y)), lambda t: ex.call("exp", t), True)
RARER = (
    Outer(np.exp, lambda t: ex.call("log", t)),
    Outer(np.sin, lambda t: ex.call("asin", t)),
    Outer(np.cos, lambda t: ex.call("acos", t)),
    Outer(np.tan, lambda t: ex.call("atan", t)),
    Outer(np.arctanh, lambda t: ex.call("tanh", t)),
    _reciprocal_of_exp(1),
    _reciprocal_of_exp(-1),
)


class Regression:
    """The linear problem for one outer function g. `scale` is m, with the labels' unit."""

    def __init__(self, pool: Pool, points: Points, y: Array, outer: Outer, scale: Sum) -> None:
        self.pool, self.x, self.outer, self.scale = pool, points.x, outer, scale
        with np.errstate(all="ignore"):
            self.y = y / evaluate(scale, points)
            self.t = outer.inverse(self.y)
        self.is_possible = bool(
            (np.abs(self.t) < 1e50).all()
            and np.ptp(self.t) > 1e-50
            and not pool.is_exact
            and pool.rules.allows(outer.build(ex.variable(0)))
        )

    def offer(self, inside: Sum) -> None:
        sign = ex.number(1)
        if self.outer is ROOT and self.y.min() < 0 < self.y.max():
            # Labels of both signs are a root only with a column's sign outside it.
            agreements = np.sign(self.x) @ np.sign(self.y) / len(self.y)
            column = int(np.abs(agreements).argmax())
            sign = ex.mul(ex.number(np.sign(agreements[column])), ex.variable(column))
            inside = self.pool.tidy(ex.mul(inside, ex.power(ex.variable(column), -2)))
        elif self.outer in (ROOT, RECIPROCAL_ROOT, EXPONENTIAL):
            sign = ex.number(np.sign(np.median(self.y)))
        self.pool.offer(ex.mul(self.scale, sign, self.outer.build(inside)), SOURCE)

    def beam_search(self, terms: Terms, divide: bool, depth: int) -> None:
        """Add one term at a time, to the numerator or, with `divide`, to the denominator."""
        if not self.is_possible:
            return
        found = list(self._beam(terms, divide, depth))
        if found and found[-1].error < _SOLVED:
            self.offer(found[-1].ratio)
        short = [each for each in found if size(each.ratio) <= _LARGEST_APPROXIMATION]
        best = sorted(
            short, key=lambda each: math.log10(each.error) + _LENGTH_HANDICAP * size(each.ratio)
        )
        for each in dict.fromkeys([*best[:2], *short[1:3]]):
            self.offer(each.ratio)

    def long_sum(self, terms: Terms) -> None:
        """On exact data, far too many terms include the right ones, and the rest drop out."""
        if not self.is_possible:
            return
        t, spread = self.t, self.t.std()
        remainders, residual = terms.values.copy(), t.copy()
        chosen: list[int] = []
        while len(chosen) < min(len(t) // 2, len(terms)) and residual.std() > 1e-12 * spread:
            lengths = np.einsum("ij,ij->i", remainders, remainders)
            gains = np.square(remainders @ residual) / (lengths + 1e-20) * (lengths > 1e-18)
            chosen.append(int(np.argmax(gains / 10 ** (2 * _SIZE_HANDICAP * terms.sizes))))
            direction = remainders[chosen[-1]] / math.sqrt(lengths[chosen[-1]] + 1e-300)
            remainders -= np.outer(remainders @ direction, direction)
            residual -= (residual @ direction) * direction
        if chosen and residual.std() < 10 * _SOLVED * spread:
            coefficients = np.linalg.lstsq(terms.values[chosen].T, t, rcond=None)[0]
            kept = np.abs(coefficients) > _NEGLIGIBLE * spread
            if 0 < kept.sum() <= _LONGEST_SUM:
                self.offer(ex.add(*_sides(terms, np.array(chosen)[kept], coefficients[kept])[0]))

    def rational(self, stocks: Stocks) -> None:
        """A ratio of polynomials is the weakest direction of `P - t·Q`, at each degree."""
        for degree in range(1, _HIGHEST_DEGREE + 1) if self.is_possible else ():
            if 2 * math.comb(len(stocks.columns) + degree, degree) > len(self.t):
                return
            terms, spread = stocks.polynomial(degree, len(self.t)), self.t.std()
            columns = np.vstack([terms.values, -terms.values * self.t / spread])
            weighted = columns.T / np.hypot(1, self.t / spread)[:, None]
            _, strengths, axes = np.linalg.svd(weighted, full_matrices=False)
            is_exact = strengths[-1] < 10 * _NEGLIGIBLE * strengths[-2]
            (used,) = np.nonzero(np.abs(axes[-1]) > _NEGLIGIBLE)
            if len(used) <= (_LONGEST_SUM if is_exact else _LONGEST_SUM // 2):
                above, below = _sides(terms, used, axes[-1][used])
                if above and below:
                    ratio = ex.mul(ex.add(*above), ex.power(ex.add(*below), -1))
                    self.offer(ex.mul(ex.number(spread), ratio))
            if is_exact:
                return

    def _beam(self, terms: Terms, divide: bool, depth: int) -> Iterator["_Found"]:
        """The best ratio of each length."""
        t, count = self.t[:_BEAM_ROWS], len(terms)
        values, typical = terms.values[:, : len(t)], np.median(np.abs(t)) + 1e-3 * self.t.std()
        weights = 1 / np.hypot(
            t * (self.outer.is_scale_free and self.outer is not EXPONENTIAL), typical
        )  # small t counts too
        goal = t * weights
        columns = np.vstack([values * weights, values * goal] if divide else [values * weights])
        squares, sizes = np.square(columns).sum(1), np.tile(terms.sizes, 1 + divide)
        handicap = 10 ** (_SIZE_HANDICAP * sizes)
        handicap[count:][sizes[count:] == 0] = math.inf  # t = t says nothing
        beam: list[tuple[int, ...]] = [()]
        for length in range(1, min(depth, len(t) // 3, count - 1) + 1):
            self.pool.rules.tick()
            bases = np.linalg.qr(columns[np.array(beam, int)].transpose(0, 2, 1))[0]
            residuals = goal - (bases @ (goal @ bases)[..., None])[..., 0]
            overlaps = bases.transpose(0, 2, 1).reshape(-1, len(t)) @ columns.T
            overlaps = overlaps.reshape(len(beam), length - 1, len(columns))
            lengths = squares - np.einsum("ijk,ijk->ik", overlaps, overlaps)
            gains = np.square(residuals @ columns.T) / np.maximum(lengths, 1e-11 * squares + 1e-300)
            totals = np.square(residuals).sum(1, keepdims=True) + 1e-300
            left = np.maximum(totals - gains, 1e-13 * totals) * handicap
            # Numerator and denominator terms are ranked apart, as the latter always seem to fit.
            width = min(_CHILDREN * (4 if length == 1 else 1), count - 1)
            picks = [
                start + np.argpartition(left[:, start : start + count], width)[:, :width]
                for start in range(0, len(columns), count)
            ]
            grown = {
                tuple(sorted({*old, new}))
                for old, row in zip(beam, np.hstack(picks).tolist(), strict=True)
                for new in row
            }
            chosen = np.array(sorted(each for each in grown if len(each) == length))
            if not len(chosen):
                return
            systems = columns[chosen]
            matrices = systems @ systems.transpose(0, 2, 1)
            matrices += 1e-14 * np.eye(length) * matrices + 1e-200 * np.eye(length)
            coefficients = np.linalg.solve(matrices, (systems @ goal)[..., None])[..., 0]
            below = 1 - ((coefficients * (chosen >= count))[:, None] @ values[chosen % count])[:, 0]
            misses = (goal - (coefficients[:, None] @ systems)[:, 0]) / below
            errors = np.nan_to_num(np.sqrt(np.square(misses).mean(1)), nan=1e9) + 1e-3 * _SOLVED
            costs = np.log10(errors) + _SIZE_HANDICAP / 2 * sizes[chosen].sum(1)
            order = np.argsort(costs, kind="stable")[: _BEAM * (2 if length == 1 else 1)]
            beam, best = [tuple(each) for each in chosen[order].tolist()], order[0]
            signs = np.where(chosen[best] < count, 1, -1)
            above, under = _sides(terms, chosen[best], coefficients[best] * signs)
            ratio = ex.mul(ex.add(*above), ex.power(ex.add(ex.number(1), *under), -1))
            yield _Found(float(errors[best]), ratio)
            if errors[best] < _SOLVED:
                return


class _Found(NamedTuple):
    error: float  # root mean square, relative
    ratio: Sum


def _sides(
    terms: Terms, chosen: NDArray[np.intp], coefficients: Array
) -> tuple[list[Sum], list[Sum]]:
    """The numerator's terms and the denominator's, whose indices go on from the numerator's."""
    sides: tuple[list[Sum], list[Sum]] = ([], [])
    for index, coefficient in zip(chosen.tolist(), coefficients, strict=True):
        side, term = divmod(index, len(terms))
        sides[side].append(terms.term(term, coefficient))
    return sides
