"""One learner on one fold."""

import time
import warnings

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.tabular.datasets import Table
from benchmarks.tabular.learners import LEARNERS

# "error" is the RMSE; for classes, that of the probabilities (the root of the Brier score).
# "seconds" is the processor time to fit and to predict. Classes also have "log_loss",
# "error_rate" and the "expected_error_rate" by the learner's own probabilities. A learner with
# intervals has the "coverage" of its 90% ones.
Score = dict[str, float]


def warm_up(learners: list[str]) -> None:
    """Run each learner once, so that no table's time includes its imports."""
    x, noise = np.random.default_rng(0).normal(size=(2, 50))
    for learner in learners:
        score(learner, Table(pd.DataFrame({"x": x}), pd.Series(noise), has_classes=False), 0)


def score(learner: str, table: Table, fold: int) -> Score:
    train, test = table.folds()[fold]
    y = np.unique(table.y, return_inverse=True)[1] if table.has_classes else table.y.to_numpy(float)
    model, x, truth = LEARNERS[learner](table), table.x.iloc[test], y[test]
    start = time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(table.x.iloc[train], y[train])
    predicted = model.predict_proba(x) if table.has_classes else model.predict(x)
    seconds = time.process_time() - start
    if table.has_classes:
        classes = np.arange(predicted.shape[1])
        return {
            "error": root_mean_squared_error(
                (truth[:, None] == classes).ravel(), predicted.ravel()
            ),
            "seconds": seconds,
            "log_loss": log_loss(truth, predicted, labels=classes),
            "error_rate": float(np.mean(predicted.argmax(1) != truth)),
            "expected_error_rate": float(1 - predicted.max(1).mean()),
        }
    result: Score = {"error": root_mean_squared_error(truth, predicted), "seconds": seconds}
    if hasattr(model, "predict_interval"):
        low, high = model.predict_interval(x, 0.9)
        result["coverage"] = float(np.mean((low <= truth) & (truth <= high)))
    return result
