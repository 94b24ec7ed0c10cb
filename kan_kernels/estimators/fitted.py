"""What every way of fitting hands to an estimator."""

from typing import NamedTuple

import numpy as np

from kan_kernels.estimators.columns import Array
from kan_kernels.models.kan import KAN
from kan_kernels.optim.loop import History


class Jackknife(NamedTuple):
    """Models that each left out one fold. Their disagreement measures the fit's uncertainty."""

    models: list[KAN]

    def standard_error(self, x: Array) -> Array:
        """`(rows, inputs) -> (rows, outputs)`."""
        return standard_error(np.stack([outputs_of(model, x) for model in self.models]))


class Fitted(NamedTuple):
    model: KAN
    jackknife: Jackknife
    held_out: Array  # (tuning rows, outputs): each from a model that did not see the row
    history: History


def standard_error(estimates: Array) -> Array:
    """The jackknife's, from estimates along the first axis that each left out one fold."""
    return np.sqrt(len(estimates) - 1) * estimates.std(0)


def outputs_of(model: KAN, x: Array) -> Array:
    """`(rows, inputs) -> (rows, outputs)`."""
    return np.asarray(model.predict(x), np.float64).reshape(len(x), -1)
