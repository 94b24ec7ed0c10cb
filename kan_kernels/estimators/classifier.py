"""The classifier."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, column_or_1d, compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from kan_kernels.estimators.base import KANEstimator, check_labels_given, label_names, read_weights
from kan_kernels.estimators.columns import Array
from kan_kernels.estimators.fitted import outputs_of
from kan_kernels.workflow.building import Width


class KANClassifier(ClassifierMixin, KANEstimator):  # type: ignore[misc]
    """A KAN that predicts classes from a table as it comes, with calibrated probabilities.

    Args:
        class_weight: a weight for each class, or "balanced" to give the classes equal totals. The
            probabilities are then those of the weighted classes.

    The other arguments and the attributes are those of `KANRegressor`. `model_` has an output for
    each of `classes_`, which is its logit.

    Example:
        >>> from sklearn.datasets import load_wine
        >>> x, y = load_wine(return_X_y=True, as_frame=True)
        >>> classifier = kk.estimators.KANClassifier(random_state=0).fit(x[::2], y[::2])
        >>> bool(classifier.score(x[1::2], y[1::2]) > 0.9)
        True
    """

    def __init__(
        self,
        hidden: Width | int | str = "auto",
        *,
        grid: int | None = None,
        k: int | None = None,
        opt: str = "auto",
        steps: int | None = None,
        lamb: float = 0.0,
        lr: float | None = None,
        batch: int | None = None,
        restarts: int | None = None,
        class_weight: Mapping[Hashable, float] | str | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            hidden, grid=grid, k=k, opt=opt, steps=steps, lamb=lamb, lr=lr, batch=batch,
            restarts=restarts, random_state=random_state, verbose=verbose,
        )  # fmt: skip
        self.class_weight = class_weight

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> "KANClassifier":
        """Fit to the cross-entropy.

        Args:
            X: `(rows, columns)` of numbers, text, categories, booleans or dates, with any gaps.
            y: `(rows,)` classes, as integers, booleans or text.
            sample_weight: `(rows,)`: how much each row counts.
        """
        check_labels_given(self, y)
        labels = column_or_1d(y, warn=True)
        if (gaps := pd.isna(labels)).any():
            raise ValueError(f"y has no class in row {gaps.argmax()}: it holds NaN or None")
        assert_all_finite(labels, input_name="y")
        check_classification_targets(labels)
        classes, numbers = np.unique(labels, return_inverse=True)
        weights = read_weights(sample_weight, len(labels))
        totals = np.bincount(numbers, weights)
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            weights = weights / totals[numbers].clip(min=np.finfo(float).tiny)
        elif self.class_weight is not None:
            factors = compute_class_weight(self.class_weight, classes=classes, y=labels)
            if not (np.isfinite(factors) & (factors >= 0)).all():
                raise ValueError(f"class_weight must not be negative, got {self.class_weight}")
            weights = weights * factors[numbers]
        if len(present := np.unique(labels[weights > 0])) < 2:
            raise ValueError(f"a classifier needs two classes, but y has only one class: {present}")
        indicators = (numbers[:, None] == np.arange(len(classes))).astype(np.float64)
        training = self._train(X, indicators, weights, has_classes=True)
        self._keep(training, [str(name) for name in classes])
        self.classes_, self._label_names = classes, label_names(y)
        return self

    def predict_proba(self, X: ArrayLike) -> Array:
        """`(rows, columns) -> (rows, classes)`, in the order of `classes_`."""
        x = self.encode(X)
        return softmax(outputs_of(self.model_, x), axis=1)

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """The most probable class of each of `(rows, columns)`."""
        numbers = self.predict_proba(X).argmax(1)
        return self.classes_[numbers]

    def _effect_outputs(self) -> tuple[Array, str, list[str]]:
        names, count = [str(name) for name in self.classes_], len(self.classes_)
        label = self._label_names[0] if self._label_names else "class"
        if count == 2:
            output = f"log-odds of {label} = {names[1]}"
            return np.array([[-1.0], [1.0]]), f"effect on the {output}", [output]
        return np.eye(count) - 1 / count, f"effect on each logit of {label}", names

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__({"class_weight": None, **state})  # version 0.1.0 had none
