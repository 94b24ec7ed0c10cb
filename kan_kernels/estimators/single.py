"""One `KAN`, trained by its own `fit`: for a user who sets its options, and for exact functions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from kan_kernels.estimators.blending import blend_shares
from kan_kernels.estimators.columns import Array
from kan_kernels.estimators.fitted import Fitted, Jackknife, outputs_of
from kan_kernels.estimators.problem import FOLDS, Problem
from kan_kernels.models.kan import KAN
from kan_kernels.optim.descent import optimiser_name
from kan_kernels.optim.loop import History
from kan_kernels.workflow.building import Width
from kan_kernels.workflow.fitting import suits_marquardt
from kan_kernels.workflow.marquardt.problem import weight_count

_LEAST_ROWS_TO_HOLD_OUT = 50
_CLEAR_GAIN = 0.9  # the share of the additive model's held-out loss that a hidden level must beat
_MANY_ROWS = 5000  # from here on, the hidden level that is tried has 8 nodes and not 4
_SMOOTHING_WINDOWS = 50  # Adam's held-out losses are averaged over this share of its steps
_REFIT_STEPS = 6  # from the fit to all rows, Levenberg-Marquardt needs few to forget a fold
_FRESH_FOLDS = 3  # other optimisers must start again for each fold, so they get fewer
# Labels may follow a law if the blend leaves this little of their variance unexplained. Measured
# labels repeat, since they are rounded, so the second limit applies to those that hardly do.
_LITTLE_UNEXPLAINED, _SOME_UNEXPLAINED, _DISTINCT_SHARE = 0.01, 0.25, 0.98
_MOST_WEIGHTS_PER_LABEL = 3  # with more, the rows cannot pin a law down
_EXACT_GAIN = 0.8  # the share of the blend's held-out loss that a single KAN must beat


@dataclass(frozen=True)
class Options:
    """The estimators' arguments of the same names."""

    hidden: Width | int | str = "auto"
    grid: int = 5
    k: int = 3
    opt: str = "auto"
    steps: int | None = None
    lamb: float = 0.0
    lr: float | None = None
    batch: int | None = None
    restarts: int | None = None


