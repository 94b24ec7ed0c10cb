"""The formulas found so far for one set of rows, and the criterion that ranks them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.algebra import tidy
from kan_kernels.symbolic.evaluation import evaluate
from kan_kernels.symbolic.expressions import Factor, Sum, Term
from kan_kernels.symbolic.polish import Fit, Target, polish
from kan_kernels.symbolic.search.rules import Rules, is_aliased
from kan_kernels.symbolic.sizes import size
from kan_kernels.symbolic.snapping import Snapper

SPARE_ROWS = 2  # beyond a formula's constants: with fewer, nothing would test it
_MOST_CONSTANTS = 24  # in a formula worth keeping
_CONSTANT_LENGTH = 2.0  # what a fitted constant adds to a formula's size, in the search's order
_TRIAL_STEPS = 7
_LEADER_STEPS = 60  # sums of exponentials need this many
_TRIAL_GAIN, _FINISHED_GAIN = 0.1, 0.02  # shares of the error; a fit ends at steps that gain less
_LEAP = 1e-3  # a draft below this share of the best error is finished at once
_CONTENDER = 2.0  # a rough fit within this factor of another may still overtake it
_FEW_COLUMNS = 10  # up to this many, a formula may gain any column through a free exponent
_NEW = 0.8  # a draft must get below this share of the error of earlier ones with its outline


class Entry(NamedTuple):
    formula: Sum
    error: float  # weighted mean square
    size: float
    constants: int
    source: str  # the method that found it, or found what it grew from

    @property
    def length(self) -> float:
        return self.size + _CONSTANT_LENGTH * self.constants


def entry_of(fit: Fit, source: str) -> Entry:
    return Entry(*fit, size(fit.formula), ex.count_constants(fit.formula), source)


def _with_whole_exponents(term: Term) -> Term:
    factors = (
        Factor(f.base, round(2 * f.exponent) / 2 or (f.inner is not None) / 2)
        if f.free and math.isfinite(f.exponent)
        else f
        for f in term.factors
    )
    return Term(term.coefficient, tuple(f for f in factors if f.exponent), term.free)


class Criterion:
    """The description length of the data given a formula, in nats; the least is the best.

    It approximates minus the logarithm of the formula's posterior probability. Each constant costs
    the logarithm of the labels' spread over its standard error, so a formula gains nothing by
    having as many constants as there are rows.

    Args:
        target: the rows.
        noise: the variance of the weighted noise, where error bars give it.
    """

    def __init__(self, target: Target, noise: float | None = None) -> None:
        self.rows, self.noise = len(target.y), noise
        self.floor = max(target.floor, 1e-300)
        squares = np.square(target.weights)
        spread = np.square(target.y - np.average(target.y, weights=squares)) @ squares / self.rows
        self.variance = max(float(spread), self.floor, noise or 0)

    def __call__(self, entry: Entry) -> float:
        error = max(entry.error, self.floor)
        digits = entry.constants * math.log(self.rows) / 2
        if self.noise is not None and error < self.noise:  # then the likelihood is χ² / 2
            excess, error = self.rows * (error / self.noise - 1) / 2, self.noise
            digits += excess
        misfit = (self.rows - entry.constants) * math.log(error / self.variance) / 2
        return misfit + digits + entry.size


class Pool:
    """Keeps the best fit of each outline."""

    def __init__(
        self, target: Target, every_row: Target, rules: Rules, noise: float | None = None
    ) -> None:
        self.target, self.rules, self.cost = target, rules, Criterion(target, noise)
        self.every_row = every_row
        self.positive = frozenset(
            np.flatnonzero((every_row.x.min(1) > 0) & (np.ptp(every_row.x, axis=1) > 0)).tolist()
        )
        self.snapper = Snapper(target, self.positive)
        self.entries: dict[str, Entry] = {}
        self.drafts: dict[str, Entry] = {}  # roughly fitted, and not yet simplified
        self.drafted: dict[str, float] = {}  # the least error of each outline's drafts so far
        self.front: list[Entry] = []  # those that no shorter one beats
        squares = np.square(target.weights)
        mean = ex.number(np.average(target.y, weights=squares))
        self.best = entry_of(Fit(mean, target.error(mean)), "mean")
        self.keep(self.best)

    @property
    def is_exact(self) -> bool:
        return self.best.error <= self.cost.floor

    def offer(self, formula: Sum, source: str, loosely: bool = False) -> None:
        """Fit the formula roughly, and add it to the drafts. `loosely` frees its exponents."""
        self.rules.tick()
        formula = self.tidy(formula)
        if ex.count_constants(formula) > self.most_constants or not self.rules.allows(formula):
            return
        start = self.loosened(formula) if loosely else formula
        fit = polish(start, self.target, _TRIAL_STEPS, _TRIAL_GAIN)
        # Judged as if its exponents will turn out round.
        plain = ex.map_terms(fit.formula, _with_whole_exponents)
        draft = Entry(*fit, size(plain), ex.count_constants(plain), source)
        if fit.error < _LEAP * self.best.error:
            self.finish(draft)
        elif fit.error < math.inf:
            key = ex.outline(self.tidy(plain))
            if fit.error < _NEW * self.drafted.get(key, math.inf):
                self.drafted[key], self.drafts[key] = fit.error, draft

    def finish(self, draft: Entry) -> None:
        """Complete the fit, and keep it: simplified, and also with all its exponents rounded."""
        self.rules.tick()
        fit = self._simplified(draft.formula, draft.error)
        self.keep(entry_of(fit, draft.source))
        if (rounded := self.snapper.with_round_exponents(fit)) is not None:
            rough = polish(self.tidy(rounded), self.target, _TRIAL_STEPS, _TRIAL_GAIN)
            fit = self._simplified(*rough) if rough.error < _CONTENDER * fit.error else rough
            self.keep(entry_of(fit, draft.source))

    def finish_best(self, cost: Callable[[Entry], float], count: int, limit: float) -> None:
        """Finish up to `count` drafts whose cost is below the limit, the cheapest first."""
        for key in sorted(self.drafts, key=lambda key: cost(self.drafts[key]))[:count]:
            if cost(self.drafts[key]) < limit:
                self.finish(self.drafts.pop(key))

    def _simplified(self, formula: Sum, error: float) -> Fit:
        steps = _LEADER_STEPS if error < _CONTENDER * self.best.error else _TRIAL_STEPS
        gain = min(_FINISHED_GAIN, 2 / len(self.target.y))  # at most one nat
        fit = self.snapper.shape(polish(self.tidy(formula), self.target, steps, gain))
        return fit._replace(formula=self.tidy(fit.formula))

    @property
    def most_constants(self) -> int:
        return min(_MOST_CONSTANTS, len(self.target.y) - SPARE_ROWS)

    def least_error(self, length: float) -> float:
        """Among the formulas that are no longer than this."""
        return min((each.error for each in self.front if each.length <= length), default=math.inf)

    def tidy(self, formula: Sum) -> Sum:
        return tidy(ex.with_free_coefficients(formula), self.positive)

    def keep(self, entry: Entry) -> None:
        key = ex.outline(entry.formula)
        old = self.entries.get(key)
        if not entry.error < (math.inf if old is None else old.error):
            return
        if entry.constants > self.most_constants or not self.rules.allows(entry.formula):
            return
        if is_aliased(entry.formula, self.every_row.points):
            return
        error = max(entry.error, self.cost.floor)
        if all(each.length > entry.length or each.error > error for each in self.front):
            if not np.isfinite(evaluate(entry.formula, self.every_row.points)).all():
                return
            kept = [each for each in self.front if each.length < entry.length or each.error < error]
            self.front = sorted([*kept, entry], key=lambda each: each.length)
            if self.cost(entry) < self.cost(self.best):
                self.best = entry
        self.entries[key] = entry

    def loosened(self, formula: Sum) -> Sum:
        """The same function, with a free exponent for each of its positive columns in each term.

        A term that sets the scale of a bracket keeps its exponents, and a constant stays one.
        """
        few = len(self.positive) <= _FEW_COLUMNS
        columns = sorted(self.positive if few else ex.columns(formula) & self.positive)

        def loose_factor(factor: Factor) -> Factor:
            if (inner := factor.inner) is None:
                return factor._replace(free=factor.free or factor.base in self.positive)
            is_bracket = factor.function is None
            free = factor.free or (
                is_bracket
                and factor.exponent != 1
                and evaluate(inner, self.target.points).min() > 0
            )
            return factor._replace(free=bool(free)).around(loose_sum(inner, is_bracket))

        def loose_sum(part: Sum, is_bracket: bool) -> Sum:
            terms = []
            for term in part.terms:
                factors = [*map(loose_factor, term.factors)]
                if not term.free:
                    pairs = zip(term.factors, factors, strict=True)
                    factors = [old if old.inner is None else new for old, new in pairs]
                elif factors or is_bracket:
                    present = {f.base for f in factors if f.inner is None}
                    factors += [Factor(c, 0.0, True) for c in columns if c not in present]
                terms.append(Term(term.coefficient, tuple(factors), term.free))
            return Sum(tuple(terms))

        loose = loose_sum(formula, False)
        return loose if 2 * ex.count_constants(loose) <= len(self.target.y) else formula
