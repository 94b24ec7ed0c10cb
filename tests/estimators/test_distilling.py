"""A default fit, read as a formula."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sympy

from kan_kernels.estimators import KANClassifier, KANRegressor


def table():
    draw = np.random.default_rng(0)
    x = pd.DataFrame(draw.uniform(1, 9, (300, 3)), columns=["size", "age", "idle"])
    return x.assign(kind=draw.choice(["a", "b"], 300)), draw.normal(size=300)


def test_a_blend_distils_to_a_short_formula():
    x, noise = table()
    truth = (x["size"] + x["age"]) ** 2 / 20
    regressor = KANRegressor(random_state=0).fit(x, (truth + 0.3 * noise).round(1))
    assert regressor.model_.edge_count > 500
    (formula,), (size, age, *_) = regressor.distil(most=2, hidden=[1]).symbolic_formula()
    assert formula.free_symbols == {size, age} and sympy.count_ops(formula) < 20
    assert np.std(sympy.lambdify([size, age], formula)(x["size"], x["age"]) - truth) < 0.15


def test_two_classes_distil_to_their_log_odds_after_pickling():
    x, noise = table()
    classifier = KANClassifier((), random_state=0).fit(x, x["size"] + 2 * noise > 5)
    small = pickle.loads(pickle.dumps(classifier)).distil()
    odds = np.exp(small.predict(classifier.encode(x)).ravel())
    np.testing.assert_allclose(odds / (1 + odds), classifier.predict_proba(x)[:, 1], atol=0.05)


def test_a_constant_fit_has_no_formula():
    regressor = KANRegressor((), random_state=0).fit(table()[0], np.ones(300))
    with pytest.raises(ValueError, match="predicts the same"):
        regressor.distil()