class SingleFit:
    def __init__(self, problem: Problem, options: Options, seed: int, progress: bool) -> None:
        self.problem, self.options, self.seed, self.progress = problem, options, seed, progress

    def fit(self) -> Fitted:
        widths, steps = self._widths(), self.options.steps
        must_stop_early = steps is None and self._opt(self._model(widths[0])) == "Adam"
        if self._can_hold_out and (len(widths) > 1 or must_stop_early):
            _, width, steps = self._validate(widths)
            return self._fit_all_rows(width, steps)
        return self._fit_all_rows(widths[0], steps)

    def improve_on(self, blend: Fitted) -> Fitted:
        """The blend, unless Levenberg-Marquardt does clearly better, as it does on a smooth law."""
        tuning = self.problem.tuning
        losses = _losses(tuning, blend.held_out)
        distinct = len(np.unique(tuning.targets, axis=0)) >= _DISTINCT_SHARE * len(losses)
        limit = _SOME_UNEXPLAINED if distinct else _LITTLE_UNEXPLAINED
        if not 0 < losses.mean() < limit:
            return blend
        widths = [width for width in self._widths() if self._could_be_exact(self._model(width))]
        if not widths:
            return blend
        width = widths[0]
        if self._can_hold_out:
            loss, width, _ = self._validate(widths)
            if loss > _EXACT_GAIN * losses[tuning.folds == 0].mean():
                return blend
        single = self._fit_all_rows(width, None)
        # A few rows at the edge of the data can hold most of an exact fit's error.
        is_better = np.median(_losses(tuning, single.held_out)) < _EXACT_GAIN * np.median(losses)
        return single if is_better else blend

    def _could_be_exact(self, model: KAN) -> bool:
        most = _MOST_WEIGHTS_PER_LABEL * self.problem.targets.size
        return self._opt(model) == "LM" and weight_count(model.blocks) <= most

    @property
    def _can_hold_out(self) -> bool:
        return len(self.problem.x) >= _LEAST_ROWS_TO_HOLD_OUT

    def _widths(self) -> list[Width]:
        """The shapes to choose from, the simplest first."""
        hidden, (rows, inputs) = self.options.hidden, self.problem.x.shape
        outputs = len(self.problem.centre)
        if not isinstance(hidden, str):
            return [[inputs, *(hidden if isinstance(hidden, Sequence) else [hidden]), outputs]]
        if hidden != "auto":
            raise ValueError(f'hidden must be "auto" or a list of widths, got {hidden!r}')
        nodes = max(4 if rows < _MANY_ROWS else 8, min(2 * outputs, 64))
        return [[inputs, outputs], [inputs, nodes, outputs]]

    def _validate(self, widths: list[Width]) -> tuple[float, Width, int | None]:
        """The loss on the first fold, the width, and for Adam the steps, that do best there."""
        tuning = self.problem.tuning
        kept, held = self.problem.rows(self.problem.folds != 0), tuning.rows(tuning.folds == 0)
        results = []
        for width in widths:
            model, steps = self._model(width), self.options.steps
            losses = self._train(model, kept, steps, held)["test_loss"]
            loss = float(_losses(held, outputs_of(model, held.x)).mean())
            if steps is None and self._opt(model) == "Adam":
                window = max(1, len(losses) // _SMOOTHING_WINDOWS)
                averages = np.convolve(losses, np.ones(window) / window, "valid")
                gain = averages.min() / (averages[-1] or 1)  # of the RMSE or the cross-entropy
                loss *= gain if held.has_classes else gain**2
                steps = int(averages.argmin()) + window
            results.append((loss, width, steps))
        return results[-1] if results[-1][0] < _CLEAR_GAIN * results[0][0] else results[0]

    def _fit_all_rows(self, width: Width, steps: int | None) -> Fitted:
        problem, tuning, model = self.problem, self.problem.tuning, self._model(width)
        history = self._train(model, problem, steps)
        has_converged = steps is None and self._opt(model) == "LM"
        count = FOLDS if has_converged else _FRESH_FOLDS
        models, held_out = [], np.zeros_like(tuning.targets)
        for fold in range(min(count, len(problem.x))):
            kept = problem.rows((problem.folds % count != fold) | (len(problem.x) == 1))
            twin = model.copy() if has_converged else self._model(width)
            self._train(twin, kept, _REFIT_STEPS if has_converged else steps)
            twin.sample = None
            held = tuning.folds % count == fold
            held_out[held] = outputs_of(twin, tuning.x[held])
            models.append(twin)
        if problem.has_classes:  # one factor on the logits calibrates the probabilities
            (factor,) = blend_shares(tuning, [tuning.scores(held_out)])
            for each in (model, *models):
                each.blocks[-1].gain.mul_(factor)
                each.blocks[-1].offset.mul_(factor)
        return Fitted(model, Jackknife(models), held_out, history)

    def _model(self, width: Width) -> KAN:
        grid, k = self.options.grid, self.options.k
        return KAN(width, grid, k, self.seed, device="cpu", dtype=torch.float64)

    def _opt(self, model: KAN) -> str:
        """Never L-BFGS by default: nothing would keep it from fitting the noise."""
        options = self.options
        if options.opt != "auto":
            return optimiser_name(options.opt, ("auto", "LM", "LBFGS", "Adam"))
        plain = options.lr is None and options.batch is None
        return "LM" if plain and suits_marquardt(model, len(self.problem.x)) else "Adam"

    @torch.inference_mode(False)
    def _train(
        self, model: KAN, rows: Problem, steps: int | None, held: Problem | None = None
    ) -> History:
        options = self.options
        data = {"train_input": rows.x, "train_label": rows.labels}
        if held is not None:
            data |= {"test_input": held.x, "test_label": held.labels}
        return model.fit(
            data,
            sample_weight=rows.weights if np.ptp(rows.weights) else None,
            opt=self._opt(model),
            steps=steps,
            lamb=options.lamb,
            lr=options.lr,
            batch=options.batch,
            restarts=options.restarts,
            update_grid=not model.is_fitted,
            smooth=True,
            progress=self.progress,
        )


def _losses(problem: Problem, outputs: Array) -> Array:
    return problem.losses(problem.scores(outputs))
