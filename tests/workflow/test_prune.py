import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kan_kernels import KAN
from kan_kernels.layers.library import LIBRARY
from tests.workflow.helpers import (
    QUIET,
    dataset,
    exp_sin,
    fitted_exp_sin,
    held_out_rmse,
    model64,
    same_state,
    state,
)


@pytest.mark.parametrize("lamb", [1e-3, 1e-2])
def test_sparsity_finds_the_structure(lamb):
    data, model = dataset(exp_sin, 2, 500), model64([2, 5, 1])
    model.fit(data, lamb=lamb, **QUIET)
    before = state(model)
    pruned = model.prune()
    assert pruned.width_in == [2, 1, 1]
    assert held_out_rmse(pruned, data) < 1.1 * held_out_rmse(model, data) < 0.03
    assert same_state(model, before)


def test_two_hidden_levels():
    def f(x):
        return (x[:, :2].square().sum(1).sin() + x[:, 2:].square().sum(1).sin()).exp()

    data, model = dataset(f, 4, 1000), model64([4, 4, 2, 1])
    model.fit(data, lamb=1e-3, **QUIET)
    pruned = model.prune().refine(20)
    assert pruned.width_in == [4, 2, 1, 1]
    assert pruned.fit(data, **QUIET)["test_loss"][-1] < 1e-4


@pytest.mark.parametrize("options", [{"opt": "LBFGS", "steps": 8}, {"opt": "Adam", "steps": 300}])
def test_the_penalty_silences_useless_inputs_under_gradient_descent(options):
    x = torch.rand(150, 4).double()
    y, scores = torch.sin(3 * x[:, 0]) + 0.1 * torch.randn(150), []
    for lamb in (0, 0.03):
        model = model64([4, 1])
        model.fit(x, y, lamb=lamb, **options, **QUIET)
        scores.append(model.feature_score[1:].max())
    assert scores[1] < 0.02 < scores[0]


def test_a_penalty_that_kills_every_edge_leaves_the_mean():
    data, model = dataset(exp_sin, 2), KAN([2, [1, 1], 1], seed=0)
    model.fit(data, lamb=10, restarts=1, **QUIET)
    assert held_out_rmse(model, data) == pytest.approx(float(data["test_label"].std()), rel=0.1)


def test_scores_are_shares_of_the_spread():
    data = dataset(lambda x: 3 * x[:, 0] + 4 * x[:, 2] + 100, 3, 2000)
    model = model64([3, 1])
    model.fit(data, **QUIET)
    assert model.feature_score.tolist() == pytest.approx([0.6, 0, 0.8], abs=0.02)
    assert model.edge_scores[0].shape == (1, 3)
    model(0.1 * data["train_input"][:, [1, 1, 1]] ** 2)  # the last forward pass has no say
    smaller = model.prune_input()
    assert (smaller.input_id, model.input_id) == ([0, 2], [0, 1, 2])
    assert held_out_rmse(smaller, data) < 1e-6
    assert smaller.prune_input(active_inputs=[2]).feature_score.tolist() == pytest.approx([0, 0, 1])


def test_a_flag_that_only_splits_a_hidden_node_is_not_important():
    x = torch.rand(400, 2).double()
    x[:, 1] = x[:, 1].round()
    model, edges = (
        model64([2, 1, 1]),
        [(0, 0, 0, "x", 1), (0, 1, 0, "x", 8 * torch.pi), (1, 0, 0, "sin", 1)],
    )
    for level, i, j, name, c in edges:
        affine = torch.tensor([1, 0, c, 0], dtype=torch.float64)
        model.blocks[level].set_edge(i, j, (LIBRARY[name], affine))
    assert model.attribute(x).features.tolist() == pytest.approx([1, 0], abs=0.1)


def test_a_constant_node_moves_into_a_bias():
    model, x = model64([2, 3, 1]), torch.rand(100, 2).double()
    splines = model.blocks[0].splines
    with torch.no_grad():
        splines.coefficients[..., 1], splines.base_weight[:, 1] = 2.0, 0
    pruned = model.prune(1e-6, 1e-6, x)
    assert pruned.width_in == [2, 2, 1]
    torch.testing.assert_close(pruned(x), model(x))


@settings(max_examples=15)
@given(st.integers(0, 99), st.floats(0, 0.1))
def test_the_report_is_true_and_compacting_changes_nothing(seed, threshold):
    model = model64([3, [2, 2], [2, 1], 2], seed=seed, mult_arity=[[], [2, 3], [2], []])
    x = dataset(exp_sin, 3, 100)["train_input"]
    pruned = model.prune(0, threshold, x, verbose=False)
    change = (pruned(x) - model(x)).square().mean().sqrt().item()
    assert pruned.prune_report.change == pytest.approx(change, abs=1e-12)
    masked = model.copy().prune_edge(threshold, x, verbose=False)
    assert masked.width == model.width
    torch.testing.assert_close(masked(x), pruned(x))


def test_default_thresholds_keep_a_weak_edge_that_matters(capsys):
    data, model = dataset(lambda x: x[:, 0] + 0.005 * x[:, 1], 2), model64([2, 1])
    model.fit(data, **QUIET)
    assert held_out_rmse(model.prune(), data) < 1e-6
    assert model.prune_input().input_id == [0, 1]
    report = model.prune(edge_th=0.03).prune_report
    assert report.error_after == pytest.approx(0.005 / 3**0.5, rel=0.1)
    assert str(report) in capsys.readouterr().out


@pytest.mark.parametrize("method", ["prune", "prune_node", "prune_edge", "prune_input"])
def test_a_huge_threshold_is_refused(method):
    model, _ = fitted_exp_sin()
    before = state(model)
    with pytest.raises(ValueError, match="no path"):
        getattr(model, method)(1e9)
    assert same_state(model, before)


def test_pruning_by_hand_keeps_the_mean_and_lasts():
    model, x = model64([2, 3, 1]), torch.rand(100, 2).double()
    mean = model(x).mean()
    smaller = model.prune_node(active_neurons_id=[[0, 2]], x=x)
    model.remove_node(1, 1, x)
    torch.testing.assert_close(model(x), smaller(x))
    torch.testing.assert_close(smaller(x).mean(), mean)
    model.remove_edge(0, 1, 0, x)
    model.fit(x, x.prod(1), restarts=1, steps=2, **QUIET)
    assert (model.edge_scores[0] > 0).tolist() == [[True, False], [False, False], [True, True]]
    with pytest.raises(IndexError, match=r"no edge \(0, 2, 0\)"):
        model.remove_edge(0, 2, 0)
