"""Linear and additive models, whose penalties follow MacKay's evidence rule."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from scipy.special import softmax
from sklearn.utils.extmath import randomized_svd

from kan_kernels.estimators.columns import Array
from kan_kernels.estimators.grid import Grid, interpolate
from kan_kernels.estimators.problem import FOLDS, Problem

WAVES = 9
_MOST_UNKNOWNS = 700  # a step factorises a matrix of this size
_MOST_WORK = 3e9  # rows × unknowns², which a step takes to form that matrix
_STEPS = 12
_SETTLED = 0.1  # the largest change of a penalty's logarithm at which the steps may end
_POOLING = 2.0  # how many observations the other columns count for, in one column's penalty
_HALVINGS = 8
_LEAST_PENALTY = 1e-9  # per row; it keeps the matrix definite on exact or collinear data


class Additive(NamedTuple):
    """One curve for each input and score. The first axis runs over the folds, then all rows."""

    curves: Array  # (FOLDS + 1, inputs, knots, scores)
    bias: Array  # (FOLDS + 1, scores)
    held_out: Array  # (tuning rows, scores): each from the fit that left its fold out


class _Design(NamedTuple):
    matrix: Array  # (rows, 1 + terms), of which the first is the constant
    groups: NDArray[np.intp]  # (terms,): terms that share a penalty
    kinds: NDArray[np.intp]  # (groups,): groups whose penalties are pooled


def fit_additive(problem: Problem, grid: Grid, waves: int) -> Additive:
    """A line and up to so many waves for each input. With none, this is ridge regression."""
    problem = problem.tuning
    coupled = problem.score_count if problem.has_classes else 1
    room = max(1, int(min(_MOST_UNKNOWNS, np.sqrt(_MOST_WORK / len(problem.x)))) // coupled)
    varying = np.concatenate([grid.curved, grid.straight])
    lines, directions = grid.lines(problem.x)[:, varying], None
    # A single penalty is right for ridge regression, and for principal components.
    groups = np.unique(grid.columns[varying] * bool(waves), return_inverse=True)[1]
    if len(varying) > room:
        directions = randomized_svd(lines, room, n_iter=2, random_state=0)[2].T
        lines, groups = lines @ directions, np.zeros(directions.shape[1], np.intp)
    spare = max(0, room - len(varying)) // max(1, len(grid.curved))
    shapes = grid.waves(min(waves, spare, grid.intervals))
    bends = interpolate(shapes, grid.positions(problem.x)).reshape(len(lines), -1)
    line_groups, curve_groups = len(set(groups)), len(shapes) * bool(shapes.size)
    design = _Design(
        np.column_stack([np.ones(len(lines)), lines, bends]),
        np.concatenate([groups, line_groups + np.arange(len(shapes)).repeat(shapes.shape[2])]),
        np.repeat([0, 1], [line_groups, curve_groups]),
    )

    if problem.has_classes:
        weights = _Regression(design, problem, problem.targets).solve()
    else:
        each = [_Regression(design, problem, y[:, None]).solve() for y in problem.targets.T]
        weights = np.concatenate(each, axis=2)
    held_out = np.take_along_axis(design.matrix @ weights, problem.folds[None, :, None], 0)[0]

    bias, slopes, amounts = np.split(weights, [1, 1 + lines.shape[1]], axis=1)
    slopes = slopes if directions is None else directions @ slopes
    amounts = amounts.reshape(FOLDS + 1, len(shapes), shapes.shape[2], problem.score_count)
    curves = np.zeros((FOLDS + 1, *grid.knots.shape, problem.score_count))
    curves[:, varying] = grid.lines_at_knots[varying, :, None] * slopes[:, :, None]
    curves[:, grid.curved] += shapes @ amounts
    return Additive(curves, bias[:, 0], held_out)


class _Regression:
    """Penalised least squares for one label, or logistic regression for all classes at once."""

    def __init__(self, design: _Design, problem: Problem, targets: Array) -> None:
        self.design, self.problem, self.targets = design, problem, targets
        self.matrix = design.matrix
        scores = problem.score_count if problem.has_classes else 1
        self.weights = np.zeros((self.matrix.shape[1], scores))
        # The prior starts with a variance that the inputs share, and with curves less likely.
        self.precisions = np.where(design.kinds, 10.0, 3.0) * np.sqrt(len(design.kinds))
        self.noise = 1.0 if problem.has_classes else 0.5

    def solve(self) -> Array:
        """`(FOLDS + 1, 1 + terms, scores)`: the weights without each fold, and with all rows."""
        rows = np.ones(len(self.matrix), bool)
        hessian, settled = self._hessian(rows), False
        for _ in range(_STEPS):
            factor = linalg.cholesky(hessian + self._prior(), lower=True, check_finite=False)
            inverse = linalg.lapack.dtrtri(factor, lower=True)[0]
            self._descend(inverse.T @ (inverse @ self._gradient(rows)))
            if self.problem.has_classes:
                hessian = self._hessian(rows)
            if settled:
                break
            settled = self._update_prior(np.square(inverse).sum(0))
        # One Newton step takes a fold out: exactly for least squares, and closely for classes.
        hessian += self._prior()
        results = []
        for fold in range(FOLDS + 1):
            held = self.problem.folds == fold
            factors = linalg.lu_factor(hessian - self._hessian(held), check_finite=False)
            step = linalg.lu_solve(factors, self._gradient(~held), check_finite=False)
            results.append(self.weights - self._as_weights(step))
        return np.stack(results)

    @property
    def _penalties(self) -> Array:
        """`(1 + terms,)`; the constant is almost free."""
        own = np.concatenate([[0], self.noise * self.precisions[self.design.groups]])
        return own + _LEAST_PENALTY * len(self.matrix)

    def _prior(self) -> Array:
        return np.diag(np.tile(self._penalties, self.weights.shape[1]))

    def _as_weights(self, vector: Array) -> Array:
        return vector.reshape(self.weights.shape[::-1]).T

    def _probabilities(self, matrix: Array) -> Array:
        return softmax(matrix @ self.weights @ self.problem.mixing, axis=1)

    def _gradient(self, rows: NDArray[np.bool_]) -> Array:
        if self.problem.has_classes:
            errors = (self._probabilities(self.matrix) - self.targets) @ self.problem.mixing.T
        else:
            errors = self.matrix @ self.weights - self.targets
        gradient = self.matrix.T @ (errors * (self.problem.weights * rows)[:, None])
        return (gradient + self._penalties[:, None] * self.weights).T.ravel()

    def _hessian(self, rows: NDArray[np.bool_]) -> Array:
        """Of these rows' loss, with one score's weights after another's."""
        matrix = self.matrix[rows]
        scaled = matrix * np.sqrt(self.problem.weights[rows])[:, None]
        if not self.problem.has_classes or not len(matrix):
            return np.kron(np.eye(self.weights.shape[1]), scaled.T @ scaled)
        probabilities = self._probabilities(matrix)
        if self.weights.shape[1] == 1:
            scaled *= np.sqrt(probabilities.prod(1, keepdims=True))
            return scaled.T @ scaled
        joint = (probabilities[:, :, None] * scaled[:, None]).reshape(len(matrix), -1)
        blocks = np.split(joint.T @ scaled, probabilities.shape[1])
        return linalg.block_diag(*blocks) - joint.T @ joint

    def _descend(self, direction: Array) -> None:
        """Take Newton's step, or as much of it as lowers the penalised cross-entropy."""
        step = self._as_weights(direction)
        if self.problem.has_classes:
            before = self._objective(self.weights)
            for _ in range(_HALVINGS):
                if self._objective(self.weights - step) <= before:
                    break
                step = step / 2
        self.weights = self.weights - step

    def _objective(self, weights: Array) -> float:
        loss = self.problem.losses(self.matrix @ weights).sum()
        return float(loss + self._penalties @ np.square(weights).sum(1) / 2)

    def _update_prior(self, variances: Array) -> bool:
        """Apply the evidence rule, and tell whether the penalties have settled."""
        groups, kinds, before = self.design.groups, self.design.kinds, self._penalties
        # How far the data, rather than the prior, fixes each term:
        determined = (1 - before[:, None] * self._as_weights(variances)).sum(1).clip(min=0)
        if not self.problem.has_classes:
            errors = np.square(self.matrix @ self.weights - self.targets)[:, 0]
            self.noise = float(self.problem.weights @ errors) / max(
                len(errors) - determined.sum(), 1
            )
        tiny = np.finfo(float).eps
        counts = np.bincount(groups, determined[1:]) + tiny
        energies = np.bincount(groups, np.square(self.weights[1:]).sum(1)) + tiny**2
        shared = np.bincount(kinds, energies)[kinds] / np.bincount(kinds, counts)[kinds]
        self.precisions = (counts + _POOLING) / (energies + _POOLING * shared)
        return bool(np.abs(np.log(self._penalties / before)).max() < _SETTLED)
