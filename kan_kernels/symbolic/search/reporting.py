"""A verdict as the user reads it: formulas in their own columns, standard errors and a message."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sympy

from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.conversion import to_sympy
from kan_kernels.symbolic.evaluation import Points, evaluate
from kan_kernels.symbolic.expressions import Factor, Sum, Term
from kan_kernels.symbolic.polish import Linearisation, Target
from kan_kernels.symbolic.search.frames import shifted
from kan_kernels.symbolic.search.judging import Verdict
from kan_kernels.symbolic.search.noise import SIGNIFICANT
from kan_kernels.symbolic.search.problem import Problem
from kan_kernels.symbolic.search.results import Candidate, Constant

_PARTING = 3.0  # standard deviations of the noise by which two formulas differ visibly
_STEPS_OUT = np.array([0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10])  # in ranges
_PROBES = 32  # rows that are moved along each column
_NAMED_RIVALS = 3  # in the message
_SAME_VALUES = 0.02  # standard deviations; formulas this close far outside are one formula
_REDUNDANT = 1e-11  # the share of a derivative that is its own, below which only rounding is


class _Probe(NamedTuple):
    column: int
    side: float  # 1 above the data, and -1 below it
    place: float
    points: Points


class Report:
    def __init__(self, verdict: Verdict, problem: Problem, symbols: Sequence[sympy.Expr]) -> None:
        self.verdict, self.problem, self.symbols = verdict, problem, symbols
        best, rows = verdict.best, len(problem.y)
        self.variance = problem.noise or best.error * rows / (rows - best.constants)
        self.moved = [shifted(c, origin, False) for c, origin in enumerate(problem.origins)]
        self.best = self.in_columns(best.formula)
        self.rivals: dict[sympy.Expr, str] = {}  # and where each parts from the best
        probes = list(self._probes()) if verdict.rivals and verdict.status != "none" else []
        kept = [best.formula]
        for rival in verdict.rivals if probes else ():
            is_new = _form(rival.formula) not in map(_form, kept)
            if is_new and all(
                self._partings(rival.formula, each, probes, _SAME_VALUES) for each in kept
            ):
                kept.append(rival.formula)
                places = self._partings(rival.formula, best.formula, probes, _PARTING)
                self.rivals[self.written(rival.formula)] = " or ".join(places[:2])

    def in_columns(self, formula: Sum) -> Sum:
        """In the user's columns, and not their distances from the problem's origins."""
        origins = self.problem.origins
        if not origins.any():
            return formula
        moved = self.moved

        def merged(part: Sum) -> Sum:
            """`±(x - origin) + c` as `±x + d`."""
            varying = ex.without_constant(part).terms
            for column, bracket in enumerate(moved):
                for sign in (1, -1):
                    if varying == (Term(sign, (Factor(bracket),)),) and len(part.terms) == 2:
                        constant = sum(term.coefficient for term in part.terms if not term.factors)
                        constant = float(f"{constant - sign * origins[column]:.15g}")
                        terms = Term(sign, (Factor(column),)), Term(constant, (), constant % 1 != 0)
                        return Sum(terms)
            return part

        def substituted(term: Term) -> Term:
            factors = []
            for factor in term.factors:
                if factor.inner is not None:
                    factor = factor.around(merged(factor.inner))
                elif isinstance(factor.base, int) and origins[factor.base]:
                    factor = factor.around(moved[factor.base])
                factors.append(factor)
            return term._replace(factors=tuple(factors))

        return ex.map_terms(formula, substituted)

    def written(self, formula: Sum) -> sympy.Expr:
        return to_sympy(self.in_columns(formula), self.symbols, True, self.moved)

    def rmse(self, formula: Sum) -> float:
        target = self.verdict.target
        return math.sqrt(np.square(target.residuals(formula) / target.weights).mean())

    def candidates(self) -> list[Candidate]:
        verdict = self.verdict
        entries = {
            ex.outline(each.formula): each for each in [*verdict.runners_up[::-1], verdict.best]
        }
        return sorted(
            (
                Candidate(self.written(each.formula), each.size, self.rmse(each.formula))
                for each in entries.values()
                if each.error < math.inf and (each is not verdict.best or verdict.status == "none")
            ),
            key=lambda candidate: (candidate.size, candidate.rmse),
        )

    def constants(self) -> list[Constant]:
        """The fitted numbers, and the coefficients that became exact numbers other than ±1."""
        verdict, origins = self.verdict, set(np.abs(self.problem.origins).tolist())

        def freed(term: Term) -> Term:
            is_structure = abs(term.coefficient) == 1 and bool(term.factors)
            is_origin = not term.factors and abs(term.coefficient) in origins
            return term._replace(free=term.free or not (is_structure or is_origin))

        x = self.problem.x + self.problem.origins[:, None]
        target = Target(x, self.problem.y, verdict.target.weights)
        fitted = {s.path for s in Linearisation(self.best, target).program.slots}
        linearisation = Linearisation(ex.map_terms(self.best, freed), target)
        slots, jacobian = linearisation.program.slots, linearisation.jacobian
        # An exact number counts only if the others cannot make up for it, unlike the 1 in 1 + a·x.
        kept: list[int] = []
        for index in sorted(range(len(slots)), key=lambda index: slots[index].path not in fitted):
            if (
                slots[index].path in fitted
                or _own_shares(jacobian[[*kept, index]])[-1] > _REDUNDANT
            ):
                kept.append(index)
        kept.sort()
        with np.errstate(all="ignore"):
            lengths = np.linalg.norm(jacobian[kept], axis=1) * _own_shares(jacobian[kept])
            errors = math.sqrt(self.variance) / lengths
        return [
            Constant(slot.value, float(error) * (abs(slot.value) if slot.is_logarithmic else 1))
            for slot, error in zip((slots[index] for index in kept), errors, strict=True)
        ]

    def message(self, time_limit: float | None) -> str:
        """`time_limit` is given if the search ran out of time."""
        verdict, formula = self.verdict, self.written(self.verdict.best.formula)
        rmse = f"an RMSE of {self.rmse(verdict.best.formula):.2e}"
        if verdict.status == "exact":
            return f"{formula} is exact: {rmse} is rounding error."
        if verdict.status == "none":
            found = "" if time_limit is None else f" found in {time_limit:g} s"
            attempt = f"The best attempt, {formula}, has {rmse} and {verdict.doubt}."
            return f"no formula{found} fits. {attempt}"
        noise = f"the {verdict.noise_kind} noise"
        if verdict.chi_square is not None:
            noise = f"the error bars (χ² is {verdict.chi_square:.2g} for each row)"
        text = (
            f"{formula} is empirical: with {rmse} it fits within {noise}, but need not be the law."
        )
        if verdict.misfit.evidence > SIGNIFICANT:
            text += " A part of its errors follows x."
        for rival, places in list(self.rivals.items())[:_NAMED_RIVALS]:
            parting = f"parts from it at {places}" if places else "stays close far beyond the data"
            text += f"\nIts rival {rival} {parting}."
        return text if self.rivals else f"{text} No rival was found."

    def _probes(self) -> Iterator[_Probe]:
        """Some rows, with one column at a time moved beyond the data, the nearest first."""
        x = self.problem.x
        for steps in _STEPS_OUT:
            for column, values in enumerate(x):
                low, high = values.min(), values.max()
                # A positive column is taken to stay positive.
                below = low * (low / high) ** steps if low > 0 else low - steps * (high - low)
                for side, place in ((1.0, high + steps * (high - low)), (-1.0, below)):
                    moved = x[:, :_PROBES].copy()
                    moved[column] = place
                    yield _Probe(column, side, place, Points(moved))

    def _partings(self, first: Sum, second: Sum, probes: list[_Probe], sigmas: float) -> list[str]:
        """The nearest places beyond the data at which the two differ by this much of the noise."""
        target = self.verdict.target
        found: dict[tuple[int, float], str] = {}
        used = ex.columns(first) | ex.columns(second)
        noise: Array = math.sqrt(self.variance) / target.weights
        for column, side, place, points in probes:
            if column in used and (column, side) not in found and len(found) < 2:
                nearest = noise[np.argmax(side * target.x[column])]
                with np.errstate(all="ignore"):
                    gaps = np.abs(evaluate(first, points) - evaluate(second, points))
                if not np.median(gaps) <= sigmas * nearest:
                    value = float(f"{place:.3g}") + self.problem.origins[column]
                    found[column, side] = (
                        f"{self.symbols[column]} {'>' if side > 0 else '<'} {value:.12g}"
                    )
        return list(found.values())


def _form(formula: Sum) -> str:
    """The outline, whatever the fitted exponents are."""
    return re.sub(r"~-?\d+", "~", ex.outline(formula))


def _own_shares(directions: Array) -> Array:
    """For each row, the share of its length that lies outside the span of the others."""
    if not len(directions):
        return np.zeros(0)
    with np.errstate(all="ignore"):
        unit = np.nan_to_num(
            directions / np.linalg.norm(directions, axis=1, keepdims=True), posinf=0
        )
        _, strengths, axes = np.linalg.svd(np.linalg.qr(unit.T, "r"), full_matrices=False)
        return 1 / np.linalg.norm(axes / np.maximum(strengths, 1e-100)[:, None], axis=0)
