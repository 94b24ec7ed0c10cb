"""Levenberg-Marquardt tells noise from a pattern, and weighs rows."""

import numpy as np
import pytest

import kan_kernels as kk


def sample(rows, columns, law, noise):
    rng = np.random.default_rng(3)
    x, fresh = rng.uniform(-1, 1, (rows, columns)), rng.uniform(-0.95, 0.95, (500, columns))
    return x, law(x) + noise * rng.normal(size=rows), fresh


def error(model, law, x):
    return np.sqrt(np.mean((model.predict(x)[:, 0] - law(x)) ** 2))


@pytest.mark.parametrize("columns, grid, refined", [(3, 60, False), (2, 120, True), (10, 6, False)])
def test_more_weights_than_rows_do_not_fit_the_noise(columns, grid, refined):
    def law(x):
        return np.exp(x[:, 0]) - x[:, 1]

    x, y, fresh = sample(80, columns, law, 0.2)
    model = kk.KAN([columns, 1], 4 if refined else grid, seed=0)
    model.fit(x, y, progress=False)
    if refined:
        model = model.refine(grid)
        model.fit(x, y, progress=False)
    assert error(model, law, fresh) < 0.12


@pytest.mark.parametrize("width, grid, rows", [([1, 5, 1], 5, 400), ([1, 1], 150, 120)])
def test_waves_are_not_taken_for_noise(width, grid, rows):
    def law(x):
        return np.cos(22 * x[:, 0])

    x, y, fresh = sample(rows, 1, law, 0.05)
    model = kk.KAN(width, grid, seed=0)
    model.fit(x, y, progress=False)
    assert error(model, law, fresh) < 0.1


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_default_grid_follows_waves_on_any_seed_and_in_a_later_fit(seed):
    def law(x):
        return np.sin(7 * x[:, 0]) + np.sin(29 * x[:, 0])

    x, y, fresh = sample(600, 1, law, 0.02)
    model = kk.KAN([1, 10, 1], seed=seed)
    for _ in range(2):
        model.fit(x, y, steps=10, progress=False)
        assert error(model, law, fresh) < 0.1


@pytest.mark.parametrize("seed", [0, 1])
def test_a_wave_times_another_input_is_found(seed):
    def law(x):
        return np.sin(15 * x[:, 0]) * x[:, 1]

    x, y, fresh = sample(700, 2, law, 0)
    model = kk.KAN([2, 3, 1], 20, seed=seed)
    model.fit(x, y, progress=False)
    assert error(model, law, fresh) < 0.01


def test_weighted_rows_give_weighted_least_squares():
    x, y, fresh = sample(60, 1, lambda x: np.abs(x[:, 0]), 0.1)
    weights = np.exp(3 * x[:, 0]) * (np.arange(60) % 5 > 0)
    model = kk.KAN([1, 1], 1, seed=0).double()
    model.fit(x, y, sample_weight=weights, smooth=False, progress=False)
    cubic = np.polynomial.Polynomial.fit(x[:, 0], y, 3, w=np.sqrt(weights))
    assert error(model, lambda x: cubic(x[:, 0]), 0.8 * fresh) < 1e-6
