"""The search in one frame: which method gets the next turn, and when the best formula is final."""

import collections
import functools
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.expressions import Sum
from kan_kernels.symbolic.polish import Fit, Target, polish
from kan_kernels.symbolic.search.frames import Frame
from kan_kernels.symbolic.search.moves import Mover
from kan_kernels.symbolic.search.noise import SIGNIFICANT, Misfit, likeliest_weighting
from kan_kernels.symbolic.search.pool import Entry, Pool, entry_of
from kan_kernels.symbolic.search.powers import SOURCE, power_laws, typical_powers, whole_powers
from kan_kernels.symbolic.search.problem import Problem
from kan_kernels.symbolic.search.regressions import Regressions
from kan_kernels.symbolic.search.shapes import Cost
from kan_kernels.symbolic.search.terms import Stocks

_FEW_ROWS = 200  # enough to tell formulas apart, for as long as their errors are not noise
_MANY_ROWS = 2000
_MOSTLY_NOISE = 0.3  # the share of the residuals that may be a misfit when many rows come in
_FAINT = 30.0  # nats of evidence for a misfit, which few rows would not show
_STUCK = 7  # turns without gain, after which many rows come in even for an evident misfit
_MOST_ROW_CHANGES = 3  # each discards what has been tried
_CARRIED = 16  # formulas besides the front that are refitted when the rows or weights change
_EXPLAINS = 0.15  # of the labels' variance: a worse formula says nothing about noise or powers
_REWEIGH = 0.5  # the noise model is looked at again when the error has fallen to this share,
_INERTIA = 0.03  # and while a misfit remains, another must win by this many nats for each row

# What a nat of length is worth in the logarithm of the error. A function that only approximates
# buys about 0.09. High prices keep to short formulas and low ones follow the best fit, in turn.
_PRICES = (0.2, 0.1, 0.05, 0.14, 0.08, 0.03)
_USUAL_PRICE, _STEEP_PRICE = 0.05, 0.25
_CHANGE_PRICE = 1 / 3  # of those, as a change that is not yet fitted understates its gain
# Limits on a parent's length, beyond what naming its columns takes. They take turns too.
_EXTRA_LENGTHS, _COLUMN_LENGTH = (14, 26, 20, 40, 30, 60, 22), 2.5
_LONGEST_PARENT = 13  # constants; a formula with more is a series, and leads only to longer ones
_CROWDING = 0.25  # in the error's logarithm, for each doubling of the turns that a skeleton has had
_AGAIN = 0.5  # a formula gets another turn when its error has fallen to this share
_NOISE_MARGIN = 40  # in χ²: how far below the best formula's error the noise may yet lie
_CONTENDING = 10.0  # nats behind the best, within which a formula may still win
_FINISHED = 4  # drafts in each turn
_REREAD = 3  # formulas that lend their arguments, and that those are tried on

_PATIENCE = 9  # turns without a better formula before the end, for each constant after the first
_ADOPTION_STEPS = 40
_CONSTANT_NATS = 7.0  # the typical cost of a constant


class _Turn(NamedTuple):
    entry: Entry
    loosely: bool
    ranking: Cost


