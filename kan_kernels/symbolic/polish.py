"""Least squares for the free numbers of a formula."""

import math
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from kan_kernels.optim.least_squares import Array, least_squares
from kan_kernels.optim.systems import SmallSystem
from kan_kernels.symbolic.evaluation import Points, Program, evaluate
from kan_kernels.symbolic.expressions import Sum, with_constants

_FIRST_DAMPING = 1e-4  # most starts are close, and most problems ill-conditioned
_CONVERGED = 1e-3  # of the floor: an error this far below it has nothing left to gain


class Target:
    """Rows to fit.

    Args:
        x: `(columns, rows)`.
        y: `(rows,)`.
        weights: `(rows,)`, which multiply the residuals; 1 by default.
        rounding: the relative error in y that arithmetic alone can explain.
    """

    def __init__(
        self, x: Array, y: Array, weights: Array | None = None, rounding: float = 0.0
    ) -> None:
        self.points, self.y, self.rounding = Points(x), y, rounding
        self.weights = np.ones(len(y)) if weights is None else weights
        self.floor = float(np.square(rounding * y * self.weights).mean())  # as a mean square error

    @property
    def x(self) -> Array:
        return self.points.x

    def rows(self, index: slice | NDArray[np.intp]) -> "Target":
        return Target(self.x[:, index], self.y[index], self.weights[index], self.rounding)

    def residuals(self, formula: Sum) -> Array:
        with np.errstate(all="ignore"):
            return (evaluate(formula, self.points) - self.y) * self.weights

    def error(self, formula: Sum) -> float:
        """The weighted mean square error; infinite if the formula is undefined at some row."""
        with np.errstate(all="ignore"):
            return float(np.fmin(np.square(self.residuals(formula)).mean(), math.inf))


class Fit(NamedTuple):
    formula: Sum
    error: float  # weighted mean square


def polish(formula: Sum, target: Target, steps: int = 20, least_gain: float = 1e-3) -> Fit:
    """Fit the free numbers, until the error twice falls by less than the share `least_gain`."""
    y, weights = target.y, target.weights

    def loss(parameters: Array) -> float:
        residuals = (program.values(parameters) - y) * weights
        return cast(float, residuals @ residuals)

    def linearise(parameters: Array) -> SmallSystem:
        values, jacobian = program.jacobian(parameters, weights)
        return SmallSystem(jacobian, (values - y) * weights)

    with np.errstate(all="ignore"):
        program = Program(formula, target.points)
        solution = least_squares(
            loss,
            linearise,
            program.start,
            steps=steps,
            tolerance=least_gain,
            goal=_CONVERGED * target.floor * len(y),
            damping=_FIRST_DAMPING,
        )
        constants = program.constants(solution.x)
    if not np.isfinite(constants).all():
        return Fit(formula, math.inf)
    return Fit(with_constants(formula, constants), float(solution.loss) / len(y))


class Linearisation:
    """A formula's weighted residuals and Jacobian at its present constants."""

    def __init__(self, formula: Sum, target: Target) -> None:
        with np.errstate(all="ignore"):
            self.program = Program(formula, target.points)
            values, self.jacobian = self.program.jacobian(self.program.start, target.weights)
            self.misses = (target.y - values) * target.weights

    def covariance(self) -> Array:
        """Of the parameters, for noise of variance 1. It is huge for those that are redundant."""
        axes, inverse = spectrum(self.jacobian, cutoff=0)
        return inverse @ inverse.T if len(axes) else np.zeros((len(self.jacobian),) * 2)


RIDGE = 1e-14  # the rounding error of a Gram matrix with a unit diagonal


def spectrum(directions: Array, cutoff: float = 100 * RIDGE) -> tuple[Array, Array]:
    """Orthonormal `axes` that span the rows, and the matrix with `axes = inverse.T @ directions`.

    Axes whose squared strength is below `cutoff` are left out. No input raises an error.
    """
    with np.errstate(all="ignore"):
        scales = np.einsum("ij,ij->i", directions, directions) ** -0.5
        usable = np.isfinite(scales) & (scales > 0)
        scales = np.where(usable, scales, 1)
        unit = np.where(usable[:, None], directions * scales[:, None], 0)
    strengths, vectors = np.linalg.eigh(unit @ unit.T)
    kept = np.abs(strengths) >= cutoff
    vectors = vectors[:, kept] / np.sqrt(np.abs(strengths[kept]) + RIDGE)
    return vectors.T @ unit, vectors * scales[:, None]
