"""The final choice among a search's formulas, on all rows and in the user's units."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.algebra import tidy
from kan_kernels.symbolic.expressions import Sum
from kan_kernels.symbolic.plainest import plainest
from kan_kernels.symbolic.polish import Fit, Target, polish
from kan_kernels.symbolic.search.noise import SIGNIFICANT, Misfit, excess_evidence
from kan_kernels.symbolic.search.pool import Criterion, Entry, entry_of
from kan_kernels.symbolic.search.results import Status
from kan_kernels.symbolic.search.rules import OutOfTime, is_aliased
from kan_kernels.symbolic.search.search import Search
from kan_kernels.symbolic.snapping import Snapper

_FINALISTS = 12  # each takes about as long as a turn
_SNAP_SAVING = 4.0  # nats that a constant may save by turning out to be a number such as 1
_FINAL_MARGIN = 15.0  # nats behind the best, beyond which a formula cannot win or be a rival
_RIVAL_MARGIN = 10.0  # nats of cost: a formula further behind is needlessly long
_RIVAL_MISFIT = 4.5  # nats of likelihood, or three standard errors: the data can tell more
_EXACT_ROWS = 300  # exact data needs no more to settle its constants
_RUNNERS_UP = 8  # shorter formulas to show
# Measured data is seldom free of all drift. A formula is turned down for a misfit that exceeds
# the noise, or for one so evident that the data is likelier to be exact than measured.
_LARGEST_MISFIT = 0.6  # of the residuals' variance
_EVIDENT = 80.0  # nats
_LARGEST_CHI_SQUARE = 2.0  # for each degree of freedom, as error bars are seldom right to 40%
# A formula that reaches rounding error without standing out is a series, if it has this many:
_SERIES_TERMS = 5  # in one sum; or
_SERIES_CONSTANTS = 8  # in all


class Verdict(NamedTuple):
    status: Status
    best: Entry
    rivals: list[Entry]
    runners_up: list[Entry]  # the others that no shorter formula beats, the shortest first
    target: Target  # all the rows, weighted by the noise model
    noise_kind: str
    misfit: Misfit
    chi_square: float | None  # for each degree of freedom, where error bars are given
    doubt: str  # why the status is "none"


class Judge:
    def __init__(self, searches: Sequence[Search], leader: Search) -> None:
        self.searches, self.leader, self.problem = searches, leader, leader.problem
        problem = self.problem
        weights, rounding = leader.weighting.weights, problem.precision.relative
        self.target = Target(problem.x, problem.y, weights, rounding)
        self.positive = frozenset(np.flatnonzero(problem.x.min(1) > 0).tolist())
        self.cost = Criterion(self.target, problem.noise)

    def verdict(self) -> Verdict:
        finalists = self._finalists()
        judged = [self._plainest(*next(finalists), with_sympy=self.leader.is_exact)]
        with contextlib.suppress(OutOfTime):
            for finalist in finalists:
                self.problem.rules.tick()
                judged.append(self._plainest(*finalist, with_sympy=False))
        best, *others = sorted(judged, key=self.cost)
        if not self.leader.is_exact and (
            self.leader.is_noise or best.constants < _SERIES_CONSTANTS
        ):
            formula = tidy(ex.with_free_coefficients(best.formula), self.positive)
            rewritten = self._plainest(formula, best.source, with_sympy=True)
            best = rewritten if self.cost(rewritten) < self.cost(best) + 1 else best
        rivals = [each for each in others if self._is_rival(each, best)]
        residuals, rows = self.target.residuals(best.formula), len(self.target.y)
        misfit, chi_square = Misfit(0.0, 0.0), None
        if best.error > self.cost.floor:
            misfit = self.problem.misfit(residuals, best.formula, self.target.points)
        if self.problem.noise is not None:
            chi_square = best.error / self.problem.noise * rows / (rows - best.constants)
        status, doubt = self._status(best, misfit, chi_square)
        runners_up = [*others, *self._front()]
        kind = self.leader.weighting.kind
        return Verdict(
            status, best, rivals, runners_up, self.target, kind, misfit, chi_square, doubt
        )

    def _status(self, best: Entry, misfit: Misfit, chi_square: float | None) -> tuple[Status, str]:
        problem, spare = self.problem, len(self.target.y) - best.constants
        plain = self.target.residuals(best.formula) / self.target.weights
        is_rounding = math.sqrt(np.square(plain).mean()) <= problem.precision.absolute
        if best.error <= self.cost.floor or (is_rounding and misfit.evidence < SIGNIFICANT):
            stands_out = problem.stands_out(self.leader.pool.best, self.leader.pool)
            # A few short numbers, such as counts, can match one of many formulas by chance.
            is_tested = spare * problem.precision.information > best.size or not np.ptp(problem.y)
            if stands_out and is_tested:
                return "exact", ""
            terms = max(len(part.terms) for _, part in ex.sums(best.formula))
            if terms >= _SERIES_TERMS or best.constants >= _SERIES_CONSTANTS:
                return "none", "is a series, as shorter formulas come nearly as close"
            return "empirical", ""
        if best.formula.is_number:
            return "none", "is a constant"
        if chi_square is not None:
            is_evident = excess_evidence(chi_square * spare, spare) > SIGNIFICANT
            if is_evident and chi_square > _LARGEST_CHI_SQUARE:
                return "none", f"misses the error bars, with a χ² of {chi_square:.3g} for each row"
        elif misfit.share > _LARGEST_MISFIT or misfit.evidence > _EVIDENT:
            return "none", "leaves errors that follow x, and so are not noise"
        return "empirical", ""

    def _finalists(self) -> Iterator[tuple[Sum, str]]:
        """The leader's best formula; then, with noise, those that snapping could put ahead."""
        leader = self.leader
        yield self._restored(leader, leader.pool.best), leader.pool.best.source
        if leader.is_exact or leader.misfit.share > _LARGEST_MISFIT:
            return
        for search in sorted(self.searches, key=lambda each: each is not leader):
            pool, count = search.pool, _FINALISTS if search is leader else 1

            def hope(entry: Entry, cost: Criterion = pool.cost) -> float:
                return cost(entry) - _SNAP_SAVING * entry.constants

            entries = [each for each in pool.entries.values() if each is not leader.pool.best]
            chosen = sorted(entries, key=pool.cost)[: (count + 1) // 2]
            hopeful = [each for each in sorted(entries, key=hope) if each not in chosen]
            chosen += hopeful[: count // 2]
            for entry in chosen:
                if hope(entry) < hope(pool.best) + _FINAL_MARGIN:
                    yield self._restored(search, entry), entry.source

    def _restored(self, search: Search, entry: Entry) -> Sum:
        formula = ex.with_free_coefficients(search.frame.restored(entry.formula))
        return tidy(formula, self.positive)

    def _plainest(self, formula: Sum, source: str, with_sympy: bool) -> Entry:
        few = [self.target.rows(slice(_EXACT_ROWS))] if self.leader.pool.is_exact else []
        for target in (*few, self.target):
            fit = polish(formula, target, 50, 1e-7)
            if fit.error < math.inf:
                snapper = Snapper(target, self.positive, self._noise(fit))
                plain = plainest(fit, snapper, with_sympy)
                is_allowed = self.problem.rules.allows(plain.formula)
                fit = plain if is_allowed and not is_aliased(plain.formula, target.points) else fit
            fit = Fit(fit.formula, self.target.error(fit.formula))
            if fit.error <= self.cost.floor:
                break
        return entry_of(fit, source)

    def _noise(self, fit: Fit) -> float | None:
        """The error bars' variance, unless the residuals show that it is not theirs."""
        noise = self.problem.noise
        return None if noise is None or self.leader.is_exact or fit.error > noise else noise

    def _is_rival(self, other: Entry, best: Entry) -> bool:
        rows = len(self.target.y)
        noise = self.problem.noise or best.error * rows / (rows - best.constants)
        is_close = (other.error - best.error) * rows / 2 <= _RIVAL_MISFIT * noise
        return is_close and self.cost(other) < self.cost(best) + _RIVAL_MARGIN

    def _front(self) -> Iterator[Entry]:
        pool = self.leader.pool
        shorter = [each for each in pool.front if each.length < pool.best.length]
        for entry in sorted(shorter, key=pool.cost)[:_RUNNERS_UP]:
            formula = self._restored(self.leader, entry)
            yield entry_of(Fit(formula, self.target.error(formula)), entry.source)
