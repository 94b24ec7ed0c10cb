"""What the residuals of a formula are: rounding error, noise of some kind, or a misfit."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.evaluation import Points, evaluate
from kan_kernels.symbolic.expressions import Sum
from kan_kernels.symbolic.polish import Target, polish

_ARITHMETIC = 1e-13  # the relative error that computing and fitting a formula collect in float64
_FLOAT32 = float(np.finfo(np.float32).eps)
_FEWEST_DIGITS = 6  # a table with fewer is treated as measured: too many formulas would fit it
_MOST_DIGITS = 13  # more are as good as float64
_COARSEST = 1e-4  # of the labels' spread; a larger error is noise, even if rounding could cause it
_DIGIT_ROWS = 200  # enough that all of them are not short by chance
_SENSITIVITY = 10  # how much faster than on average y may change with x, where x is rounded
_FLOORS = (1.0, 0.3, 0.1, 0.0)  # of the noise at small values, in units of the median value
_SMOOTH_FUNCTIONS = (2, 6, 20, 60, 200)  # the sizes of the nested models that look for a misfit
_REFIT_ROWS, _REFIT_CONSTANTS = 300, 4  # beyond both, refitting for each noise model is too slow
_MOST_ARGUMENTS = 6  # to test along; each further test raises the chance of a false alarm
_UNEVEN_NOISE = 4.0  # nats by which any other model must beat additive noise
_TEST_ROWS = 2000  # bounds the time and memory of a test
SIGNIFICANT = 7.0  # nats against "only noise is left", which noise reaches less than once in 1,000


class Precision(NamedTuple):
    """How exact the table can be."""

    relative: float  # errors below this share of each label mean nothing
    absolute: float  # the largest root mean square error that rounding could explain
    information: float  # the nats in one label, as far as its digits go


def precision_of(x: Array, y: Array) -> Precision:
    varying = [column for column in x if np.ptp(column)]
    sharpness = max((np.abs(column).max() / column.std() for column in varying), default=1.0)
    relative = _ARITHMETIC + np.finfo(float).eps * sharpness
    if _digits(y) is None and _is_float32(y):
        relative += _FLOAT32
    from_x = sum(_last_digit(column) / column.std() for column in varying) * _SENSITIVITY * y.std()
    step = _step(y, _digits(y) or _MOST_DIGITS)
    information = math.log1p(np.ptp(y) / step)
    return Precision(
        float(relative), float(min(_last_digit(y) + from_x, _COARSEST * y.std())), information
    )


def _is_float32(values: Array) -> bool:
    return bool((values.astype(np.float32) == values).all())


def _digits(values: Array) -> int | None:
    """The number of significant decimal digits that the values were written with, if few."""
    some = values[:_DIGIT_ROWS].tolist()
    fitting = (n for n in range(1, _MOST_DIGITS + 1) if all(float(f"{v:.{n}g}") == v for v in some))
    return next(fitting, None)


def _last_digit(values: Array) -> float:
    """The step of the rounding at the largest value; 0 if the values are too short to tell."""
    digits, largest = _digits(values), float(np.abs(values).max())
    if digits is None:
        return 4 * _FLOAT32 * largest if _is_float32(values) else 0.0
    return 0.0 if digits < _FEWEST_DIGITS else _step(values, digits)


def _step(values: Array, digits: int) -> float:
    return 10.0 ** (math.floor(math.log10(np.abs(values).max() or 1)) + 1 - digits)


class Weighting(NamedTuple):
    """A model of how the noise's size changes from row to row."""

    kind: str
    weights: Array  # their geometric mean is 1, so that errors under two models compare


def weighting_from(kind: str, sigma: Array) -> Weighting:
    return Weighting(kind, np.exp(np.log(sigma).mean()) / sigma)


def likeliest_weighting(
    formula: Sum, target: Target, present: Weighting, inertia: float
) -> Weighting:
    """Additive noise, noise in proportion to the value, or a mix: whichever fits best.

    Any other than the present model must win by `inertia` nats.
    """
    values = evaluate(formula, target.points)
    sizes, rows = np.abs(values), len(values)
    typical, options = float(np.median(sizes)), [present, Weighting("additive", np.ones(rows))]
    for floor in _FLOORS if 0 < typical < math.inf else ():
        if floor or values.min() > 0 or values.max() < 0:
            kind = "partly proportional" if floor * typical > sizes.min() else "proportional"
            options.append(weighting_from(kind, np.hypot(sizes, floor * typical)))

    def cost(option: Weighting) -> float:
        error = float(np.square((values - target.y) * option.weights).mean())
        if rows <= _REFIT_ROWS or ex.count_constants(formula) <= _REFIT_CONSTANTS:
            error = polish(formula, Target(target.x, target.y, option.weights), 3).error
        prior = _UNEVEN_NOISE * (option.kind != "additive") + inertia * (option is not present)
        return rows * math.log(error + 1e-300) / 2 + prior

    return min(options, key=cost)


