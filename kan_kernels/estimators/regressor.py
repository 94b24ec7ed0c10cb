"""The regressor."""

from typing import Literal, overload

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array

from kan_kernels.estimators.base import (
    KANEstimator,
    check_labels_given,
    check_level,
    label_names,
    read_weights,
)
from kan_kernels.estimators.columns import Array
from kan_kernels.estimators.fitted import outputs_of
from kan_kernels.estimators.intervals import Intervals


class KANRegressor(MultiOutputMixin, RegressorMixin, KANEstimator):  # type: ignore[misc]
    """A KAN that predicts numbers from a table as it comes, with error bars.

    By default it blends a linear model, an additive model and six small networks on held-out rows.
    Labels that follow a smooth law get one small KAN in their place, which is far more exact.

    Args:
        hidden: the hidden levels' widths. `()` gives an additive model.
        grid, k, opt, steps, lamb, lr, batch, restarts: as for `KAN` and `KAN.fit`. Setting any of
            them, or a hidden level, asks for a single KAN, by default with `grid=5` and `k=3`.
        random_state: fixes the folds and the random starts.
        verbose: whether to show progress bars.

    Attributes:
        model_: the whole fit as one `KAN`, in the data's units. It takes `encode(X)`.
        feature_importances_: `(columns,)`, with a sum of 1.
        history_: the losses during training, as `plot_history` takes them.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> x, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> regressor = kk.estimators.KANRegressor(random_state=0).fit(x[:300], y[:300])
        >>> bool(regressor.score(x[300:], y[300:]) > 0.45)
        True
    """

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> "KANRegressor":
        """Fit to the squared error.

        Args:
            X: `(rows, columns)` of numbers, text, categories, booleans or dates, with any gaps.
            y: `(rows,)` or `(rows, outputs)` numbers.
            sample_weight: `(rows,)`: how much each row counts.
        """
        check_labels_given(self, y)
        labels = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        weights = read_weights(sample_weight, len(labels))
        training = self._train(X, labels.reshape(len(labels), -1), weights, has_classes=False)
        intervals = Intervals.fitted_to(training.problem, training.grid, training.fitted.held_out)
        self._keep(training, label_names(y))
        self._intervals, self._label_shape = intervals, labels.shape[1:]
        return self

    @overload
    def predict(self, X: ArrayLike, return_std: Literal[False] = False) -> Array: ...

    @overload
    def predict(self, X: ArrayLike, return_std: Literal[True]) -> tuple[Array, Array]: ...

    def predict(self, X: ArrayLike, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The expected labels of `(rows, columns)`, shaped like the `y` that was fitted.

        Args:
            return_std: whether to return the standard error of each too. That is the uncertainty
                of the mean; for a new observation's, see `predict_interval`.
        """
        x = self.encode(X)
        mean = self._like_labels(outputs_of(self.model_, x))
        if not return_std:
            return mean
        return mean, self._like_labels(self._fitted_jackknife().standard_error(x))

    def predict_interval(self, X: ArrayLike, level: float = 0.9) -> tuple[Array, Array]:
        """The bounds between which a new observation falls.

        Args:
            X: `(rows, columns)`.
            level: the share of new observations that the intervals should hold.

        Returns:
            The lower and the upper bounds, each shaped like the predictions.

        Example:
            >>> x = np.linspace(0, 1, 200)[:, None]
            >>> y = x[:, 0] + np.random.default_rng(0).normal(size=200)
            >>> regressor = kk.estimators.KANRegressor((), random_state=0).fit(x, y)
            >>> low, high = regressor.predict_interval(x, 0.9)
            >>> bool(0.85 < np.mean((low < y) & (y < high)) < 0.95)
            True
        """
        check_level(level)
        x = self.encode(X)
        mean, error = outputs_of(self.model_, x), self._fitted_jackknife().standard_error(x)
        down, up = self._intervals.offsets(x, error, level)
        return self._like_labels(mean - down), self._like_labels(mean + up)

    def _like_labels(self, outputs: Array) -> Array:
        return outputs.reshape(-1, *self._label_shape)

    def _effect_outputs(self) -> tuple[Array, str, list[str]]:
        count = self.model_.out_features
        numbered = ["y"] if count == 1 else [f"y{index + 1}" for index in range(count)]
        names = self.model_.target_names or numbered
        return np.eye(count), f"effect on {names[0]}" if count == 1 else "effect", names
