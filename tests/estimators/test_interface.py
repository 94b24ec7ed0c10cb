"""scikit-learn's conventions, weights, and the options of a single KAN."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes, load_wine, make_classification
from sklearn.utils.estimator_checks import parametrize_with_checks

import kan_kernels as kk
from kan_kernels.estimators import KANClassifier, KANRegressor, networks, single

rng = np.random.default_rng


@pytest.fixture
def short_training(monkeypatch):
    monkeypatch.setattr(networks, "_LEAST_STEPS", 20)
    monkeypatch.setattr(networks, "_PASSES", 1)
    monkeypatch.setattr(single.SingleFit, "improve_on", lambda self, blend: blend)


@parametrize_with_checks([KANRegressor(), KANClassifier()])
def test_scikit_learns_checks(estimator, check, short_training):
    check(estimator)


def test_a_frames_names_reach_the_model():
    x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    fitted = KANRegressor((), random_state=0).fit(x, y)
    assert fitted.model_.feature_names == list(fitted.feature_names_in_) == list(x.columns)
    assert fitted.model_.target_names == ["target"]
    assert fitted.feature_importances_.sum() == pytest.approx(1)
    assert {"bmi", "s5"} == set(x.columns[fitted.feature_importances_.argsort()[-2:]])
    np.testing.assert_allclose(fitted.model_.predict(x)[:, 0], fitted.predict(x))
    with pytest.raises(ValueError, match="bmi"):
        fitted.predict(x.drop(columns="bmi"))


def test_options_give_one_kan_of_that_shape():
    x = rng(0).uniform(-1, 1, (400, 2))
    fitted = KANRegressor([3], grid=4, k=2, restarts=2, steps=10, random_state=0)
    model = fitted.fit(x[:200], x[:200].prod(1)).model_
    assert (model.width_in, model.grid, model.k) == ([2, 3, 1], 4, 2)
    assert len(fitted.history_["train_loss"]) <= 10
    assert fitted.score(x[200:], x[200:].prod(1)) > 0.999
    with pytest.raises(ValueError, match="hidden must be"):
        KANRegressor("wide").fit(x, x[:, 0])


def test_named_classes():
    x, y = load_wine(return_X_y=True)
    names = np.array(["barolo", "grignolino", "barbera"])[y]
    fitted = KANClassifier((), grid=3, random_state=0).fit(x[::2], names[::2])
    assert fitted.score(x[1::2], names[1::2]) > 0.93


def test_adam_stops_before_it_learns_the_noise():
    x, y = make_classification(600, 30, flip_y=0.2, random_state=0)
    fitted = KANClassifier((), opt="Adam", random_state=0).fit(x[:300], y[:300])
    assert len(fitted.history_["train_loss"]) < 300
    assert fitted.score(x[300:], y[300:]) > 0.75


@pytest.mark.parametrize("options", [{}, {"hidden": (), "grid": 3}])
def test_weights_pull_the_fit_to_the_weighted_mean(options):
    x, high = rng(0).uniform(-1, 1, (600, 1)), np.arange(600) % 2
    y = x[:, 0] + high + 0.1 * rng(1).normal(size=600)
    fitted = KANRegressor(**options, random_state=0).fit(x, y, sample_weight=1000 + 3000 * high)
    assert np.mean(fitted.predict(x) - x[:, 0]) == pytest.approx(0.8, abs=0.04)


def test_rows_of_no_weight_and_the_rows_order_leave_no_trace(short_training):
    x = rng(0).normal(size=(120, 3))
    y, order = x[:, 0] * x[:, 1] + rng(1).normal(size=120), rng(2).permutation(120)
    plain = KANRegressor(random_state=0).fit(x[:100], y[:100])
    x[100:], y[100:] = 1e9, -1e9
    padded = KANRegressor(random_state=0).fit(x[order], y[order], sample_weight=order < 100)
    np.testing.assert_array_equal(padded.predict(x), plain.predict(x))


@pytest.mark.parametrize("class_weight, share", [(None, 0.1), ("balanced", 0.5), ({"b": 3}, 0.25)])
def test_class_weights_move_the_probabilities(class_weight, share):
    x, y = rng(0).normal(size=(1000, 1)), np.where(np.arange(1000) < 100, "b", "a")
    fitted = KANClassifier((), class_weight=class_weight, random_state=0).fit(x, y)
    assert fitted.predict_proba(x)[:, 1].mean() == pytest.approx(share, abs=0.02)


def test_bad_input_leaves_a_fitted_estimator_as_it_was():
    x = rng(0).normal(size=(20, 2))
    fitted = KANRegressor(random_state=0).fit(x, x[:, 0] + rng(1).normal(size=20))
    before = fitted.predict(x)
    for cause, arguments in {
        "'x_3' holds infinity": (np.c_[x, np.full(20, np.inf)], x[:, 0]),
        "y has 19": (x, x[1:, 0]),
        "y contains NaN": (x, np.r_[np.nan, x[1:, 0]]),
        "must not be negative": (x, x[:, 0], x[:, 1]),
    }.items():
        with pytest.raises(ValueError, match=cause):
            fitted.fit(*arguments)
        np.testing.assert_array_equal(fitted.predict(x), before)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_fit_neither_needs_nor_moves_torchs_global_state(context, short_training):
    x = rng(0).normal(size=(100, 2))
    y = (x.prod(1) > 0).astype(int)
    state, plain = torch.get_rng_state(), KANClassifier(random_state=0).fit(x, y)
    assert torch.equal(torch.get_rng_state(), state)
    with context():
        inside = KANClassifier(random_state=0).fit(x, y)
    np.testing.assert_array_equal(inside.predict_proba(x), plain.predict_proba(x))


def test_the_blend_is_a_kan_like_any_other(tmp_path):
    x = rng(0).uniform(0, 1, (500, 3)) * [10, 1000, 1]
    y = (x[:, 0] * x[:, 1] / 1000 + rng(1).normal(size=500)).round()
    fitted = KANRegressor(random_state=0).fit(x, y)
    model, predicted = fitted.model_, fitted.predict(x)
    assert type(model) is kk.KAN and model.depth == 3
    model.save(tmp_path / "model.kan")
    np.testing.assert_array_equal(kk.KAN.load(tmp_path / "model.kan").predict(x)[:, 0], predicted)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(x), predicted)
    pruned = model.prune(verbose=False)
    assert pruned.edge_count < 0.8 * model.edge_count
    assert np.std(pruned.predict(x)[:, 0] - y) < 1.15 * np.std(predicted - y)
    history = pruned.fit(x, y, opt="Adam", lr=1e-3, steps=5, progress=False)
    assert history["train_loss"][-1] < 1.15 * np.std(predicted - y)


def test_an_additive_fit_reads_as_a_formula():
    x = rng(0).uniform(1, 3, (500, 2))
    y = (x[:, 0] ** 2 + 3 * x[:, 1] + 0.3 * rng(1).normal(size=500)).round(1)
    model = KANRegressor((), random_state=0).fit(x, y).model_
    model.auto_symbolic(lib=["x", "x^2"], verbose=False)
    (formula,), variables = model.symbolic_formula()
    assert float(formula.subs(zip(variables, (2, 2), strict=True))) == pytest.approx(10, abs=0.15)
