"""Standard errors, intervals and probabilities, on data whose truth is known."""

import numpy as np
import pytest
from scipy.special import expit, logit

from kan_kernels.estimators import KANClassifier, KANRegressor

rng = np.random.default_rng


def mean(x):
    return np.sin(3 * x[:, 0]) + x[:, 0] * x[:, 1]


def coverage(fitted, x, y, level):
    low, high = fitted.predict_interval(x, level)
    return np.mean((low <= y) & (y <= high), axis=0)


@pytest.fixture(scope="module")
def uneven_noise():
    """The noise is skewed, and seven times as large at one end as at the other."""
    x = rng(0).uniform(-1, 1, (6000, 3))
    y = (mean(x) + 0.3 * np.exp(x[:, 2]) * (rng(1).gamma(4, 0.5, 6000) - 2)).round(2)
    return KANRegressor(random_state=0).fit(x[:1000], y[:1000]), x[1000:], y[1000:]


@pytest.mark.parametrize("level, slack", [(0.5, 0.06), (0.9, 0.035), (0.99, 0.012)])
def test_intervals_cover_their_share(uneven_noise, level, slack):
    assert coverage(*uneven_noise, level) == pytest.approx(level, abs=slack)


def test_intervals_follow_the_noises_size_and_skew(uneven_noise):
    fitted, x, y = uneven_noise
    for part in (x[:, 2] < -0.5, x[:, 2] > 0.5):
        assert coverage(fitted, x[part], y[part], 0.9) == pytest.approx(0.9, abs=0.06)
    (low, high), middle = fitted.predict_interval(x), fitted.predict(x)
    assert np.mean(high - middle) > 1.15 * np.mean(middle - low)
    with pytest.raises(ValueError, match="between 0 and 1"):
        fitted.predict_interval(x, 90)


def test_the_standard_error_is_the_size_of_the_true_error(uneven_noise):
    fitted, x, _ = uneven_noise
    predicted, std = fitted.predict(x, return_std=True)
    assert 0.6 < np.sqrt(np.mean(std**2) / np.mean((predicted - mean(x)) ** 2)) < 1.6


def test_a_lines_standard_error_is_the_textbooks():
    at, variances = np.array([[0.0], [2.0]]), []
    for seed in range(20):
        x, noise = rng(seed).normal(size=(2, 200))
        fitted = KANRegressor((), random_state=0).fit(x[:, None], (x + noise).round(1))
        variances.append(fitted.predict(at, return_std=True)[1] ** 2)
    ratios = np.sqrt(np.mean(variances, 0) / ((1 + at[:, 0] ** 2) / 200))
    assert ((ratios > 0.8) & (ratios < 1.6)).all()


@pytest.mark.parametrize("options", [{"restarts": 1}, {"opt": "Adam", "steps": 100}])
def test_a_single_kan_has_intervals_for_each_output(options):
    x = rng(0).uniform(-1, 1, (2400, 2))
    y = np.c_[mean(x), 100 * x[:, 1]] + [0.2, 30] * rng(1).normal(size=(2400, 2))
    fitted = KANRegressor([3], **options, random_state=0).fit(x[:400], y[:400])
    np.testing.assert_allclose(coverage(fitted, x[400:], y[400:], 0.9), 0.9, atol=0.045)
    assert fitted.predict(x, return_std=True)[1].shape == (2400, 2)


def test_probabilities_are_calibrated():
    x = rng(0).uniform(-1, 1, (11_000, 6))
    chances = expit(2 * mean(x) - 1)
    y = rng(1).random(len(x)) < chances
    predicted = KANClassifier(random_state=0).fit(x[:1000], y[:1000]).predict_proba(x[1000:])[:, 1]
    by_fifths = (predicted - chances[1000:])[predicted.argsort()].reshape(5, -1).mean(1)
    assert np.abs(by_fifths).mean() < 0.035
    assert np.polyfit(logit(predicted), logit(chances[1000:]), 1)[0] == pytest.approx(1, abs=0.2)
