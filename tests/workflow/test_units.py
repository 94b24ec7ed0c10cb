"""Skewed, stray, sparse and constant columns are ordinary data."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.datasets import load_digits

import kan_kernels as kk
from kan_kernels.data.measuring import measure_units
from tests.workflow.helpers import QUIET, each_network, model64, quick_fit, table, unexplained

ROWS = 600  # half of them are held out


def awkward_column(kind):
    """A column, and its effect on the labels."""
    draw = np.random.default_rng(1)
    normal, uniform, picked = draw.normal(size=ROWS), draw.uniform(-1, 1, ROWS), draw.random(ROWS)
    doses = draw.integers(-3, 3, ROWS)
    return {
        "long tail": (np.exp(3 * normal), normal / 2),
        "long tail downwards": (50 - np.exp(2.5 * normal), normal / 2),
        "two long tails": (np.sinh(3 * normal), np.tanh(normal)),
        "long tail and codes": (np.r_[-999, 1e30, np.exp(3 * normal[2:])], normal / 2),
        "doses": (10.0**doses, doses / 3),
        "missing code": (np.where(picked < 0.3, -9999, uniform), uniform * (picked >= 0.3)),
        "one huge value": (np.r_[1e30, uniform[1:]], uniform),
        "rare level": (1.0 * (picked < 0.03), 1.0 * (picked < 0.03)),
        "faint pixel": (np.r_[1 / 255, np.zeros(ROWS - 2), 1], 0),
    }[kind]


@each_network
@pytest.mark.parametrize(
    "kind",
    ["long tail", "long tail downwards", "two long tails", "long tail and codes", "doses",
     "missing code", "one huge value", "rare level", "faint pixel"],
)  # fmt: skip
def test_awkward_columns_are_learned_without_wild_answers(build, kind):
    (x, _), (column, effect) = table(ROWS), awkward_column(kind)
    x, y = np.c_[x[:, 0], column], np.cos(2 * x[:, 0]) + effect
    noise = 0.03 * np.random.default_rng(2).normal(size=300)
    model = quick_fit(build(2), x[:300], y[:300] + noise)
    assert unexplained(model, x[300:], y[300:]) < 0.05
    between = np.c_[np.zeros(999), np.linspace(column.min(), column.max(), 999)]
    assert np.abs(model.predict(between) - y.mean()).max() < 2 * np.ptp(y)


@pytest.mark.parametrize(
    "column",
    [
        np.full(50, 2024),
        np.random.default_rng(0).dirichlet(np.ones(5), 50).sum(1),
        np.random.default_rng(0).dirichlet(np.ones(5), 50).astype("f4").sum(1),
        (np.arange(50) + 0.1) - np.arange(50) - 0.1,
    ],
    ids=["exactly", "in float64", "in float32", "zero"],
)
def test_a_constant_column_is_ignored(column):
    units = measure_units(torch.tensor(column[:, None]).double())
    assert not units.apply(torch.tensor([[-1e9], [0], [1.5], [1e9]]).double()).any()


@pytest.mark.parametrize(
    "column",
    [
        1.6e-19 * torch.rand(50, dtype=torch.float64),
        1e200 * torch.rand(50, dtype=torch.float64),
        1.7e9 + 0.01 * torch.rand(50, dtype=torch.float64),
        1.6e7 + torch.arange(50.0) % 3,
        3e4 + torch.randn(4000),
    ],
    ids=["charges", "huge", "timestamps", "counts", "dense float32"],
)
def test_small_real_variation_is_kept(column):
    units = measure_units(column[:, None])
    assert units.warp is None
    assert 0.5 < units.apply(column[:, None]).std() < 1.1


@given(
    arrays(
        np.float32,
        st.tuples(st.integers(1, 60), st.just(2)),
        elements=st.floats(-(2.0**100), 2.0**100, width=32),
    )
)
@settings(max_examples=100)
def test_units_keep_the_order_and_bound_the_values(x):
    x = torch.tensor(x)
    units = measure_units(x, torch.arange(len(x))[:, None].double().sin())
    values = units.apply(x.sort(0).values.double())
    assert (values.diff(dim=0) >= 0).all()
    assert values.abs().max() < 3.1


@each_network
def test_a_constant_column_has_no_effect_until_a_fit_sees_it_vary(build):
    x, y = table(200)
    held = x * [1, 0] + [0, 7]
    model = quick_fit(build(2), held, np.cos(2 * x[:, 0]))
    assert torch.equal(model(held + [0, 100]), model(held))
    x = x * [1, 0.01] + [0, 7]
    assert unexplained(quick_fit(model, x, y, opt="Adam", lr=0.03, steps=1200), x, y) < 0.02


@pytest.mark.parametrize(
    "law", [lambda x: 3 * x[:, 0] - x[:, 1], lambda x: x[:, 0] * x[:, 1]], ids=["sum", "product"]
)
def test_exact_polynomials_of_skewed_columns_stay_exact(law):
    x = np.exp(4 * table(500)[0])
    model = model64([2, [1, 1], 1], 3)
    model.fit(x[:400], law(x[:400]), restarts=2, **QUIET)
    assert unexplained(model, x[400:], law(x[400:])) < 1e-10
    assert model.fit_count == 1


@pytest.mark.parametrize("seed", [1, 3])
def test_a_mildly_skewed_column_with_one_far_row_gives_no_wild_answer(seed):
    draw = np.random.default_rng(seed)
    x = draw.exponential(size=(400, 1)) + 1e-3
    y = np.log(x[:, 0]) + 0.3 * draw.normal(size=400)
    model, inside = kk.KAN([1, 1], grid=10, seed=0), np.geomspace(x.min(0), x.max(0), 500)
    model.fit(x, y, **QUIET)
    assert np.abs(model.predict(inside).ravel() - np.log(inside[:, 0])).max() < 0.6 * y.std()


def test_editing_a_model_keeps_its_warp():
    x, y = table(200)
    x = np.c_[np.zeros(200), x[:, 0], np.exp(8 * x[:, 1])]
    model = quick_fit(model64([3, 1]), x, y)
    block, expected = model.blocks[0], model(x)
    assert block.input_warp.compressed.tolist() == [False, False, True]
    edges = sum(block.edge_values(i, torch.tensor(x[:, i])) for i in range(3))
    torch.testing.assert_close(edges + block.offset + block.gain * block.splines.bias, expected)
    torch.testing.assert_close(block.denormalise(block.normalise(torch.tensor(x))).numpy(), x)
    model.sample = None
    torch.testing.assert_close(model.prune_input(active_inputs=[1, 2]).refine(10)(x), expected)


@pytest.mark.parametrize("kind", [kk.KAN, kk.FastKAN, kk.RBFN])
def test_digits(kind):
    x, y = load_digits(return_X_y=True)
    model = kind([64, 60 if kind is kk.RBFN else 12, 10], seed=0)
    model.fit(x[::2], y[::2], **({} if kind is kk.RBFN else {"opt": "Adam", "steps": 120}), **QUIET)
    assert F.cross_entropy(model(x[1::2]), torch.tensor(y[1::2])) < 0.25


@pytest.mark.parametrize("hidden", [[32] * 2, [48] * 4], ids=len)
def test_a_new_deep_mrbfn_responds_to_inputs_of_any_usual_size(hidden):
    model, uniform = kk.MRBFN([400, *hidden, 5], seed=1), torch.rand(100, 400)
    for x in (uniform, uniform * (uniform > 0.85), torch.randn(100, 400)):
        assert model(x).std(0).mean() > 1e-3


def test_centres_spread_out_on_a_column_that_was_constant():
    x, y = table(200)
    model = kk.RBFN([2, 12, 1], seed=0)
    model.fit(x * [1, 0], y)
    before = model.layers[0].centres.detach().clone()
    model.fit(x, y, opt="Adam", steps=1, lr=1e-6, **QUIET)
    torch.testing.assert_close(model.layers[0].centres[:, 0], before[:, 0], atol=1e-4, rtol=0)
    assert model.layers[0].centres[:, 1].std() > 0.5
