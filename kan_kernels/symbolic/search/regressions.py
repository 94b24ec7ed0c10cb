"""The order in which the linear methods get their turns: the cheap and the likely first."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator

from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.evaluation import evaluate
from kan_kernels.symbolic.expressions import Sum
from kan_kernels.symbolic.polish import Target
from kan_kernels.symbolic.search import ratios
from kan_kernels.symbolic.search.components import KINDS, add_components
from kan_kernels.symbolic.search.frames import Frame
from kan_kernels.symbolic.search.moves import Mover
from kan_kernels.symbolic.search.powers import typical_powers
from kan_kernels.symbolic.search.rules import Rules
from kan_kernels.symbolic.search.terms import Stocks, Terms

Method = Callable[[], None]

_PURE_POWER = 0.025  # how much a column's exponent may vary, for its power to be divided out
_FIRST_DIVISION = 4  # turns before that; until then the best formula is too rough
# The most terms to choose. A long ratio or a rare function is seldom a law, and slow to search.
_LONG, _MEDIUM, _SHORT = 9, 7, 4


class Regressions:
    """One queue of methods for each product of powers that is divided out of the labels.

    Without the columns of that product, the same number of terms covers far more of the rest.
    """

    mover: Mover

    def __init__(self, rows: Target, frame: Frame, rules: Rules) -> None:
        self.rows, self.frame, self.rules = rows, frame, rules
        self.queues: collections.deque[Iterator[Method]] = collections.deque()
        self.started: set[tuple[Sum, bool]] = set()
        self.turns, self.is_smoothed = 0, False

    def run_next(self, mover: Mover, explains: bool, is_noise: bool) -> bool:
        """False if no method is left. `explains` and `is_noise` are about the best formula."""
        self.mover, self.turns = mover, self.turns + 1
        best, target = mover.pool.best.formula, mover.pool.target
        self.is_smoothed = is_noise and len(target.y) > len(self.rows.y)
        scales, used = [ex.product()], ex.columns(best)
        if explains and self.turns > _FIRST_DIVISION:
            scales.append(typical_powers(best, target, used, _PURE_POWER))
        for scale in scales:
            if (scale, self.is_smoothed) not in self.started:
                self.started.add((scale, self.is_smoothed))
                divided = ex.columns(scale)
                columns = sorted(used - divided if divided else range(len(target.x)))
                self.queues.appendleft(self._methods(scale, columns))
        while self.queues:
            if (method := next(self.queues[0], None)) is not None:
                method()
                self.queues.rotate(-1)
                return True
            self.queues.popleft()
        return False

    def _methods(self, scale: Sum, columns: list[int]) -> Iterator[Method]:
        points = self.rows.points
        stocks = Stocks(points, columns, self.frame.units, self.rules)
        if not stocks.columns:
            return
        powers, mixed = functools.cache(stocks.powers), functools.cache(stocks.with_functions)
        common, is_whole = (ratios.PLAIN, ratios.ROOT, ratios.EXPONENTIAL), not ex.columns(scale)

        def of(outer: ratios.Outer) -> ratios.Regression:
            pool = self.mover.pool
            unit = ex.number(1 if outer.is_scale_free else 1 / self.frame.y_unit)
            # With noise, the best formula's values are far closer to the law than the labels are.
            y = evaluate(pool.best.formula, points) if self.is_smoothed else self.rows.y
            return ratios.Regression(pool, points, y, outer, ex.mul(unit, scale))

        def beam(
            outer: ratios.Outer, stock: Callable[[], Terms], divide: bool, depth: int
        ) -> Method:
            return lambda: of(outer).beam_search(stock(), divide, depth)

        def quotients() -> None:
            for outer in common + ratios.RARER * (len(columns) < 3):
                of(outer).rational(stocks)

        def long_sums() -> None:
            sums = (stocks.polynomial(), stocks.short_sums())
            for stock, outer in itertools.product(sums, (*common, ratios.RECIPROCAL)):
                of(outer).long_sum(stock)

        yield beam(ratios.PLAIN, powers, False, _MEDIUM)
        yield beam(ratios.PLAIN, powers, True, _MEDIUM)
        for kind in KINDS if len(points.x) == 1 and is_whole else ():
            yield functools.partial(add_components, self.mover, kind)
        yield beam(ratios.PLAIN, mixed, False, _LONG)
        yield quotients
        yield beam(ratios.RECIPROCAL, mixed, False, _SHORT + 1)
        yield beam(ratios.ROOT, powers, True, _MEDIUM)
        yield beam(ratios.ROOT, mixed, False, _LONG)
        if not self.is_smoothed:
            yield long_sums
        yield beam(ratios.RECIPROCAL_ROOT, mixed, False, _MEDIUM)
        yield beam(ratios.EXPONENTIAL, mixed, False, _LONG)
        for outer in common:
            yield beam(outer, mixed, True, _SHORT + 1)
        for outer, divide in itertools.product(ratios.RARER * is_whole, (False, True)):
            if of(outer).is_possible:
                yield beam(outer, mixed, divide, _SHORT)
