import numpy as np
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kan_kernels as kk
from tests.workflow.helpers import QUIET, dataset, held_out_rmse

SYMBOLS = a, b, c = sympy.symbols("a b c")
X = np.random.default_rng(0).uniform(0.5, 1.5, (50, 3))


def combined(parts):
    """Formulas that are defined everywhere, if their parts are."""
    unary = [sympy.sin, sympy.atan, lambda u: sympy.log(2 + sympy.cos(u)), lambda u: u**2]
    binary = [sympy.Add, sympy.Mul, lambda u, v: u - 0.3 * v, lambda u, v: u / (1 + v**2)]
    return st.builds(lambda f, u: f(u), st.sampled_from(unary), parts) | st.builds(
        lambda f, u, v: f(u, v), st.sampled_from(binary), parts, parts
    )


LEAVES = [a, b, c, sympy.pi, a**b, b**-7, c**0.3, sympy.sqrt(a), sympy.exp(-c)]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.recursive(st.sampled_from(LEAVES), combined, max_leaves=6))
def test_the_model_computes_the_formula(formula):
    model = kk.kanpiler(SYMBOLS, formula, dtype=torch.float64)
    expected = np.broadcast_to(sympy.lambdify(SYMBOLS, formula)(*X.T), len(X))
    np.testing.assert_allclose(model.predict(X)[:, 0], expected, rtol=1e-9, atol=1e-9)


def test_a_fit_tunes_the_numbers_and_then_splines_learn_the_rest():
    def law(x):
        return 2.5 * x[:, 0] * (0.02 * x[:, 1]).exp()

    ranges = [[1, 5], [20, 80]]
    model = kk.kanpiler([a, b], 2 * a * sympy.exp(b / 40), grid=10, dtype=torch.float64, seed=0)
    model.fit(data := dataset(law, 2, ranges=ranges), **QUIET)
    assert held_out_rmse(model, data) < 1e-6
    found = model.symbolic_formula(verbose=False)[0][0]
    assert float(found.subs({a: 2, b: 50})) == pytest.approx(5 * np.e)

    data = dataset(lambda x: law(x) * (1 + 0.1 * (2 * x[:, 0]).sin()), 2, ranges=ranges)
    model.fit(data, **QUIET)
    before = held_out_rmse(model, data)
    model.perturb(0, "minimal")
    model.fit(data, **QUIET)
    assert held_out_rmse(model, data) < before / 30


@pytest.mark.parametrize(
    ("formula", "message"),
    [(sympy.erf(a), "erf"), (sympy.I * a, "holds I"), (a * c, "not among"), ("a", "SymPy")],
)
def test_what_no_edge_computes_is_refused(formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kk.kanpiler([a, b], formula)
