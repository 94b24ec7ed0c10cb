"""Prediction intervals from held-out errors, wider where the errors are larger."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from kan_kernels.estimators.additive import fit_additive
from kan_kernels.estimators.assembly import additive_kan
from kan_kernels.estimators.columns import Array
from kan_kernels.estimators.fitted import outputs_of
from kan_kernels.estimators.grid import Grid
from kan_kernels.estimators.problem import Problem
from kan_kernels.models.kan import KAN

_WAVES = 4  # the errors' size is a smooth function, and one that is hard to measure
_FLOOR = 0.2  # of the typical error; without it, chance hits would dominate the logarithms
_POWERS = np.linspace(0.5, 1.5, 11)
_MOST_RANKS = 2001  # enough to keep of the errors' distribution


@dataclass(frozen=True)
class Intervals:
    """Cross-conformal intervals: quantiles of the held-out errors, in units of their local size."""

    log_size: KAN  # an additive model of the logarithm of the error's size
    limits: Array  # (2, outputs): the least and the most that it gave on held-out rows
    ranks: Array  # (ranks,): probabilities, in increasing order
    quantiles: Array  # (ranks, outputs)

    @classmethod
    def fitted_to(cls, problem: Problem, grid: Grid, held_out: Array) -> "Intervals":
        """`held_out` is `(tuning rows, outputs)`."""
        problem = problem.tuning
        errors = problem.labels - held_out
        sizes = np.abs(errors)
        typical = np.maximum(np.median(sizes, axis=0), _FLOOR * sizes.mean(0))
        sizes = sizes + _FLOOR * np.where(typical > 0, typical, 1)
        logs = problem.with_labels(np.log(sizes))
        additive = fit_additive(logs, grid, _WAVES)
        logs = problem.with_labels(
            np.log(sizes) * _best_powers(errors, logs.outputs(additive.held_out))
        )
        local = logs.outputs(additive.held_out)
        # A new error falls below the least of n with a probability of 1 / (n + 1).
        least = 1 / (len(errors) + 1)
        ranks = np.linspace(least, 1 - least, min(len(errors), _MOST_RANKS))
        quantiles = [
            _quantiles(each, problem.weights, ranks) for each in (errors / np.exp(local)).T
        ]
        return cls(
            additive_kan(logs, grid, additive.curves[-1], additive.bias[-1]),
            np.stack([local.min(0), local.max(0)]),
            ranks,
            np.column_stack(quantiles),
        )

    def offsets(self, x: Array, standard_error: Array, level: float) -> tuple[Array, Array]:
        """How far the interval reaches down and up from each `(rows, outputs)` prediction."""
        tail = (1 - level) / 2
        low, high = np.transpose(
            [np.interp([tail, 1 - tail], self.ranks, q) for q in self.quantiles.T]
        )
        sizes = np.exp(outputs_of(self.log_size, x).clip(*self.limits))
        if tail < self.ranks[0] < 0.5:  # beyond the errors seen, the tails go on as a normal's do
            sizes *= ndtri(tail) / ndtri(self.ranks[0])
        # Away from the data, the fit's own uncertainty can exceed every error that was seen.
        least = -ndtri(tail) * standard_error
        return np.maximum(-low * sizes, least), np.maximum(high * sizes, least)


def _best_powers(errors: Array, logs: Array) -> Array:
    """For each output, the power of the sizes under which Laplace errors are the most likely.

    It is usually above 1, since the floor and the prior both flatten the sizes.
    """
    centred = logs - logs.mean(0)
    costs = [np.abs(errors * np.exp(-power * centred)).mean(0) for power in _POWERS]
    return _POWERS[np.argmin(costs, axis=0)]


def _quantiles(values: Array, weights: Array, ranks: Array) -> Array:
    order = values.argsort()
    middles = weights[order].cumsum() - weights[order] / 2
    own = (middles / weights.mean() + 0.5) / (len(values) + 1)
    return np.interp(ranks, own, values[order])
