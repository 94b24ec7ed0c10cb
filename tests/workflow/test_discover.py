import itertools
import math
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sympy
import torch
from scipy.optimize import curve_fit
from scipy.special import gamma, j0

import kan_kernels as kk
from kan_kernels.layers import library
from kan_kernels.symbolic.search import discovery, rules

SYMBOLS = X, Y, *_ = sympy.symbols("x_1:7")
rng = np.random.default_rng


def points(formula, low, high, rows=300, columns=None):
    formula = sympy.sympify(formula)
    columns = columns or len(formula.free_symbols)
    x = rng(0).uniform(low, high, (rows, columns))
    return x, sympy.lambdify(SYMBOLS[:columns], formula)(*x.T)


def discover(x, y, **options):
    return kk.discover(x, y, 0, **{"time_limit": math.inf, "progress": False} | options)


def predicted(found, x):
    return sympy.lambdify(found.variables, found.formula)(*np.reshape(x, (len(x), -1)).T)


@pytest.fixture(autouse=True)
def few_turns(monkeypatch):
    """No test has a time limit, so a search that fails must end some other way."""
    monkeypatch.setattr(discovery, "MOST_TURNS", 60)


@pytest.mark.parametrize(
    ("formula", "low", "high"),
    [
        ("exp(sin(pi*x_1) + x_2**2)", -1, 1),
        ("x_2*sin(x_1)", -1, 1),
        ("x_1*x_2/(4*pi*x_3**2)", 1, 5),
        ("x_1/(x_2**2 + 1)", -2, 2),
        ("sqrt(x_1**2 + x_2**2)", -1, 1),
        ("sin(3*x_1)/x_1", 0.2, 4),
        ("x_1*tanh(x_2*x_3)", 0.2, 2),
        ("x_2 + log(x_1**2 + 1)", -2, 2),
        ("1.7*x_1**2.3", 1, 9),
        ("(x_1 + x_2)**2/(x_3 + x_4)", 1, 5),
        ("x_1*exp(-x_2*x_3*x_4/(x_5*x_6))", 1, 3),
        ("3*exp(2/(x_1 + 1))", 0, 4),
        ("log(x_1**2 + 3*x_2)", 1, 3),
    ],
)
def test_laws_are_recovered_as_written_and_the_model_computes_them(formula, low, high):
    x, y = points(formula, low, high)
    found = discover(x, y)
    assert (found.formula, found.status) == (sympy.sympify(formula), "exact")
    wider, expected = points(formula, low, 2 * high)
    np.testing.assert_allclose(found.model(wider).detach()[:, 0], expected, rtol=1e-9)
    assert found.rmse < 1e-12


def test_noise_leaves_the_structure_and_there_are_runners_up():
    x, y = points("exp(sin(pi*x_1) + x_2**2)", -1, 1, 1000)
    found = discover(x, y + 0.05 * rng(1).normal(size=1000))
    assert found.formula == sympy.sympify("exp(sin(pi*x_1) + x_2**2)")
    assert found.status == "empirical"
    assert "empirical" in found.message and "additive noise" in found.message
    assert found.rmse == pytest.approx(0.05, rel=0.1)
    sizes = [candidate.size for candidate in found.candidates]
    assert sizes and sizes == sorted(sizes)


@pytest.mark.parametrize("with_bars", [False, True])
def test_constants_and_their_errors_are_scipys(with_bars):
    t = np.linspace(0, 6, 60)
    sigma = 0.02 * (1 + t * with_bars)
    y = 7.3 * np.exp(-0.83 * t) + sigma * rng(0).normal(size=60)
    found = discover(t, y, sigma=sigma if with_bars else None)
    expected, covariance = curve_fit(
        lambda t, a, b: a * np.exp(b * t), t, y, (7, -1), sigma, absolute_sigma=with_bars
    )
    values, errors = np.array(found.constants).T
    np.testing.assert_allclose(errors, np.sqrt(covariance.diagonal()), rtol=0.02)
    assert (np.abs(values - expected) < 0.2 * errors).all()
    assert found.formula == values[0] * sympy.exp(values[1] * X)


