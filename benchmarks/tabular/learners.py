"""Each learner at its defaults, on one thread, with the preparation that it needs."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler

from benchmarks.tabular.datasets import Table
from benchmarks.tabular.summary import OURS
from kan_kernels.estimators import KANClassifier, KANRegressor

_MOST_LEVELS = 255  # of a category in scikit-learn's boosting


def kan(table: Table) -> BaseEstimator:
    return (KANClassifier if table.has_classes else KANRegressor)(random_state=0)


def linear(table: Table) -> BaseEstimator:
    """Ridge or logistic regression, with its penalty cross-validated."""
    if not table.has_classes:
        return _on_dense_columns(table, RidgeCV(np.logspace(-3, 3, 13)))
    penalties = {"C": np.logspace(-2, 2, 5)}
    search = GridSearchCV(LogisticRegression(max_iter=1000), penalties, scoring="neg_log_loss")
    return _on_dense_columns(table, search)


def mlp(table: Table) -> BaseEstimator:
    """Small tables cannot spare the rows, or the steps, that early stopping takes away."""
    options = {"early_stopping": len(table.y) > 1500, "random_state": 0}
    if table.has_classes:
        return _on_dense_columns(table, MLPClassifier(**options))
    scaled = TransformedTargetRegressor(MLPRegressor(**options), transformer=StandardScaler())
    return _on_dense_columns(table, scaled)


def boosting(table: Table) -> BaseEstimator:
    texts = table.text_columns
    codes = OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=np.nan, max_categories=_MOST_LEVELS
    )
    kind = HistGradientBoostingClassifier if table.has_classes else HistGradientBoostingRegressor
    return make_pipeline(
        make_column_transformer((codes, texts), remainder="passthrough"),
        kind(categorical_features=list(range(len(texts))) or None, random_state=0),
    )


def catboost(table: Table) -> BaseEstimator:
    from catboost import CatBoostClassifier, CatBoostRegressor

    texts = table.text_columns

    def name_the_gaps(x: pd.DataFrame) -> pd.DataFrame:
        return x.fillna(dict.fromkeys(texts, "missing")).astype(dict.fromkeys(texts, str))

    kind = CatBoostClassifier if table.has_classes else CatBoostRegressor
    quiet = {"verbose": False, "allow_writing_files": False}
    return make_pipeline(
        FunctionTransformer(name_the_gaps), kind(cat_features=texts, thread_count=1, **quiet)
    )


def ebm(table: Table) -> BaseEstimator:
    from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor

    kind = ExplainableBoostingClassifier if table.has_classes else ExplainableBoostingRegressor
    return kind(n_jobs=1)


def _on_dense_columns(table: Table, learner: BaseEstimator) -> BaseEstimator:
    levels = OneHotEncoder(
        handle_unknown="ignore", sparse_output=False, max_categories=_MOST_LEVELS
    )
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    columns = make_column_transformer((levels, table.text_columns), remainder=numbers)
    return make_pipeline(columns, learner)


LEARNERS: dict[str, Callable[[Table], BaseEstimator]] = {
    OURS: kan,
    "linear": linear,
    "boosting": boosting,
    "CatBoost": catboost,
    "EBM": ebm,
    "MLP": mlp,
}
