import pickle

import numpy as np
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kan_kernels as kk
from kan_kernels.layers import library
from kan_kernels.symbolic.curves import fit_curves
from tests.workflow.helpers import QUIET, dataset, fitted_exp_sin, model64, same_state, state

ARGUMENTS = {  # a and b that keep x in [-1, 2] inside the domain
    "real": (-2.5, 1.0),
    "positive": (-0.7, 2.0),
    "nonzero": (1.0, 1.2),
    "unit": (0.6, -0.3),
    "branch": (0.9, -0.4),
}
X, Y = sympy.symbols("x_1 x_2")


def one_edge(f, ranges=(-1, 1), grid=20, dtype=torch.float64):
    data, model = dataset(f, 1, ranges=ranges), kk.KAN([1, 1], grid, seed=0, dtype=dtype)
    model.fit(data, **QUIET)
    return model, data


def evaluated(found, x):
    formulas, variables = found
    function = sympy.lambdify(variables, formulas, dummify=True)
    return torch.tensor(np.stack([np.broadcast_to(v, len(x)) for v in function(*x.numpy().T)], 1))


@pytest.mark.parametrize("name", sorted(library.BUILT_IN_NAMES - {"0"}))
def test_every_function_is_fitted_and_written(name):
    function = library.LIBRARY[name]
    x, (a, b) = torch.linspace(-1, 2, 200).double(), ARGUMENTS[function.domain]
    y = 2 * function.apply(a * x + b) - 1
    ((curve,),) = fit_curves(x[None], y[None], [function])
    model = model64([1, 1])
    model.blocks[0].set_edge(0, 0, (function, curve.affine))
    torch.testing.assert_close(model(x[:, None])[:, 0], y, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(
        evaluated(model.symbolic_formula(x=x), x[:, None]), model(x[:, None])
    )


def test_the_library_holds_pykans():
    from kan.utils import SYMBOLIC_LIB

    x = torch.linspace(0.1, 0.9, 5).double()
    for name, (function, _, complexity, _) in SYMBOLIC_LIB.items():
        torch.testing.assert_close(library.find_function(name).apply(x), function(x))
        assert library.find_function(name).complexity == complexity


@pytest.mark.parametrize(
    ("f", "ranges", "name"),
    [
        (lambda x: torch.sin(3 * x) + 0.07 * torch.sin(19 * x), (-1, 1), "sin"),
        (lambda x: torch.sin(20 * x), (-1, 1), "sin"),
        (lambda x: 3 * x + 1, (-1, 1), "x"),
        (lambda x: (x - 2010) ** 2, (2000, 2024), "x^2"),
        (lambda x: 1e-6 * torch.log(x), (1e4, 1e6), "log"),
        (lambda x: 0 * x + 5, (-1, 1), "0"),
    ],
)
def test_the_right_function_ranks_first(f, ranges, name):
    model, _ = one_edge(f, ranges, 40)
    before = state(model)
    best, _, r2, _ = model.suggest_symbolic(0, 0, 0)
    assert (best, r2 > 0.99) == (name, True)
    assert same_state(model, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_last_forward_pass_has_no_say(dtype):
    model, data = one_edge(lambda x: torch.sin(3 * x), dtype=dtype)
    model(0.1 * data["train_input"])
    model.auto_symbolic()
    model.fit(data, **QUIET)
    assert model.symbolic_formula() == ([sympy.sin(3 * X)], [X])


@pytest.mark.parametrize("name", ["log", "sqrt", "arcsin", "x^1.5"])
def test_domains_are_respected(name):
    model, data = one_edge(torch.tanh, (-2, 2))
    before = state(model)
    with pytest.raises(ValueError, match=r"edge \(0, 0, 0\) is .* not defined"):
        model.fix_symbolic(0, 0, 0, name, fit_params_bool=False)
    assert same_state(model, before)
    model.fix_symbolic(0, 0, 0, name)
    assert model(data["train_input"]).isfinite().all()
    model.fit(data, steps=10, **QUIET)
    assert model(data["train_input"]).isfinite().all()
    with pytest.raises(ValueError, match=r"edge \(0, 0, 0\)"):
        model.fit(1e6 * data["train_input"], data["train_label"], **QUIET)


def test_splines_are_named_and_fixed_edges_train_beside_them(tmp_path):
    model, data = fitted_exp_sin()
    x, spline_outputs = data["test_input"], model(data["test_input"])
    assert model.fix_symbolic(0, 1, 0, "x^2") > 0.9999
    with pytest.raises(ValueError, match=r"\(0, 0, 0\), \(1, 0, 0\)"):
        model.symbolic_formula()
    model.save(tmp_path / "model")
    for twin in (kk.KAN.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))
        twin.unfix_symbolic(0, 1, 0)
        assert torch.equal(twin(x), spline_outputs)
    model.blocks[0].symbolic.affine.data[0, 1] += 0.1
    assert model.prune().refine(30).fit(data, **QUIET)["test_loss"][-1] < 1e-4
    assert model.fit(data, opt="LBFGS", steps=3, **QUIET)["test_loss"][-1] < 1e-2


def test_the_formula_is_in_the_users_names_and_units():
    import pandas as pd

    frame = pd.DataFrame(np.random.default_rng(0).uniform([20, 1e3], [80, 9e3], (200, 2)))
    frame.columns = ["age, in years", "__import__('os')"]
    labels = 250 * frame.iloc[:, 0] ** 2 + 0.37 * frame.iloc[:, 1] + 1234
    model = model64([2, 1])
    model.fit(frame, labels, **QUIET)
    model.auto_symbolic()
    model.fit(frame, labels, **QUIET)
    (formula,), (age, other) = found = model.symbolic_formula()
    assert [age.name, other.name] == list(frame.columns)
    assert formula == 250 * age**2 + 0.37 * other + 1234
    assert found.rmse < 1e-8


def test_the_users_own_normalisation_is_undone():
    model, data = one_edge(lambda x: torch.exp(2 * x + 1))
    model.auto_symbolic()
    model.fit(data, **QUIET)
    found = model.symbolic_formula(["t"], ([1.0], [4.0]), ([5.0], [3.0]))
    t = torch.linspace(-3, 5, 9).double()[:, None]
    torch.testing.assert_close(evaluated(found, t), 3 * torch.exp(2 * (t - 1) / 4 + 1) + 5)


@pytest.mark.parametrize(
    ("frequency", "noise", "snaps"), [(3.1416, 0, False), (3.1416, 0.05, True), (3.05, 0.05, False)]
)
def test_constants_snap_only_where_the_error_allows(frequency, noise, snaps):
    model, data = one_edge(lambda x: torch.sin(frequency * x) + noise * torch.randn_like(x))
    model.fix_symbolic(0, 0, 0, "sin")
    error = model.fit(data, **QUIET)["train_loss"][-1]
    found, x = model.symbolic_formula(), data["train_input"]
    assert found[0][0].has(sympy.pi) == snaps
    misses = evaluated(found, x) - data["train_label"]
    assert found.rmse == pytest.approx(float(misses.square().mean().sqrt()), abs=1e-13)
    assert found.rmse < 1.03 * error + 1e-13
    torch.testing.assert_close(evaluated(model.symbolic_formula(snap=False), x), model(x))


@settings(max_examples=5)
@given(st.integers(0, 999))
def test_the_formula_equals_the_model(seed):
    model = model64([2, [1, 1], 2], seed=seed, noise_scale=3)
    x, generator = dataset(lambda x: x, 2, 50, seed)["train_input"], np.random.default_rng(seed)
    for block in model.blocks:
        for i, j in block.mask.nonzero().tolist():
            name = generator.choice(["0", "x", "x^2", "sin", "cos", "exp", "abs", "gaussian"])
            block.set_edge(i, j, (library.LIBRARY[name], torch.tensor(generator.uniform(-1, 1, 4))))
    found = model.symbolic_formula(x=x)
    torch.testing.assert_close(evaluated(found, x), model(x), rtol=1e-10, atol=1e-10)
    assert found.deviation < 1e-10
    assert found.rmse is None


def test_a_users_own_function(monkeypatch):
    monkeypatch.setitem(library.LIBRARY, "erf", None)
    kk.add_symbolic("erf", torch.erf, 2, sympy_fun=sympy.erf)
    model, data = one_edge(lambda x: torch.erf(2 * x))
    model.auto_symbolic()
    model.fit(data, **QUIET)
    assert model.symbolic_formula()[0] == [sympy.erf(2 * X)]
    with pytest.raises(ValueError, match="built-in"):
        kk.add_symbolic("sin", torch.cos)
    with pytest.raises(ValueError, match="no symbolic function 'sine'"):
        model.fix_symbolic(0, 0, 0, "sine")


def test_a_poor_match_stays_a_spline():
    model, _ = one_edge(lambda x: torch.sin(9 * x * x) * x)
    model.auto_symbolic(r2_threshold=0.99)
    assert not model.blocks[0].symbolic.edges


def test_float32_refuses_a_formula_that_it_cannot_hold():
    t, model = np.linspace(0, 1000, 100), kk.KAN([1, 1], 10, seed=0)
    model.fit(t + 1.7e9, np.sin(t / 200), **QUIET)
    with pytest.raises(ValueError, match=r"model.double\(\)"):
        model.auto_symbolic()
    assert model.double().fix_symbolic(0, 0, 0, "sin") > 0.9999


def test_ex_round_keeps_the_digits_of_small_constants():
    assert kk.ex_round(1.23456 * X + 6.674e-11 * Y + 0.01234, 2) == 1.23 * X + 6.7e-11 * Y + 0.012


@pytest.mark.parametrize(
    ("law", "formula"),
    [
        (lambda x: 1 / x[:, 0] + x[:, 1] ** 2, 1 / X + Y**2),
        (lambda x: np.log(x[:, 0]) + 2 / x[:, 1] ** 2, sympy.log(X) + 2 / Y**2),
    ],
)
def test_the_labels_show_what_a_coarse_grid_misses(law, formula):
    x, model = np.random.default_rng(0).uniform(0.1, 10, (1000, 2)), model64([2, 1], grid=5)
    model.fit(x, law(x), **QUIET)
    model.auto_symbolic()
    model.fit(x, law(x), **QUIET)
    assert model.symbolic_formula()[0] == [formula]


def test_edges_fitted_together_get_the_curves_that_they_would_alone():
    x = torch.stack([torch.linspace(-1, 2, 90), torch.linspace(30, 80, 90)]).double()
    y = torch.stack([(2 * x[0]).sin(), (x[1] - 20).log()])
    functions = [library.LIBRARY[name] for name in ("sin", "log", "x^2")]
    best = [min(curves, key=lambda curve: curve.misfit) for curves in fit_curves(x, y, functions)]
    assert [curve.function.name for curve in best] == ["sin", "log"]
    assert max(curve.misfit for curve in best) < 1e-12


def test_a_wave_does_not_alias_an_input_with_few_values():
    x = torch.tensor([3.0, 4, 5, 6, 8]).repeat(20)
    ((curve,),) = fit_curves(x[None], (17.3 * x[None]).sin(), [library.LIBRARY["sin"]])
    assert abs(curve.affine[0]) <= torch.pi and curve.r2 > 0.999