def test_error_bars_that_no_formula_meets():
    x = np.linspace(1, 2, 30)
    found = discover(x, 1.7 * x + rng(0).normal(0, 0.1, 30), sigma=1e-3)
    assert (found.status, found.formula) == ("none", None)
    assert "misses the error bars" in found.message


def test_noise_in_proportion_to_the_value():
    x = 10 ** rng(5).uniform(-3, 3, 50)
    law = 0.037 * x**-1.27
    found = discover(x, law * np.exp(0.2 * rng(6).normal(size=50)))
    np.testing.assert_allclose(predicted(found, x), law, rtol=0.15)
    assert "proportional noise" in found.message


def test_five_rows_of_a_pendulum():
    length, period = np.array([0.2, 0.4, 0.7, 1.0, 1.6]), np.array([0.90, 1.27, 1.68, 2.00, 2.54])
    found = discover(length, period)
    assert (found.status, found.formula.as_coeff_Mul()[1]) == ("empirical", sympy.sqrt(X))
    ((value, error),) = found.constants
    assert abs(value - 2 * np.pi / 9.81**0.5) < 3 * error < 0.02


def test_rivals_fit_as_well_and_the_message_says_where_they_part():
    x = np.linspace(1, 2, 15)
    y = 5.3 * x / (1.7 + x) + 0.03 * rng(0).normal(size=15)
    found = discover(x, y)
    assert found.rivals and found.formula not in found.rivals
    for rival in found.rivals:
        assert np.sqrt(np.mean((sympy.lambdify(X, rival)(x) - y) ** 2)) < 1.4 * found.rmse
    assert f"Its rival {found.rivals[0]} parts from it at x_1 " in found.message


@pytest.mark.parametrize(
    ("scale", "offset", "y_scale", "y_offset"),
    [(1e-9, 0, 1e20, 0), (1.8, 32, 1, -500), (0.01, 48.85, 1, 0), (3600, 1.7e9, 1e-3, 7)],
)
def test_units_and_offsets_change_only_the_constants(scale, offset, y_scale, y_offset):
    x, y = points("x_1**2/x_2", 1, 3)
    found = discover(scale * x + offset, y_scale * y + y_offset)
    wider, expected = points("x_1**2/x_2", 0.5, 9)
    assert found.status == "exact"
    restored = (predicted(found, scale * wider + offset) - y_offset) / y_scale
    np.testing.assert_allclose(restored, expected, rtol=1e-5)


def test_a_decay_in_unix_time_is_written_from_a_nearby_origin():
    seconds = 1.7e9 + np.arange(0.0, 600, 10)
    y = 4.1 * np.exp(-0.0113 * (seconds - 1.7e9))
    found = discover(seconds, y * (1 + 1e-3 * rng(0).normal(size=60)))
    assert found.status == "empirical"
    np.testing.assert_allclose(predicted(found, seconds), y, rtol=1e-3)
    np.testing.assert_allclose(found.model(seconds[:, None]).detach()[:, 0], y, rtol=1e-3)
    assert {value for value, _ in found.constants} == set(
        map(float, found.formula.atoms(sympy.Float))
    )


def test_no_frequency_is_above_what_the_sampling_shows():
    days = np.arange(70.0)
    found = discover(days, 4.3 * np.sin(2.2 * days + 0.6) + 0.3 * rng(0).normal(size=70))
    between = days + 0.5
    np.testing.assert_allclose(
        predicted(found, between), 4.3 * np.sin(2.2 * between + 0.6), atol=0.3
    )


def test_several_outputs():
    x = rng(0).uniform(1, 2, (40, 2))
    found = discover(x, pd.DataFrame({"area": x.prod(1), "side": x.sum(1)}))
    assert found.formula == [X * Y, X + Y] == [each.formula for each in found]
    assert found.status == ["exact", "exact"]
    assert found.model[1].target_names == ["side"]
    assert pickle.loads(pickle.dumps(found)).formula == found.formula


