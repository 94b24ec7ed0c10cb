import pandas as pd
import pytest
import sympy
import torch
from matplotlib import pyplot

import kan_kernels as kk
from kan_kernels import hypothesis
from kan_kernels.symbolic.structure import find_tree
from tests.workflow.helpers import QUIET

SYMBOLS = sympy.symbols("a b c d e f")


def points(columns=6):
    generator = torch.Generator().manual_seed(0)
    return 0.5 + torch.rand(200, columns, generator=generator, dtype=torch.float64)


def function(text):
    apply = sympy.lambdify(SYMBOLS, sympy.sympify(text), [vars(torch)])
    return lambda x: apply(*x.T)


def written(tree):
    inner = " ".join(map(written, tree.parts))
    return f"{tree.kind}({inner})" if tree.parts else str(SYMBOLS[tree.columns[0]])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("a*b + c*d + e*f", "sum(separable(a b) separable(c d) separable(e f))"),
        ("(a + d)*(b + e**2)", "product(separable(a d) separable(b e))"),
        ("sin(a + b + c*d)", "separable(a b separable(c d))"),
        ("a*b + b*c + c*a + d", "sum((a b c) d)"),
        ("a**b + b + c", "sum((a b) c)"),
        ("sqrt((a*b + c)**2 + d)", "separable(separable(separable(a b) c) d)"),
        ("exp(c)", "c"),
    ],
)
def test_the_tree_is_the_formulas_in_any_units(formula, expected):
    f, units = function(formula), torch.logspace(-4, 6, 6, dtype=torch.float64)
    assert written(find_tree(f, points(), 1e-3, 1e-2)) == expected
    scaled = find_tree(lambda x: 1e-9 * f(x / units), points() * units, 1e-3, 1e-2)
    assert written(scaled) == expected


def test_each_test_accepts_the_true_groups_only():
    x, right, wrong = points(), [[0, 1], [2, 3]], [[0, 2], [1, 3]]
    product = function("(a + b)*(c + d)")
    assert hypothesis.detect_separability(product, x, "mul")["groups"] == [*right, [4], [5]]
    assert hypothesis.detect_separability(product, x)["groups"] == [[0, 1, 2, 3], [4], [5]]
    wrapped = function("tanh((a + b)*(c + d)/4)")
    for groups in (right, wrong):
        assert hypothesis.test_separability(product, x, groups, "mul") is (groups is right)
        assert hypothesis.test_general_separability(wrapped, x, groups) is (groups is right)
        assert hypothesis.test_symmetry(wrapped, x, groups[0]) is (groups is right)
    assert not hypothesis.test_separability(wrapped, x, right, "mul")
    nearly = function(
        "sin((a + b)*(c + d)*(e + f))"
    )  # a product on the many rows where it is small
    assert not hypothesis.test_separability(nearly, 2 * x - 2, right, "mul")
    a, b = SYMBOLS[:2]
    assert hypothesis.test_symmetry_var(wrapped, x, SYMBOLS, a + b).min() > 1 - 1e-12
    assert hypothesis.test_symmetry_var(wrapped, x, SYMBOLS, a / b).median() < 0.5


def test_a_fitted_kan_shows_its_datas_structure_under_its_names():
    x = points(3)
    frame, model = pd.DataFrame(x.numpy(), columns=["$p", "q", "r"]), kk.KAN([3, 2, 1], 5, 4, 0)
    model.double().fit(frame, torch.exp(x[:, 0] * x[:, 2]) + 3 * x[:, 1] ** 2, **QUIET)
    found = hypothesis.detect_separability(model, frame[["r", "q", "$p"]])
    assert found["groups"] == [[0, 2], [1]]
    for style in ("tree", "box"):
        texts = [
            text.get_text()
            for text in model.tree(style=style, sym_th=1e-2, sep_th=0.1).axes[0].texts
        ]
        assert texts == [r"\$p", "r", "f(+)", "q", "+"]
    pyplot.close("all")


def test_bad_input_is_named():
    f, x = function("a*b"), points()
    for groups in ([[0, 1], [1]], [[6]], []):
        with pytest.raises(ValueError, match="different columns"):
            hypothesis.test_separability(f, x, groups)
    with pytest.raises(ValueError, match="mode"):
        hypothesis.detect_separability(f, x, "sum")
    with pytest.raises(ValueError, match="no finite gradient"):
        hypothesis.detect_separability(function("sqrt(a - 5)"), x)
    with pytest.raises(ValueError, match="constant"):
        hypothesis.plot_tree(lambda x: 0 * x[:, 0], x)
