"""What the regressor and the classifier share."""

from collections.abc import Sequence
from dataclasses import fields
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.sampling import bounded_rows
from kan_kernels.estimators import effects
from kan_kernels.estimators.blending import fit_blend
from kan_kernels.estimators.columns import Array, Encoder, NumberColumn, as_frame
from kan_kernels.estimators.distilling import PLAIN_FUNCTIONS, distilled
from kan_kernels.estimators.fitted import Fitted, Jackknife, outputs_of
from kan_kernels.estimators.grid import Grid
from kan_kernels.estimators.problem import Problem
from kan_kernels.estimators.single import Options, SingleFit
from kan_kernels.layers.stack import Sample
from kan_kernels.models.kan import KAN
from kan_kernels.plots.effects import draw_effects
from kan_kernels.workflow.building import Width

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# So few rows are too few to hold out, unless they are a tally, whose weights count repeats.
_TALLY_ROWS = 20
_MOST_REPEATS = 100_000
_SCORED_VALUES = 20_000  # rows × inputs from which the features' importance is measured
_LEAST_SCORED_ROWS = 64


class Training(NamedTuple):
    """A finished fit that the estimator has not yet taken over."""

    frame: pd.DataFrame
    encoder: Encoder
    problem: Problem
    grid: Grid
    fitted: Fitted


