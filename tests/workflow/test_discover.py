import itertools
import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sympy
import torch
from scipy.special import j0

import kan_kernels as kk
from kan_kernels.symbolic.algebra import from_sympy
from kan_kernels.symbolic.compiling import compile_tree
from kan_kernels.symbolic.search import discovery, pool, stages

SYMBOLS = sympy.symbols("x_1:5")


def points(formula, low, high, rows=400, columns=None):
    formula = sympy.sympify(formula)
    columns = columns or len(formula.free_symbols)
    x = np.random.default_rng(0).uniform(low, high, (rows, columns))
    return x, sympy.lambdify(SYMBOLS[:columns], formula)(*x.T)


def discover(x, y, **options):
    return kk.discover(x, y, 0, **{"time_limit": math.inf, "progress": False} | options)


@pytest.mark.parametrize(
    ("formula", "low", "high"),
    [
        ("exp(sin(pi*x_1) + x_2**2)", -1, 1),
        ("x_1*x_2/(4*pi*x_3**2)", 1, 5),
        ("x_1/(x_2**2 + 1)", -2, 2),
        ("sqrt(x_1**2 + x_2**2)", -1, 1),
        ("sin(3*x_1)/x_1", 0.2, 4),
        ("x_1*tanh(x_2*x_3)", 0.2, 2),
        ("x_2 + log(x_1**2 + 1)", -2, 2),
        ("1.7*x_1**2.3", 1, 9),
        ("(x_1 + x_2)**2/(x_3 + x_4)", 1, 5),
    ],
)
def test_formulas_are_recovered_and_the_model_computes_them(formula, low, high):
    x, y = points(formula, low, high)
    found = discover(x, y)
    assert found.formula == sympy.sympify(formula)
    wider, expected = points(formula, low, 2 * high)
    np.testing.assert_allclose(found.model(wider).detach()[:, 0], expected, rtol=1e-9)
    assert found.rmse < 1e-12


def test_noise_leaves_the_structure_and_there_are_runners_up():
    x, y = points("exp(sin(pi*x_1) + x_2**2)", -1, 1, 1000)
    found = discover(x, y + 0.05 * np.random.default_rng(1).normal(size=1000))
    assert found.formula == sympy.sympify("exp(sin(pi*x_1) + x_2**2)")
    assert found.rmse == pytest.approx(0.05, rel=0.15)
    sizes = [candidate.size for candidate in found.candidates]
    assert sizes and sizes == sorted(sizes)


def test_a_table_as_users_bring_it(tmp_path, capsys):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"mass (kg)": random.uniform(1e22, 1e24, 200), "year": 2024})
    frame = frame.assign(r=random.integers(10**6, 10**7, 200), junk=random.normal(size=200))
    labels = (6.674e-11 * frame["mass (kg)"] / frame["r"] ** 2).astype("float32")
    found = discover(frame, labels, progress=True)
    mass, _, r, _ = found.variables
    assert found.formula == 6.674e-11 * mass / r**2
    assert "mass (kg)" in capsys.readouterr().out
    found.model.save(tmp_path / "model")
    assert torch.equal(kk.KAN.load(tmp_path / "model")(frame), found.model(frame))
    assert found.model.symbolic_formula().deviation < 1e-9


@pytest.mark.parametrize("labels", [lambda x: j0(20 * x), lambda x: np.sin(1e9 * x)])
def test_it_says_when_no_formula_fits(labels, monkeypatch):
    monkeypatch.setattr(stages, "_LAST_ROUNDS", 0)
    x = np.random.default_rng(0).uniform(-1, 1, 400)
    found = discover(x, labels(x))
    assert found.formula is None
    assert "no formula fits" in str(found)
    assert found.model.blocks[0].mask.any()
    assert found.rmse < (1e-3 if labels(0) else 0.8)


def test_the_time_limit_holds_on_a_clock_of_steps(monkeypatch):
    ticks = itertools.count()

    class Clock:
        monotonic = staticmethod(lambda: next(ticks))

    monkeypatch.setattr(discovery, "time", Clock)
    monkeypatch.setattr(pool, "time", Clock)
    x = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    found = discover(x, j0(5 * x[:, 0] + x[:, 1] ** 3), time_limit=100)
    assert next(ticks) < 110
    assert "in 100 s" in found.message
    assert found.model(x).isfinite().all()


def test_constant_labels_a_seed_and_a_library():
    x = np.linspace(-1, 1, 50)
    before = torch.get_rng_state()
    assert discover(x, 0 * x + 3).formula == 3
    assert discover(x, np.tanh(x), lib=["exp", "sigmoid"]).formula.has(sympy.exp)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("shape", "outputs", "message"),
    [((5, 1), 1, "at least 20 rows"), ((50, 40), 1, "at most 32"), ((50, 2), 2, "one label")],
)
def test_limits(shape, outputs, message):
    with pytest.raises(ValueError, match=message):
        discover(np.ones(shape), np.ones((shape[0], outputs)))


@pytest.mark.parametrize(
    "formula",
    [
        "x_1 + sin(x_1) + x_1**2 + exp(x_1)",
        "x_1**x_2 + 2**x_1",
        "(x_1 - 3)**7*x_2*cos(x_1*x_2) + 1",
        "x_2",
    ],
)
def test_any_expression_compiles_to_a_network(formula):
    x, y = points(formula, 0.5, 2, 20, columns=2)
    tree = from_sympy(sympy.sympify(formula), SYMBOLS)
    model = compile_tree(tree, 2, lambda *a, **k: kk.KAN(*a, **k, dtype=torch.float64))
    np.testing.assert_allclose(model(x).detach()[:, 0], y, rtol=1e-12)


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