class Search:
    """Finds formulas for one problem, as one frame shows it."""

    def __init__(self, problem: Problem, frame: Frame) -> None:
        self.problem, self.frame, self.rules = problem, frame, problem.rules
        self.weighting, self.rows = problem.weighting, _FEW_ROWS
        self.turns = self.idle_turns = self.row_changes = 0
        self.expanded: dict[tuple[str, bool], float] = {}  # the error at each formula's last turn
        self.crowds: collections.Counter[str] = collections.Counter()
        self.arguments_read: set[str] = set()
        # What is known of the best formula, on all rows.
        self.tested: Entry | None = None
        self.error, self.misfit, self.is_rounding = math.inf, Misfit(math.inf, 1.0), False
        self.weighed_at = math.inf
        self.pool = self._new_pool()
        self.mover = self._new_mover()
        self.regressions = Regressions(
            self.pool.every_row.rows(slice(_FEW_ROWS)), frame, self.rules
        )
        laws, self.unsigned_law = power_laws(self.pool.every_row)
        for law in laws:
            if not self.pool.is_exact:
                self.pool.finish(entry_of(polish(self.pool.tidy(law), self.pool.target), SOURCE))
        self._review()

    @property
    def is_noise(self) -> bool:
        """Whether the best formula leaves only noise."""
        return self.misfit.evidence < SIGNIFICANT

    @property
    def is_exact(self) -> bool:
        return self.pool.is_exact or (self.is_noise and self.is_rounding)

    @property
    def is_settled(self) -> bool:
        """Whether more turns are unlikely to find a better formula."""
        best = self.pool.best
        if self.is_exact:  # only a shorter form can still be found
            is_plain = best.constants == 1 and len(list(ex.sums(best.formula))) == 1
            has_waited = self.idle_turns >= best.constants
            return is_plain or (has_waited and self.problem.stands_out(best, self.pool))
        doubts = best.constants - 1 + best.formula.is_number + (len(self.problem.y) < _FEW_ROWS)
        return self.is_noise and self.idle_turns >= 2 + _PATIENCE * doubts

    @property
    def score(self) -> float:
        """The best formula's cost, in a form that compares between frames and noise models."""
        best, rows = self.pool.best, len(self.problem.y)
        origins = sum(bool(self.frame.origins[column]) for column in ex.columns(best.formula))
        length = best.size + (best.constants + origins) * _CONSTANT_NATS
        return (rows - best.constants) * math.log(self.error + 1e-300) / 2 + length

    def adopt(self, formula: Sum, source: str) -> None:
        """Take in a formula from elsewhere, which may be far from its best constants."""
        fit = polish(self.pool.tidy(formula), self.pool.target, _ADOPTION_STEPS)
        self.pool.finish(entry_of(fit, source))
        self._review()

    def turn(self) -> bool:
        """Run one regression, or improve one formula. False if there is nothing left to try."""
        self.turns += 1
        self.idle_turns += 1
        pool, before = self.pool, self.pool.best
        # Regressions are quick and often enough, so they get most of the first turns.
        is_theirs = self.turns % 3 == 0 if self.is_noise else self.turns % 3 == 2 or self.turns == 3
        methods = [self._regress] * (is_theirs and not self.is_exact)
        methods += [self._expand_unsigned, self._reread, self._expand, self._regress]
        if not any(method() for method in methods):
            return False
        if self.is_noise or self.is_exact:
            pool.finish_best(pool.cost, _FINISHED, pool.cost(pool.best) + _CONTENDING)
        else:
            cost = functools.partial(_priority, ranking=self._ranking(_USUAL_PRICE))
            pool.finish_best(cost, _FINISHED // 2, min(map(cost, pool.front)))
        is_other = ex.outline(pool.best.formula) != ex.outline(before.formula)
        if is_other and pool.cost(pool.best) < pool.cost(before) - 1:
            self.idle_turns = 0
        self._review()
        return True

    def _regress(self) -> bool:
        pool = self.pool
        explains = pool.best.error < _EXPLAINS * pool.cost.variance
        return self.regressions.run_next(self.mover, explains, self.is_noise)

    def _expand_unsigned(self) -> bool:
        """Labels of both signs may be a power law times a wave, which no fit of the law shows."""
        law, self.unsigned_law = self.unsigned_law, None
        if law is None or self.is_exact or self.is_noise:
            return False
        self.mover.expand(self._entry(law), True, self._ranking(_CHANGE_PRICE * _PRICES[1]))
        return True

    def _reread(self) -> bool:
        """Try a product that long formulas take functions of, on short formulas."""
        if self.turns % 2:
            return False
        factors = (f for each in self._best(_USUAL_PRICE) for f in ex.all_factors(each.formula))
        arguments = (whole_powers(self.pool.tidy(ex.argument_of(f))) for f in factors if f.inner)
        new = next((a for a in arguments if a and ex.outline(a) not in self.arguments_read), None)
        if new is None:
            return False
        self.arguments_read.add(ex.outline(new))
        pool, best = self.pool, self.pool.best.formula
        law = typical_powers(best, pool.target, ex.columns(best) - ex.columns(new))
        scale = math.copysign(np.abs(pool.target.y).mean(), pool.target.y.mean())
        parents = [self._entry(ex.mul(ex.number(scale), law)), *self._best(_STEEP_PRICE)]
        self.mover.reread(parents[:_REREAD], new, self._ranking(_CHANGE_PRICE * _PRICES[1]))
        return True

    def _expand(self) -> bool:
        if (choice := self._next()) is None:
            return False
        pool = self.pool
        self.mover.expand(*choice, shorten_only=self.is_exact)
        is_contender = pool.cost(choice.entry) < pool.cost(pool.best) + _CONTENDING
        if self.is_noise and not self.is_exact and is_contender:
            self.mover.vary_exponents(choice.entry)
        return True

    def _entry(self, formula: Sum) -> Entry:
        return entry_of(Fit(formula, self.pool.target.error(formula)), SOURCE)

    def _best(self, price: float) -> list[Entry]:
        front = (each for each in self.pool.front if not each.formula.is_number)
        ranking = self._ranking(price)
        return sorted(front, key=lambda each: _priority(each, ranking))[:_REREAD]

    def _ranking(self, price: float) -> Cost:
        """Near the noise, only the error beyond it tells formulas apart."""
        pool, rows, noise = self.pool, len(self.pool.target.y), 0.0
        if self.rows == _MANY_ROWS or self.is_noise:
            noise = pool.best.error * max(1 - self.misfit.share - _NOISE_MARGIN / rows, 0)
        return Cost(price, noise, pool.cost.floor + noise / rows)

    def _next(self) -> _Turn | None:
        """The formula to change next: the best if it may be final, else a promising one."""
        pool, count = self.pool, len(self.expanded)
        price = _PRICES[count % len(_PRICES)]
        ranking, columns = self._ranking(price), len(ex.columns(pool.best.formula))
        limit = _COLUMN_LENGTH * columns + _EXTRA_LENGTHS[count % len(_EXTRA_LENGTHS)]

        def priority(key: str, entry: Entry) -> float:
            crowding = _CROWDING * math.log2(1 + self.crowds[_skeleton(key)])
            return _priority(entry, ranking) + crowding + max(entry.length - limit, 0)

        options = [(priority(key, e) + handicap, key, way) for key, e, way, handicap in self._due()]
        drafts = sorted((priority(key, each), key) for key, each in pool.drafts.items())
        for cost, key in drafts[:_FINISHED]:
            if options and cost >= min(options)[0]:
                break
            pool.finish(pool.drafts.pop(key))
            options = [(priority(k, e) + handicap, k, way) for k, e, way, handicap in self._due()]
        if not options:
            return None
        _, key, loosely = min(options)
        self.expanded[key, loosely] = pool.entries[key].error
        self.crowds[_skeleton(key)] += 1
        return _Turn(pool.entries[key], loosely, self._ranking(_CHANGE_PRICE * price))

    def _due(self) -> list[tuple[str, Entry, bool, float]]:
        """The formulas that can have a turn, whether with free exponents, and their handicaps."""
        pool, several, due = self.pool, len(self.mover.stocks.columns) > 1, []
        # With several columns, free exponents come first; with one, they mostly mislead.
        ways = (several, not several) if pool.positive else (False,)
        for key, entry in pool.entries.items():
            may_be_final = entry is pool.best and (self.is_noise or self.is_exact)
            for rank, way in enumerate(ways):
                if entry.error < _AGAIN * self.expanded.get((key, way), math.inf):
                    if may_be_final and not rank:
                        due.append((key, entry, way, -math.inf))
                    elif entry.constants <= _LONGEST_PARENT:
                        due.append((key, entry, way, _CROWDING * rank))
                    break
        return due

    def _review(self) -> None:
        """Test the best formula on all rows, and adapt the rows in use and their weights to it."""
        if self.pool.best is not self.tested:
            was_noise = self.is_noise
            self._test()
            self._reweigh(self.is_noise and not was_noise)
        rows, misfit = self.rows, self.misfit
        if misfit.share > 2 * _MOSTLY_NOISE:
            rows = _FEW_ROWS
        elif misfit.share < _MOSTLY_NOISE and (
            misfit.evidence < _FAINT or self.idle_turns >= _STUCK
        ):
            rows = _MANY_ROWS
        can_change = len(self.problem.y) > _FEW_ROWS and self.row_changes < _MOST_ROW_CHANGES
        if rows != self.rows and can_change and not self.is_exact:
            self.rows, self.row_changes, self.idle_turns = rows, self.row_changes + 1, 0
            self.expanded, self.arguments_read = {}, set()
            self._refit(())
            self.mover = self._new_mover()

    def _test(self) -> None:
        pool, self.tested = self.pool, self.pool.best
        every_row = pool.every_row
        if pool.is_exact:
            self.error = every_row.floor
            return
        formula, self.error = polish(pool.best.formula, every_row, 2)
        residuals = every_row.residuals(formula)
        self.misfit = self.problem.misfit(residuals, formula, every_row.points)
        plain = math.sqrt(np.square(residuals / every_row.weights).mean()) * self.frame.y_unit
        self.is_rounding = plain <= self.problem.precision.absolute

    def _reweigh(self, has_become_noise: bool) -> None:
        pool, best = self.pool, self.pool.best
        explains = best.error < _EXPLAINS * pool.cost.variance or self.misfit.evidence < _FAINT
        is_due = has_become_noise or best.error < _REWEIGH * self.weighed_at
        is_open = self.problem.noise is None and not (pool.is_exact or best.formula.is_number)
        if not (explains and is_due and is_open):
            return
        inertia = 1 + _INERTIA * len(self.problem.y) * (not self.is_noise)
        weighting = likeliest_weighting(best.formula, pool.every_row, self.weighting, inertia)
        if weighting is not self.weighting:
            self.weighting = weighting
            self._refit(self.expanded)
        self.weighed_at = self.pool.best.error

    def _refit(self, expanded: Collection[tuple[str, bool]]) -> None:
        """Carry the best formulas into a pool with the present rows and weights."""
        old = self.pool

        def regret(entry: Entry) -> tuple[float, float]:
            return entry.error / (old.least_error(entry.length) + 1e-300), entry.length

        others = sorted(old.entries.values(), key=regret)[: len(old.front) + _CARRIED]
        self.pool = self.mover.pool = self._new_pool()
        for entry in dict.fromkeys([old.best, *others]):
            self.pool.keep(entry_of(polish(entry.formula, self.pool.target, 5), entry.source))
        entries = self.pool.entries
        self.expanded = {each: entries[each[0]].error for each in expanded if each[0] in entries}
        self._test()

    def _new_pool(self) -> Pool:
        problem, frame = self.problem, self.frame
        x, y = frame.inputs(problem.x), problem.y / frame.y_unit
        every_row = Target(x, y, self.weighting.weights, problem.precision.relative)
        noise = None if problem.noise is None else problem.noise / frame.y_unit**2
        return Pool(every_row.rows(slice(self.rows)), every_row, self.rules, noise)

    def _new_mover(self) -> Mover:
        points = self.pool.target.points
        return Mover(self.pool, Stocks(points, range(len(points.x)), self.frame.units, self.rules))


def _priority(entry: Entry, ranking: Cost) -> float:
    """`ranking` for one formula, without NumPy's overhead."""
    price, noise, floor = ranking
    return math.log(max(entry.error - noise, 0) + floor) / 2 + price * entry.length


@functools.lru_cache(maxsize=1 << 14)
def _skeleton(outline: str) -> str:
    """An outline's functions, brackets and terms, without its columns and exponents."""
    return "".join(letter for letter in outline if letter.isalpha() or letter in "()+")
