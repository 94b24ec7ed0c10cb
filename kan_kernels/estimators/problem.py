"""The training rows, in random order and dealt into folds."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from kan_kernels.estimators.columns import Array

FOLDS = 6
_TUNING_ROWS = 20_000  # more would hardly change an additive model, a blend or an interval


@dataclass(frozen=True)
class Problem:
    """Models are fitted to scores, from which `scores @ mixing + centre` gives their outputs.

    The scores are standardised labels, a logit for each class, or a single logit for two classes.
    """

    x: Array  # (rows, inputs)
    targets: Array  # (rows, outputs): standardised labels, or a 1 for each row's class
    weights: Array  # (rows,), with a mean near 1
    folds: NDArray[np.intp]  # (rows,)
    has_classes: bool
    mixing: Array  # (scores, outputs)
    centre: Array  # (outputs,)

    @classmethod
    def shuffled(
        cls, x: Array, y: Array, weights: Array, has_classes: bool, random: np.random.Generator
    ) -> "Problem":
        """`y` is `(rows, outputs)`. The order in which the rows came leaves no trace."""
        order = np.lexsort([weights, *y.T, *x.T])[random.permutation(len(x))]
        x, y, weights = x[order], y[order], weights[order] / weights.max()
        weights /= weights.mean()
        folds = np.empty(len(x), np.intp)
        by_class = np.argsort(y.argmax(1), kind="stable") if has_classes else slice(None)
        folds[by_class] = np.arange(len(x)) % FOLDS
        if not has_classes:
            return cls(x, y, weights, folds, False, np.eye(0), np.zeros(0)).with_labels(y)
        mixing = np.array([[-0.5, 0.5]]) if y.shape[1] == 2 else np.eye(y.shape[1])
        return cls(x, y, weights, folds, True, mixing, np.zeros(y.shape[1]))

    def with_labels(self, y: Array) -> "Problem":
        """The same rows, with other `(rows, outputs)` numbers to predict."""
        centre = np.average(y, axis=0, weights=self.weights)
        varies = np.ptp(y, axis=0) > 0
        reach = np.where(varies, np.abs(y - centre).max(0), 1)  # squares must not overflow
        targets = varies * (y - centre) / reach
        spread = np.sqrt(np.average(targets**2, axis=0, weights=self.weights))
        return replace(
            self,
            targets=targets / np.where(varies, spread, 1),
            has_classes=False,
            mixing=np.diag(reach * spread),
            centre=centre,
        )

    def rows(self, index: slice | NDArray[np.bool_]) -> "Problem":
        fields = ("x", "targets", "weights", "folds")
        return replace(self, **{name: getattr(self, name)[index] for name in fields})

    @cached_property
    def tuning(self) -> "Problem":
        """The rows on which models make held-out predictions."""
        return self.rows(slice(_TUNING_ROWS))

    @property
    def score_count(self) -> int:
        return len(self.mixing)

    @property
    def labels(self) -> Array:
        """`(rows, outputs)` in the user's units, or `(rows,)` class numbers."""
        return self.targets.argmax(1) if self.has_classes else self.outputs(self.targets)

    def outputs(self, scores: Array) -> Array:
        """`(..., scores) -> (..., outputs)`: labels in the user's units, or each class's logit."""
        return scores @ self.mixing + self.centre

    def scores(self, outputs: Array) -> Array:
        """The inverse of `outputs`."""
        if self.has_classes:
            return outputs @ np.linalg.pinv(self.mixing)
        spreads = self.mixing.diagonal()
        return (outputs - self.centre) / np.where(spreads > 0, spreads, np.inf)

    def losses(self, scores: Array) -> Array:
        """`(..., rows, scores) -> (..., rows)`: the weighted squared error or cross-entropy."""
        if self.has_classes:
            logs = log_softmax(scores @ self.mixing, axis=-1)
            return -self.weights * (logs * self.targets).sum(-1)
        return self.weights * np.square(scores - self.targets).mean(-1)

    def reported(self, loss: float) -> float:
        """A mean of `losses` as a history shows it: the cross-entropy, or the RMSE."""
        return float(loss if self.has_classes else np.sqrt(loss) * self.mixing.diagonal().mean())
