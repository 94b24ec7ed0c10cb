import numpy as np
import pytest
from sklearn.datasets import load_diabetes, load_wine, make_classification
from sklearn.linear_model import RidgeCV
from sklearn.utils.estimator_checks import parametrize_with_checks

from kan_kernels.estimators import KANClassifier, KANRegressor


@parametrize_with_checks([KANRegressor((), steps=4), KANClassifier(2, grid=2, steps=2)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_noisy_table_does_as_well_as_ridge_and_keeps_its_names():
    x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    fitted = KANRegressor(random_state=0, restarts=2).fit(x[:300], y[:300])
    assert (
        fitted.score(x[300:], y[300:])
        > RidgeCV().fit(x[:300], y[:300]).score(x[300:], y[300:]) - 0.05
    )
    assert fitted.model_.feature_names == list(fitted.feature_names_in_) == list(x.columns)
    assert fitted.feature_importances_.sum() == pytest.approx(1)


def test_an_interaction_gets_a_hidden_level():
    x = np.random.default_rng(0).uniform(-1, 1, (400, 2))
    fitted = KANRegressor(random_state=0, restarts=2, steps=10).fit(x[:200], x[:200].prod(1))
    assert fitted.score(x[200:], x[200:].prod(1)) > 0.999


def test_named_classes():
    x, y = load_wine(return_X_y=True)
    names = np.array(["barolo", "grignolino", "barbera"])[y]
    assert (
        KANClassifier((), random_state=0).fit(x[::2], names[::2]).score(x[1::2], names[1::2]) > 0.93
    )


def test_adam_stops_before_it_learns_the_noise():
    x, y = make_classification(600, 30, flip_y=0.2, random_state=0)
    fitted = KANClassifier((), opt="Adam", random_state=0).fit(x[:300], y[:300])
    assert len(fitted.history_["train_loss"]) < 300
    assert fitted.score(x[300:], y[300:]) > 0.75
