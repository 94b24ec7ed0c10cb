"""The default fit beside other learners and known functions, and on awkward columns."""

import numpy as np
import pytest
from sklearn.datasets import load_diabetes, load_digits, make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import BayesianRidge, LogisticRegression, RidgeCV
from sklearn.metrics import root_mean_squared_error as rmse

from kan_kernels.estimators import KANClassifier, KANRegressor
from kan_kernels.estimators.additive import fit_additive
from kan_kernels.estimators.assembly import additive_kan, blended_kan
from kan_kernels.estimators.grid import Grid
from kan_kernels.estimators.networks import Ensemble
from kan_kernels.estimators.problem import FOLDS, Problem

rng = np.random.default_rng


def regressor(x, y):
    return KANRegressor(random_state=0).fit(x, y)


def prepared(x, y, has_classes=False):
    problem = Problem.shuffled(x, y, np.ones(len(x)), has_classes, rng(0))
    return problem, Grid(problem.x, np.zeros(x.shape[1], bool), np.arange(x.shape[1]))


def test_the_linear_model_is_bayesian_ridge():
    x = rng(0).normal(size=(80, 10))
    y = x @ rng(1).normal(size=10) + 3 * rng(2).normal(size=80)
    problem, grid = prepared(x, y[:, None])
    linear = fit_additive(problem, grid, waves=0)
    ours = additive_kan(problem, grid, linear.curves[-1], linear.bias[-1]).predict(x)[:, 0]
    np.testing.assert_allclose(
        ours, BayesianRidge().fit(x / x.std(0), y).predict(x / x.std(0)), atol=0.05
    )


@pytest.mark.parametrize("outputs, has_classes", [(1, False), (2, False), (2, True), (3, True)])
def test_the_assembled_kan_is_the_sum_of_what_was_trained(outputs, has_classes):
    x = np.c_[rng(0).lognormal(size=(90, 2)), np.arange(90) % 2, np.arange(90) % 3, np.ones(90)]
    y = np.eye(outputs)[np.arange(90) % outputs] if has_classes else 50 + 9 * x[:, :outputs]
    problem, grid = prepared(x, y, has_classes)
    additive, ensemble = fit_additive(problem, grid, 4), Ensemble(problem, grid)
    weights = ensemble.start(problem, rng(0))
    weights += 0.1 * weights.roll(100)
    members = ensemble.scores(weights, *ensemble.inputs(problem.x)).numpy()
    for fold in range(FOLDS):
        own = additive.curves[fold], additive.bias[fold]
        model, held = (
            blended_kan(problem, grid, *own, ensemble, weights, 0.3),
            problem.folds == fold,
        )
        expected = problem.outputs(additive.held_out + 0.3 * members.mean(1))
        np.testing.assert_allclose(model.predict(problem.x[held]), expected[held], atol=1e-4)


def test_a_noisy_table_does_as_well_as_ridge():
    x, y = load_diabetes(return_X_y=True)
    ours, ridge = regressor(x[:300], y[:300]), RidgeCV().fit(x[:300], y[:300])
    assert rmse(y[300:], ours.predict(x[300:])) < 1.03 * rmse(y[300:], ridge.predict(x[300:]))


@pytest.mark.parametrize("rows, columns", [(60, 30), (60, 1000)])
def test_a_wide_linear_table_does_as_well_as_ridge(rows, columns):
    x = rng(0).normal(size=(rows + 500, 30)) @ rng(3).normal(size=(30, columns))
    y = x @ rng(1).normal(size=columns) / columns**0.5 + rng(2).normal(size=len(x))
    ridge = RidgeCV(np.logspace(-2, 4, 13))
    ours, theirs = (
        m.fit(x[:rows], y[:rows]).predict(x[rows:]) for m in (KANRegressor(random_state=0), ridge)
    )
    assert rmse(y[rows:], ours) < 1.1 * rmse(y[rows:], theirs)


