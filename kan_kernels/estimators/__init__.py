"""KANs with scikit-learn's interface."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from kan_kernels.models.kan import KAN
from kan_kernels.optim.loop import History
from kan_kernels.workflow.fitting import suits_marquardt

__all__ = ["KANClassifier", "KANRegressor"]

_HELD_OUT = 0.2
_LEAST_ROWS_TO_HOLD_OUT = 50
_CLEAR_GAIN = 0.95  # the share of the additive model's held-out loss that a hidden layer must beat


class _KANEstimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        hidden: Sequence[int | Sequence[int]] | int | str = "auto",
        *,
        grid: int = 5,
        k: int = 3,
        opt: str = "auto",
        steps: int | None = None,
        lamb: float = 0.0,
        lr: float | None = None,
        batch: int | None = None,
        restarts: int | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.hidden = hidden
        self.grid = grid
        self.k = k
        self.opt = opt
        self.steps = steps
        self.lamb = lamb
        self.lr = lr
        self.batch = batch
        self.restarts = restarts
        self.random_state = random_state
        self.verbose = verbose

    def _fit_model(self, x: Any, y: Any, outputs: int) -> None:
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        widths = [[x.shape[1], *hidden, outputs] for hidden in self._candidates(len(x), outputs)]
        width, steps = widths[0], self.steps
        must_stop_early = steps is None and self._opt(self._model(width, seed), len(x)) == "Adam"
        if len(x) >= _LEAST_ROWS_TO_HOLD_OUT and (len(widths) > 1 or must_stop_early):
            width, steps = self._validate(widths, x, y, seed)
        model = self._model(width, seed)
        self.history_ = self._train(model, {"train_input": x, "train_label": y}, steps, len(x))
        if hasattr(self, "feature_names_in_"):
            model.feature_names = [str(name) for name in self.feature_names_in_]
        self.model_ = model
        scores = model.feature_score.numpy()
        self.feature_importances_ = scores / (scores.sum() or 1)

    def _candidates(self, rows: int, outputs: int) -> list[list[Any]]:
        if not isinstance(self.hidden, str):
            return [list(self.hidden) if isinstance(self.hidden, Sequence) else [self.hidden]]
        if self.hidden != "auto":
            raise ValueError(f'hidden must be "auto" or a list of widths, got {self.hidden!r}')
        return [[], [max(4 if rows < 5000 else 8, min(2 * outputs, 64))]]

    def _validate(
        self, widths: list[list[Any]], x: Any, y: Any, seed: int
    ) -> tuple[list[Any], int | None]:
        """The width, and for Adam the number of steps, that do best on held-out rows."""
        order = np.random.default_rng(seed).permutation(len(x))
        held, kept = np.split(order, [int(_HELD_OUT * len(x))])
        data = {"train_input": x[kept], "train_label": y[kept]}
        data |= {"test_input": x[held], "test_label": y[held]}
        results = []
        for index, width in enumerate(widths):
            model = self._model(width, seed)
            losses = self._train(model, data, self.steps, len(x))["test_loss"]
            loss, steps = losses[-1], self.steps
            if steps is None and self._opt(model, len(x)) == "Adam":
                window = max(1, len(losses) // 50)
                averages = np.convolve(losses, np.ones(window) / window, "valid")
                loss, steps = averages.min(), int(averages.argmin()) + window
            results.append((loss / _CLEAR_GAIN**index, index, steps))
        _, index, steps = min(results)
        return widths[index], steps

    def _model(self, width: list[Any], seed: int) -> KAN:
        return KAN(width, self.grid, self.k, seed, device="cpu", dtype=torch.float64)

    def _opt(self, model: KAN, rows: int) -> str:
        """Never L-BFGS by default: nothing would keep it from fitting the noise."""
        if self.opt != "auto":
            return self.opt
        plain = self.lr is None and self.batch is None
        return "auto" if plain and suits_marquardt(model, rows) else "Adam"

    def _train(self, model: KAN, data: dict[str, Any], steps: int | None, rows: int) -> History:
        options = {name: getattr(self, name) for name in ("lamb", "lr", "batch", "restarts")}
        opt = self._opt(model, rows)
        return model.fit(data, opt=opt, steps=steps, progress=self.verbose, **options)

    def _outputs(self, x: Any) -> torch.Tensor:
        check_is_fitted(self, "model_")
        x = validate_data(self, x, reset=False, dtype=np.float64)
        return self.model_.activations(x)[-1]


class KANRegressor(MultiOutputMixin, RegressorMixin, _KANEstimator):  # type: ignore[misc]
    """A KAN fitted to the squared error. The features need no scaling.

    Args:
        hidden: the hidden levels' widths. "auto" chooses between none (an additive model) and one
            small level on held-out rows, and then fits all rows.
        verbose: whether to show progress bars.

    The other arguments are those of `KAN` and `KAN.fit`. After `fit`, `model_` is the `KAN`,
    `history_` its history, and `feature_importances_` sums to 1.
    """

    def fit(self, X: Any, y: Any) -> "KANRegressor":
        X, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        self._fit_model(X, y.astype(np.float64).reshape(len(y), -1), y[0].size)
        self._label_shape = y.shape[1:]
        return self

    def predict(self, X: Any) -> Any:
        return self._outputs(X).numpy().reshape(-1, *self._label_shape)


class KANClassifier(ClassifierMixin, _KANEstimator):  # type: ignore[misc]
    """A KAN with one output per class, fitted to the cross-entropy. See `KANRegressor`."""

    def fit(self, X: Any, y: Any) -> "KANClassifier":
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        classes, numbers = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"a classifier needs two classes, but y has only one class: {y[0]!r}")
        self._fit_model(X, numbers, len(classes))
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> Any:
        return self._outputs(X).softmax(1).numpy()

    def predict(self, X: Any) -> Any:
        numbers = self._outputs(X).argmax(1).numpy()
        return self.classes_[numbers]