class KANEstimator(BaseEstimator):  # type: ignore[misc]
    """See `KANRegressor` for the arguments."""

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
        random_state: int | np.random.RandomState | None = None,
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

    def encode(self, X: ArrayLike) -> Array:
        """The numbers that `model_` takes for these rows.

        Args:
            X: `(rows, columns)`, like the table that was fitted.

        Returns:
            `(rows, inputs)`. A table of numbers without gaps comes back as it is. The inputs'
            names are `model_.feature_names`.

        Example:
            >>> from kan_kernels.estimators import KANRegressor
            >>> regressor = KANRegressor().fit([["a"], ["a"], ["b"], ["b"]], [1, 1, 2, 2])
            >>> regressor.encode([["b"], ["unseen"]]).tolist()
            [[1.0], [0.5]]
        """
        check_is_fitted(self, "model_")
        frame = as_frame(X)
        validate_data(self, frame, reset=False, skip_check_array=True)
        return self._encoder.encode(frame)

    def plot_effects(
        self,
        X: ArrayLike | None = None,
        *,
        features: Sequence[str | int] | None = None,
        most: int = 12,
        level: float = 0.95,
    ) -> "Figure":
        """Draw how the prediction moves with each feature, on average over the others.

        Args:
            X: the `(rows, columns)` to average over; by default some of the training rows.
            features: the columns to draw, by name or number; by default the most important.
            most: how many to draw if `features` is not given.
            level: the confidence of the bands.

        Returns:
            A figure with a panel for each feature. Effects are centred on the rows, and are in
            the label's units or in log-odds.

        Example:
            >>> from kan_kernels.estimators import KANRegressor
            >>> regressor = KANRegressor().fit([[1], [2], [3], [4]], [2, 4, 6, 8])
            >>> regressor.plot_effects().axes[0].get_xlabel()
            '$x_{1}$'
        """
        check_is_fitted(self, "model_")
        check_level(level)
        names = [column.name for column in self._encoder.columns]
        if features is None:
            ranking = np.argsort(-self.feature_importances_, kind="stable")
            chosen = ranking[: positive_int("most", most)].tolist()
        else:
            features = [features] if isinstance(features, str | int) else features
            chosen = [_column_number(feature, names) for feature in features]
        if not chosen:
            raise ValueError("features must name at least one column")
        jackknife, rows = self._fitted_jackknife(), self._rows(X)
        contrasts, axis_label, curve_labels = self._effect_outputs()
        panels = [
            effects.effect(self.model_, jackknife, self._encoder, column, rows, contrasts, level)
            for column in chosen
        ]
        if not hasattr(self, "feature_names_in_"):
            panels = [
                panel._replace(name=column) for panel, column in zip(panels, chosen, strict=True)
            ]
        return draw_effects(panels, axis_label, curve_labels)

    def distil(
        self,
        X: ArrayLike | None = None,
        *,
        most: int = 8,
        hidden: Sequence[int] | int = (),
        lib: Sequence[str] = PLAIN_FUNCTIONS,
    ) -> KAN:
        """A small KAN with symbolic edges that mimics `model_`, to plot or to read as a formula.

        Args:
            X: the `(rows, columns)` to mimic it on; by default some of the training rows.
            most: how many of the most important inputs it may use.
            hidden: its hidden levels' widths. With none, the formula has a term for each input.
            lib: the names of the functions that its edges may have.

        Returns:
            A KAN that takes `encode(X)`. For two classes its output is the log-odds of the second,
            and for more each class's logit.

        Example:
            >>> from kan_kernels.estimators import KANRegressor
            >>> x = np.random.default_rng(0).uniform(0, 9, (99, 2))
            >>> small = KANRegressor(random_state=0).fit(x, (3 * x[:, 0]).round()).distil()
            >>> small.symbolic_formula(verbose=False)[0][0].free_symbols
            {x_1}
        """
        check_is_fitted(self, "model_")
        self._fitted_jackknife()  # it refuses a fit by version 0.1.0, which kept too little
        model, rows = self.model_, self._rows(X)
        ranking = model.attribute(_scored(rows)).features.argsort(descending=True, stable=True)
        inputs = ranking[: positive_int("most", most)].tolist()
        hidden = hidden if isinstance(hidden, Sequence) else [hidden]
        contrasts, _, names = self._effect_outputs()
        small = distilled(rows, outputs_of(model, rows) @ contrasts, inputs, hidden, lib)
        small.feature_names, small.target_names = model.feature_names, names
        return small

    def _rows(self, X: ArrayLike | None) -> Array:
        """`encode(X)`, or else the training rows, of which a pickle keeps only shuffled values."""
        if X is not None:
            return self.encode(X)
        sample = self.model_.sample
        return self._shuffled_rows if sample is None else sample.x.numpy(force=True)

    def _effect_outputs(self) -> tuple[Array, str, list[str]]:
        """The `(outputs, curves)` mixtures to draw, their axis's label, and each one's name."""
        raise NotImplementedError

    def _train(self, X: ArrayLike, y: Array, weights: Array, has_classes: bool) -> Training:
        """Fit to `(rows, outputs)` labels. The estimator stays as it is until `_keep`."""
        frame = as_frame(X)
        if len(frame) != len(y):
            raise ValueError(f"X has {len(frame)} rows, but y has {len(y)}")
        repeats = (weights > 0).astype(np.intp)
        is_tally = len(y) <= _TALLY_ROWS and not (weights % 1).any()
        if is_tally and weights.sum() <= _MOST_REPEATS:
            repeats, weights = weights.astype(np.intp), np.ones(len(y))
        rows = np.arange(len(y)).repeat(repeats)
        frame = frame if (repeats == 1).all() else frame.iloc[rows]
        encoder = Encoder.fitted_to(frame)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        random = np.random.default_rng(seed)
        problem = Problem.shuffled(
            encoder.encode(frame), y[rows], weights[rows], has_classes, random
        )
        grid = Grid(problem.x, encoder.is_indicator, encoder.owners)

        given = self._given_options()
        single = SingleFit(problem, Options(**given), seed, self.verbose)
        is_additive = isinstance(self.hidden, list | tuple) and not self.hidden
        if len(given) > is_additive:
            fitted = single.fit()
        else:
            fitted = fit_blend(problem, grid, random, not is_additive, self.verbose)
            fitted = fitted if has_classes else single.improve_on(fitted)
        return Training(frame, encoder, problem, grid, fitted)

    def _given_options(self) -> dict[str, Any]:
        """The arguments of a single KAN that the user has set."""
        values = {field.name: getattr(self, field.name) for field in fields(Options)}
        defaults = KANEstimator().get_params()
        return {name: value for name, value in values.items() if value != defaults[name]}

    def _keep(self, training: Training, target_names: list[str] | None) -> None:
        frame, encoder, problem, _, fitted = training
        model, random = fitted.model, np.random.default_rng(0)
        kept = bounded_rows(torch.from_numpy(problem.x)).numpy()
        labels = problem.targets if problem.has_classes else problem.labels
        model.sample = Sample(
            torch.from_numpy(problem.x[kept]), torch.from_numpy(labels[kept]), problem.has_classes
        )
        scores = model.attribute(_scored(problem.x)).features
        squares = np.bincount(encoder.owners, scores.square().numpy())

        validate_data(self, frame, skip_check_array=True)
        is_plain = encoder.input_names == [column.name for column in encoder.columns]
        if hasattr(self, "feature_names_in_") or not is_plain:
            model.feature_names = encoder.input_names
        model.target_names = target_names
        self.model_, self.history_ = model, fitted.history
        self.feature_importances_ = np.sqrt(squares) / (np.sqrt(squares).sum() or 1)
        self._encoder = encoder
        self._jackknife: Jackknife | None = fitted.jackknife
        self._shuffled_rows = effects.shuffled_rows(problem.x, encoder, random)

    def _fitted_jackknife(self) -> Jackknife:
        if self._jackknife is None:
            raise ValueError(
                "version 0.1.0 fitted this estimator, without uncertainty: fit it again"
            )
        return self._jackknife

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if hasattr(self, "model_") and not hasattr(self, "_encoder"):  # saved by version 0.1.0
            means = self.model_.blocks[0].input_shift.new_zeros(self.n_features_in_)
            means[self.model_.input_id] = self.model_.blocks[0].input_shift
            names = self.model_.feature_names or [f"x_{n + 1}" for n in range(len(means))]
            columns = zip(names, means.tolist(), strict=True)
            self._encoder = Encoder([NumberColumn(name, mean, False) for name, mean in columns])
            self._jackknife = None


def read_weights(sample_weight: ArrayLike | None, rows: int) -> Array:
    """`(rows,)` weights, of which none is negative and some are positive."""
    if sample_weight is None:
        return np.ones(rows)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(rows, sample_weight)
    weights = check_array(
        sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight"
    )
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), got {weights.shape}")
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must not be negative, nor all zero")
    return weights


def check_labels_given(estimator: KANEstimator, y: object) -> None:
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None")


def label_names(y: object) -> list[str] | None:
    """The names of a series or of a frame's columns, if they are text."""
    names = list(getattr(y, "columns", [getattr(y, "name", None)]))
    return names if all(isinstance(name, str) for name in names) else None


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.9, got {level!r}")


def _scored(rows: Array) -> Array:
    return rows[: max(_LEAST_SCORED_ROWS, _SCORED_VALUES // rows.shape[1])]


def _column_number(feature: str | int, names: list[str]) -> int:
    if isinstance(feature, str) and feature in names:
        return names.index(feature)
    if isinstance(feature, str) or feature not in range(len(names)):
        raise ValueError(f"there is no feature {feature!r}; the columns are {names}")
    return int(feature)