def test_interactions_are_learned_better_than_by_boosting():
    x, y = make_friedman1(1500, noise=1, random_state=0)
    y = y.round(1)
    boosting = HistGradientBoostingRegressor().fit(x[:500], y[:500])
    ours = regressor(x[:500], y[:500])
    assert rmse(y[500:], ours.predict(x[500:])) < 0.9 * rmse(y[500:], boosting.predict(x[500:]))


def test_nearly_constant_pixels():
    x, y = load_digits(return_X_y=True)
    x, y = x[y < 4], y[y < 4]
    ours, linear = KANClassifier(random_state=0), LogisticRegression(max_iter=1000)
    scores = [model.fit(x[:400:2], y[:400:2]).score(x[1::2], y[1::2]) for model in (ours, linear)]
    assert scores[0] > scores[1] - 0.02


@pytest.mark.parametrize("law, limit", [
    (lambda x: x[:, 0] ** 2 - 3 * x[:, 1], 1e-6),
    (lambda x: np.exp(np.sin(np.pi * x[:, 0]) + x[:, 1] ** 2), 5e-3),
])  # fmt: skip
def test_a_smooth_law_gets_one_small_exact_kan(law, limit):
    x = rng(0).uniform(-1, 1, (800, 2))
    fitted = regressor(x[:500], law(x[:500]))
    assert fitted.model_.edge_count <= 12
    assert rmse(law(0.95 * x[500:]), fitted.predict(0.95 * x[500:])) < limit


@pytest.mark.parametrize("sigma, sign", [(2, 1), (3, 1), (5, -1)])
def test_a_skewed_column_gives_no_wild_prediction(sigma, sign):
    x = rng(0).lognormal(0, sigma, (500, 1))
    y = (np.log(x[:, 0]) + 0.3 * rng(1).normal(size=500)).round(1)
    fitted, inside = regressor(sign * x, y), np.geomspace(x.min(), x.max(), 2000)[:, None]
    assert np.abs(fitted.predict(sign * inside) - np.log(inside[:, 0])).max() < y.std()
    assert np.abs(fitted.predict([[-1e300], [1e300]])).max() < 2 * np.abs(y).max()


def test_stray_sparse_and_constant_columns_do_no_harm():
    draw = rng(0)
    u = draw.uniform(-1, 1, (400, 2))
    truth = np.sin(2 * u[:, 0]) + u[:, 1] ** 2
    sparse, rounding = np.r_[1 / 255, 0.3, 1, np.zeros(397)], draw.dirichlet(np.ones(3), 400).sum(1)
    x = np.c_[u, sparse, rounding, np.zeros(400)]
    x[:2, 0], x[2, 1] = 9999, -1e12
    fitted = regressor(x[:300], (truth + 0.1 * draw.normal(size=400))[:300].round(2))
    assert rmse(truth[300:], fitted.predict(x[300:])) < 0.1
    np.testing.assert_array_equal(fitted.predict(x + [0, 0, 0, 5, 100]), fitted.predict(x))


def test_a_trend_goes_on_beyond_the_data():
    x = np.arange(100.0)[:, None]
    fitted = regressor(x, (2 * x[:, 0] + 8 * rng(0).normal(size=100)).round(-1))
    last, beyond, far, farther = fitted.predict([[99], [130], [250], [1e9]])
    assert last + 20 < beyond < far == farther


def test_a_tally_of_two_flags():
    x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    fitted = KANClassifier(random_state=0).fit(x, y, sample_weight=[30, 40, 50, 60])
    assert fitted.predict_proba(x)[range(4), y].min() > 0.95


@pytest.mark.parametrize(
    "y", [np.full(50, 0.1), 1e-100 * (np.arange(50) % 2), 1e100 * (np.arange(50) % 2)]
)
def test_labels_of_any_size(y):
    x = np.c_[np.arange(50) % 2, rng(0).normal(size=50)]
    np.testing.assert_allclose(regressor(x, y).predict(x), y, atol=1e-3 * y.max())
