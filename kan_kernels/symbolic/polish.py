"""Least squares for the constants of an expression."""

import math
from typing import NamedTuple

import numpy as np

from kan_kernels.symbolic.tree import Array, Tree, constants, evaluate, with_constants

_DAMPINGS = np.array([1e-3, 3e-2, 1.0, 30.0, 1e3])  # tried together, as multiples of the last best


class Target(NamedTuple):
    x: Array  # (variables, rows)
    y: Array

    @property
    def spread(self) -> float:
        return float(self.y.std()) or float(np.abs(self.y).max()) or 1.0

    def rows(self, index: slice | np.typing.NDArray[np.intp]) -> "Target":
        return Target(np.ascontiguousarray(self.x[:, index]), self.y[index])

    def errors(self, outputs: Array) -> Array:
        """Mean square errors along the last axis; infinite where undefined."""
        with np.errstate(all="ignore"):
            errors = np.square(outputs - self.y).mean(-1)
        return np.where(np.isfinite(errors), errors, math.inf)

    def error(self, tree: Tree) -> float:
        return float(self.errors(evaluate(tree, self.x)))


class Fit(NamedTuple):
    tree: Tree
    error: float  # mean square


class Linearisation:
    """Jacobians by finite differences, with steps that adapt to each constant's units."""

    def __init__(self, tree: Tree, target: Target) -> None:
        self.tree, self.x, self.values = tree, target.x, constants(tree)
        self.steps = 1e-7 * np.maximum(np.abs(self.values), 1e-2)
        self.effect = 3e-8 * math.hypot(target.spread, 0.01 * target.y.mean())

    def at(self, values: Array) -> tuple[Array, Array]:
        """The outputs, and the `(constants, rows)` Jacobian."""
        for _ in range(4):
            steps = self.steps
            outputs = evaluate(self.tree, self.x, np.vstack([values, values + np.diag(steps)]))
            with np.errstate(all="ignore"):
                changes = outputs[1:] - outputs[0]
                changes[~np.isfinite(changes)] = 0
                ratios = np.sqrt(np.square(changes).mean(1)) / self.effect
            scaled = steps / np.clip(ratios, 1e-4, 1e6)
            self.steps = np.clip(
                scaled, 1e-13 * np.abs(values), 1e-5 * np.abs(values) + 1e3 * self.effect + 1e-5
            )
            if (np.abs(np.log10(self.steps / steps)) < 2.5).all():
                break
        return outputs[0], changes / steps[:, None]


def normalised(jacobian: Array) -> tuple[Array, Array]:
    """Rows of unit length, and their former lengths."""
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.square(jacobian).sum(1))
    lengths[~((lengths > 0) & (lengths < math.inf))] = math.inf
    return np.nan_to_num(jacobian) / lengths[:, None], lengths


def polish(tree: Tree, target: Target, steps: int = 20, least_gain: float = 1e-3) -> Fit:
    """Levenberg-Marquardt, until the error twice falls by less than the share `least_gain`."""
    error, linearisation = target.error(tree), Linearisation(tree, target)
    values, damping, slow = linearisation.values, 1e-5, 0
    if not len(values) or error == math.inf:
        return Fit(tree, error)
    for _ in range(steps):
        outputs, jacobian = linearisation.at(values)
        jacobian, lengths = normalised(jacobian)
        curvatures, axes = np.linalg.eigh(jacobian @ jacobian.T)
        slopes = axes.T @ (jacobian @ (target.y - outputs))
        dampings = damping * _DAMPINGS
        trials = values + slopes / (np.abs(curvatures) + dampings[:, None]) @ axes.T / lengths
        errors = target.errors(evaluate(tree, target.x, trials))
        best = errors.argmin()
        slow = 0 if errors[best] < (1 - least_gain) * error else slow + 1
        if errors[best] < error:
            values, error, damping = trials[best], float(errors[best]), max(dampings[best], 1e-11)
        else:
            damping = min(max(damping * 1e5, 1e-2), 1e3)
        if slow == 2 or error < (2e-16 * target.spread) ** 2:
            break
    return Fit(with_constants(tree, values), error)
