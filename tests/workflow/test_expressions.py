"""The search's own formulas, against SymPy; and its test for a misfit, against known truths."""

import numpy as np
import pytest
import sympy
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import kan_kernels as kk
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.algebra import tidy, with_completed_squares
from kan_kernels.symbolic.compiling import compile_formula
from kan_kernels.symbolic.conversion import from_sympy, to_sympy
from kan_kernels.symbolic.evaluation import FUNCTIONS, Points, Program, evaluate
from kan_kernels.symbolic.search.noise import SIGNIFICANT, MisfitTest

SYMBOLS = sympy.symbols("x y z")
# The first two columns are positive, and the last has both signs.
POINTS = Points(np.random.default_rng(0).uniform([0.5, 0.5, -2], [2, 2, 2], (20, 3)).T)

numbers = st.builds(ex.number, st.sampled_from([-2.7, -1, -0.4, 0.3, 1, 1.9]), st.booleans())
formulas = st.recursive(
    st.builds(ex.mul, numbers, st.builds(ex.variable, st.integers(0, 2))),
    lambda parts: st.one_of(
        st.builds(ex.add, parts, parts | numbers),
        st.builds(ex.mul, parts, parts),
        st.builds(ex.power, parts, st.sampled_from([-2, -1, -0.5, 0.5, 2, 3]), st.booleans()),
        st.builds(ex.call, st.sampled_from(["sin", "cos", "exp", "log", "tanh", "Abs"]), parts),
    ),
    max_leaves=6,
)


def by_sympy(expression):
    with np.errstate(all="ignore"):
        return sympy.lambdify(SYMBOLS, expression)(*POINTS.x) + np.zeros(20)


@settings(max_examples=100, derandomize=True)
@given(formulas)
def test_tidying_keeps_the_function(formula):
    values = evaluate(formula, POINTS)
    assume(np.abs(values).max() < 1e4)
    for each in (formula, ex.with_free_coefficients(formula)):
        tidied = tidy(each, {0, 1})
        np.testing.assert_allclose(evaluate(tidied, POINTS), values, rtol=1e-8, atol=1e-8)
    np.testing.assert_allclose(by_sympy(to_sympy(tidied, SYMBOLS)), values, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_jacobian_is_sympys(name):
    x, y, z = SYMBOLS
    values = [1.3, 0.7, 0.1, 0.2, 1.1, -0.6]

    def law(a, b, c, d, e, f):
        return a * x**b * getattr(sympy, name)(c * z + d * y + sympy.S.Half / 2) + (y + e) ** f

    program = Program(from_sympy(law(*values), SYMBOLS), POINTS)
    jacobian = program.jacobian(program.start, np.ones(20))[1]
    assert sorted(slot.value for slot in program.slots) == sorted(values)
    for slot, row in zip(program.slots, jacobian, strict=True):
        index = values.index(slot.value)
        nudged = (
            [v + sign * 1e-6 * (i == index) for i, v in enumerate(values)] for sign in (1, -1)
        )
        above, below = (by_sympy(law(*each)) for each in nudged)
        scale = slot.value if slot.is_logarithmic else 1
        np.testing.assert_allclose(row, (above - below) / 2e-6 * scale, rtol=1e-6, atol=1e-7)


def test_squares_are_completed():
    x, y, z = SYMBOLS
    expanded = from_sympy(sympy.expand(z * (2 * x - 6 * y) ** 2) + 5, SYMBOLS)
    completed = with_completed_squares(tidy(expanded))
    assert any(factor.inner and factor.exponent == 2 for factor in ex.all_factors(completed))
    np.testing.assert_allclose(evaluate(completed, POINTS), evaluate(expanded, POINTS))


@pytest.mark.parametrize(
    "text",
    [
        "x + sin(x) + x**2 + exp(x)",
        "x**y + 2**x",
        "(z - 3)**7*y*cos(x*y) + 1",
        "sin(z)**2/sqrt(x + 0.3*y) + x**1.7",
        "y",
        "3",
    ],
)
def test_any_formula_compiles_to_a_network(text):
    formula = from_sympy(sympy.sympify(text), SYMBOLS)
    model = compile_formula(formula, 3, lambda *a, **k: kk.KAN(*a, **k, dtype=torch.float64))
    outputs = model(POINTS.x.T).detach()[:, 0]
    np.testing.assert_allclose(outputs, by_sympy(sympy.sympify(text)), rtol=1e-12)


@pytest.mark.parametrize("rows", [6, 12, 50, 1000])
def test_noise_is_seldom_taken_for_a_misfit_at_any_number_of_rows(rows):
    random = np.random.default_rng(rows)
    points = Points(random.uniform(size=(2, rows)))
    test, formula = MisfitTest(points.x), ex.add(ex.variable(0), ex.variable(1))
    evidence = [test(random.normal(size=rows), formula, points).evidence for _ in range(300)]
    assert sum(each > SIGNIFICANT for each in evidence) <= 1
    if rows >= 50:
        misfit = test(np.sin(3 * points.x[0] - 2 * points.x[1]), formula, points)
        assert misfit.evidence > SIGNIFICANT and misfit.share > 0.9
