"""Sums of curves of one kind, such as decays, peaks or waves, in data of one column.

No single such curve need fit well, so a search that follows the best fit would not get there.
"""

import math
from collections.abc import Iterator

import numpy as np

from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.evaluation import evaluate
from kan_kernels.symbolic.expressions import Sum
from kan_kernels.symbolic.polish import Target, polish, spectrum
from kan_kernels.symbolic.search.moves import Mover
from kan_kernels.symbolic.search.pool import entry_of
from kan_kernels.symbolic.search.shapes import GAUSSIAN, LORENTZIAN, Cost
from kan_kernels.symbolic.search.sites import Neighbourhood

SOURCE = "components"
_WAVE = ex.call("sin", ex.variable(0))
KINDS = (ex.call("exp", ex.variable(0)), GAUSSIAN, _WAVE, LORENTZIAN)
_MOST_COMPONENTS = 4
_APART = 0.5  # in widths, or in the logarithm of the rate
_TRIAL_STEPS, _STEPS = 12, 150  # overlapping components converge slowly


def add_components(mover: Mover, kind: Sum) -> None:
    """Add a curve of this kind or split one in two, refit all, and do so again."""
    pool = mover.pool
    if (edge := mover.edge(ex.variable(0))) is None or kind not in edge.templates:
        return
    families = [index for index, each in enumerate(edge.templates) if each == kind]
    for formula in (ex.number(pool.target.y.mean()), Sum(())):  # with a baseline, and without
        for _ in range(_MOST_COMPONENTS if formula.terms or kind is not _WAVE else 0):
            pool.rules.tick()
            parts = [ex.product(*term.factors) for term in formula.terms]
            design = _design(parts, pool.target)
            form = edge.quadratic(
                pool.target.weights, pool.target.y * pool.target.weights, spectrum(design)[0]
            )
            (matches,) = edge.matches(edge.table, form, (False,))
            best = sorted(families, key=lambda family: matches.left[family])[:2]
            options = [[*parts, edge.curve(matches, family)] for family in best]
            if kind is _WAVE:
                around = Neighbourhood(formula, pool.target)
                waves = mover.fast_waves(around, [next(around.sites())], Cost(0, 0, 1))
                options += [[*parts, change.curve] for change in waves]
            else:
                options += [
                    [*parts[:index], *_split(part), *parts[index + 1 :]]
                    for index, part in enumerate(parts)
                    if not part.is_number
                ]
            starts = [_combined(option, pool.target) for option in options]
            starts = [each for each in starts if ex.count_constants(each) <= pool.most_constants]
            if not starts or pool.is_exact:
                break
            fits = (polish(start, pool.target, _TRIAL_STEPS) for start in starts)
            fit = polish(min(fits, key=lambda each: each.error).formula, pool.target, _STEPS)
            formula = fit.formula
            pool.finish(entry_of(fit, SOURCE))


def _design(parts: list[Sum], target: Target) -> Array:
    values = np.array([evaluate(part, target.points) for part in parts]).reshape(-1, len(target.y))
    return values * target.weights


def _combined(parts: list[Sum], target: Target) -> Sum:
    """The sum of the parts, with coefficients from a linear fit."""
    axes, inverse = spectrum(_design(parts, target))
    coefficients = inverse @ (axes @ (target.y * target.weights))
    return ex.add(*map(ex.mul, map(ex.number, coefficients), parts))


def _split(part: Sum) -> Iterator[Sum]:
    """Two curves beside this one: moved apart if it has a centre, and else at two other rates."""
    path, line = next((p, s) for p, s in ex.sums(part) if s.terms[0].free and s.terms[0].factors)
    *rest, last = line.terms
    for side in (-_APART, _APART):
        value = last.coefficient + side if rest else last.coefficient * math.exp(side)
        yield ex.replace(part, path, Sum((*rest, last._replace(coefficient=value))))