def test_a_table_as_users_bring_it(tmp_path, capsys):
    random = rng(0)
    frame = pd.DataFrame({"mass (kg)": random.uniform(1e22, 1e24, 200), "year": 2024})
    frame = frame.assign(r=random.integers(10**6, 10**7, 200), junk=random.normal(size=200))
    labels = (6.674e-11 * frame["mass (kg)"] / frame["r"] ** 2).astype("float32")
    found = discover(frame, labels, progress=True)
    mass, _, r, _ = found.variables
    assert (found.formula, found.status) == (6.674e-11 * mass / r**2, "exact")
    assert "mass (kg)" in capsys.readouterr().out
    found.model.save(tmp_path / "model")
    assert torch.equal(kk.KAN.load(tmp_path / "model")(frame), found.model(frame))
    assert found.model.symbolic_formula().deviation < 1e-9


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_approximation_is_never_called_exact(dtype, monkeypatch):
    monkeypatch.setattr(discovery, "MOST_TURNS", 25)
    x = rng(0).uniform(1, 2, 200)
    found = discover(x, gamma(x).astype(dtype))
    assert found.status == "none" or (dtype, found.status) == (np.float32, "empirical")
    assert min([found.rmse, *(each.rmse for each in found.candidates)]) < 1e-4


@pytest.mark.parametrize("labels", [lambda x: j0(20 * x), lambda x: np.sin(1e9 * x)])
def test_it_says_when_no_formula_fits_and_shows_the_best_attempt(labels, monkeypatch):
    monkeypatch.setattr(discovery, "MOST_TURNS", 6)
    x = rng(0).uniform(-1, 1, 400)
    found = discover(x, labels(x))
    assert (found.formula, found.status, found.constants) == (None, "none", [])
    assert "no formula fits" in str(found)
    assert any(f"best attempt, {each.formula}," in found.message for each in found.candidates)
    assert found.model.blocks[0].mask.any()
    assert found.rmse < (1e-3 if labels(0) else 0.8)


def test_the_time_limit_holds_on_a_clock_of_steps(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(rules, "clock", lambda: next(ticks))
    x = rng(0).uniform(-1, 1, (300, 2))
    found = discover(x, j0(5 * x[:, 0] + x[:, 1] ** 3), time_limit=100)
    assert next(ticks) < 160  # the fallback's one fit is never cut short
    assert "in 100 s" in found.message
    assert found.model(x).isfinite().all()


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (np.ones((6, 2)), np.arange(6.0)),
        (np.zeros((5, 1)), np.zeros(5)),
        (np.eye(5, 9), rng(0).normal(size=5)),
        (np.repeat([[1.0, 1.0], [2.0, 2.0]], 5, 0), rng(0).normal(size=10)),
        (np.append(rng(0).uniform(size=29), 1e12), np.append(1e-90, rng(0).normal(size=29))),
        (1 + np.arange(8) * np.finfo(float).eps, np.arange(8) % 2),
    ],
)
def test_degenerate_tables_get_an_answer(x, y, monkeypatch):
    monkeypatch.setattr(discovery, "MOST_TURNS", 12)
    found = discover(x, y)
    assert (found.status == "exact") == (not np.any(y))
    assert math.isfinite(found.rmse)


def test_constant_labels_a_seed_and_a_library(monkeypatch):
    x = np.linspace(-1, 1, 50)
    before = torch.get_rng_state()
    assert discover(x, 0 * x + 3).formula == 3
    assert discover(x, np.tanh(x), lib=["exp", "sigmoid"]).formula.has(sympy.exp)
    monkeypatch.setitem(library.LIBRARY, "erf", None)
    kk.add_symbolic("erf", torch.erf, 2, sympy_fun=sympy.erf)
    assert discover(x, torch.erf(torch.tensor(2 * x))).formula == sympy.erf(2 * X)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 1), {}, "at least 5 rows"),
        ((50, 40), {}, "at most 32"),
        ((9, 1), {"sigma": np.ones(8)}, "one for each of the 9 rows"),
        ((9, 1), {"sigma": np.arange(9)}, "holds 0.0 in row 0"),
        ((9, 1), {"time_limit": 0}, "positive number of seconds"),
    ],
)
def test_limits(shape, options, message):
    with pytest.raises(ValueError, match=message):
        discover(np.ones(shape), np.ones(shape[0]), **options)


def test_optional_packages_load_only_when_used():
    code = (
        "import sys, torch; before = set(sys.modules); import kan_kernels; "
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "kan_kernels" in loaded.stdout
    assert not {"sympy", "matplotlib", "sklearn", "yaml", "pandas", "scipy"} & set(
        loaded.stdout.split()
    )