class Misfit(NamedTuple):
    evidence: float  # in nats, against the residuals being independent noise
    share: float  # of their variance that a smooth function of x explains


class MisfitTest:
    """Looks for a smooth function of x in residuals, by F-tests on nested cosine series.

    The tests' null distribution is exact at any number of rows.
    """

    def __init__(self, x: Array) -> None:
        ranks = [np.unique(column, return_inverse=True)[1] for column in x[:, :_TEST_ROWS]]
        self.angles = np.array([np.pi * (each + 0.5) / (each.max() + 1) for each in ranks])
        self.levels = [int(each.max()) + 1 for each in ranks]
        self.bases: dict[frozenset[int], Array] = {}

    def __call__(self, residuals: Array, formula: Sum, points: Points) -> Misfit:
        """The series are of the columns, and of each quantity that the formula is a function of."""
        residuals = residuals[:_TEST_ROWS]
        total, spare = float(residuals @ residuals), len(residuals) - ex.count_constants(formula)
        if not 0 < total < math.inf:
            return Misfit(0.0, 0.0) if total == 0 else Misfit(math.inf, 1.0)
        spectra = [self.basis(ex.columns(formula)) @ residuals]
        factors = [f for f in ex.all_factors(formula) if f.inner and len(self.angles) > 1]
        for argument in list(dict.fromkeys(map(ex.argument_of, factors)))[:_MOST_ARGUMENTS]:
            order = evaluate(argument, points)[:_TEST_ROWS].argsort(kind="stable")
            spectra.append(self.cosines @ residuals[order])
        evidence, share = 0.0, 0.0
        for explained in (np.cumsum(np.square(each)) / total for each in spectra):
            for count in {min(n, len(explained), spare // 2) for n in _SMOOTH_FUNCTIONS} - {0}:
                found, expected = min(float(explained[count - 1]), 1 - 1e-15), count / spare
                if found > expected:  # Chernoff's bound on the tail of the beta distribution
                    own = count * math.log(expected / found)
                    own = (own + (spare - count) * math.log((1 - expected) / (1 - found))) / 2
                    if own > SIGNIFICANT:
                        share = max(share, (found - expected) / (1 - expected))
                    evidence = max(evidence, own)
        return Misfit(evidence, share)

    @functools.cached_property
    def cosines(self) -> Array:
        """Orthonormal smooth functions of a row's place in any order."""
        rows = self.angles.shape[1]
        count = min(_SMOOTH_FUNCTIONS[-2], rows // 2)
        cosines = np.cos(np.outer(np.arange(count), np.pi * (np.arange(rows) + 0.5) / rows))
        return cosines / np.linalg.norm(cosines, axis=1, keepdims=True)

    def basis(self, columns: frozenset[int]) -> Array:
        """Orthonormal smooth functions: of the columns together, and of each other one alone."""
        if columns not in self.bases:
            if len(self.bases) == len(_SMOOTH_FUNCTIONS):  # a few are enough, at megabytes each
                del self.bases[next(iter(self.bases))]
            count = min(_SMOOTH_FUNCTIONS[-1], self.angles.shape[1] // 2)
            cosines = {}
            functions = []
            for waves in itertools.islice(self._frequencies(sorted(columns), count), count):
                for column, frequency in waves:
                    if (column, frequency) not in cosines:
                        cosines[column, frequency] = np.cos(frequency * self.angles[column])
                functions.append(math.prod((cosines[w] for w in waves), start=self.angles[0] ** 0))
            matrix = np.array(functions)
            gram = matrix @ matrix.T + 1e-8 * matrix.shape[1] * np.eye(len(matrix))
            self.bases[columns] = np.linalg.inv(np.linalg.cholesky(gram)) @ matrix
        return self.bases[columns]

    def _frequencies(self, columns: list[int], most: int) -> Iterator[list[tuple[int, int]]]:
        others = [column for column in range(len(self.angles)) if column not in columns]
        highest = sum(self.levels[column] - 1 for column in columns)
        for degree in range(most):
            for each in itertools.combinations_with_replacement(
                columns if degree <= highest else (), degree
            ):
                waves = [(column, each.count(column)) for column in dict.fromkeys(each)]
                if all(frequency < self.levels[column] for column, frequency in waves):
                    yield waves
            yield from ([(c, degree)] for c in others if 0 < degree < self.levels[c])


def excess_evidence(chi_square: float, spare: int) -> float:
    """The nats against error bars, from χ² with `spare` degrees of freedom, by Chernoff's bound."""
    ratio = chi_square / spare
    return spare * (ratio - 1 - math.log(ratio)) / 2 if ratio > 1 else 0.0
