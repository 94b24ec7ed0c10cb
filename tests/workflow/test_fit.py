import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_iris, make_friedman1
from torch import nn

from kan_kernels.layers.library import find_function
from kan_kernels.models.fastkan import FastKAN
from kan_kernels.models.kan import KAN
from kan_kernels.workflow.marquardt import jacobian
from tests.workflow.helpers import (
    QUIET,
    dataset,
    exp_sin,
    fitted_exp_sin,
    held_out_rmse,
    model64,
    rmse,
    same_state,
    state,
)

OPTIMISERS = [
    {"opt": "LM", "restarts": 2},
    {"opt": "LBFGS", "steps": 6},
    {"opt": "Adam", "steps": 250, "lr": 0.03},
]
each_optimiser = pytest.mark.parametrize("options", OPTIMISERS, ids=lambda o: o["opt"])


def sin3(x):
    return torch.sin(3 * x)


def test_the_normal_equations_match_finite_differences(monkeypatch):
    monkeypatch.setattr(jacobian, "_ENTRIES_AT_ONCE", 500)  # several chunks
    blocks, x = model64([2, [1, 1], 2], 3).blocks, torch.randn(40, 2).double()
    blocks[1].set_edge(0, 1, (find_function("sin"), torch.tensor([1.5, 0.2, 0.7, 0.1])))
    blocks[1].gain.fill_(3)
    groups = [jacobian.SplineWeights(b, level, b.mask, True) for level, b in enumerate(blocks)]
    unknowns = jacobian.Unknowns([*groups, jacobian.SymbolicWeights(blocks[1], 1)])
    residuals, cotangents = torch.randn(2, 40).double(), torch.eye(2).double()[:, None]
    with torch.no_grad():
        run = jacobian.forward_pass(blocks, x)
        matrix, vector = unknowns.normal_equations(run, cotangents.expand(-1, 40, -1), residuals)
        start, columns = unknowns.get(), []
        for step in 1e-6 * torch.eye(unknowns.size).double():
            outputs = []
            for sign in (1, -1):
                unknowns.set(start + sign * step)
                outputs.append(blocks[1](blocks[0](x)).T.flatten())
            columns.append((outputs[0] - outputs[1]) / 2e-6)
    expected = torch.stack(columns)
    torch.testing.assert_close(matrix.tril(), (expected @ expected.T).tril(), atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(vector, expected @ residuals.flatten(), atol=1e-6, rtol=1e-6)


def test_error_falls_as_the_fourth_power_of_the_grid():
    data, model = dataset(exp_sin, 2, 1000), model64([2, 1, 1], 3)
    grids, errors = [3, 5, 10, 20, 50, 100], []
    for grid in grids:
        model = model.refine(grid)
        errors.append(model.fit(data, **QUIET)["test_loss"][-1])
    assert np.polyfit(np.log(grids[1:]), np.log(errors[1:]), 1)[0] == pytest.approx(-4, abs=0.4)
    assert errors[-1] < 2e-7


def test_products_are_learned():
    data = dataset(lambda x: torch.sin(2 * x[:, 0]) * x[:, 1], 2)
    assert model64([2, [0, 1]], 10).fit(data, **QUIET)["test_loss"][-1] < 1e-3


@each_optimiser
def test_history_and_metrics(options):
    data, model = dataset(sin3, 1, 100), model64([1, 1])

    def worst():
        return (model(data["test_input"]) - data["test_label"]).abs().max()

    history = model.fit(data, metrics=[worst], **options, **QUIET)
    assert list(history) == ["train_loss", "test_loss", "reg", "worst"]
    assert len({len(values) for values in history.values()}) == 1
    assert history["train_loss"][-1] == pytest.approx(
        rmse(model, data["train_input"], data["train_label"])
    )
    assert history["test_loss"][-1] == pytest.approx(held_out_rmse(model, data))
    assert history["worst"][-1] == worst().item() < 0.1


def test_progress_bar(capsys):
    model64([1, 1]).fit(dataset(sin3, 1, 50))
    assert "train_loss" in capsys.readouterr().err


def test_test_data_does_not_steer_the_fit():
    data, models = dataset(exp_sin, 2, 100), [model64([2, 1, 1]) for _ in range(2)]
    models[0].fit(data, restarts=2, **QUIET)
    models[1].fit(data["train_input"], data["train_label"], restarts=2, **QUIET)
    assert same_state(models[0], state(models[1]))


@each_optimiser
def test_unscaled_numpy_data_in_a_float32_model(options):
    random = np.random.default_rng(0)
    age, price = random.integers(18, 90, 300), random.uniform(1e5, 9e5, 300)
    moment, flag = 1.7e9 + random.uniform(0, 50, 300), random.integers(0, 2, 300)
    x = np.stack([age, price, moment, flag, np.full(300, 2024.0)], 1)
    y = 2e5 + 1e4 * (np.sin(age / 15) + price / 4e5 + np.cos((moment - 1.7e9) / 12) + flag)
    model = KAN([5, 2, 1], 5, seed=0)
    model.fit(x[:200], y[:200], **options, **QUIET)
    assert rmse(model, x[200:], y[200:]) < 0.1 * y.std()


def test_labels_that_float32_cannot_resolve_are_refused():
    x = np.linspace(0, 1, 50)
    with pytest.raises(ValueError, match=r"model.double\(\)"):
        KAN([1, 1]).fit(x, 1e9 + x)


@pytest.mark.parametrize("loss_fn", [None, F.l1_loss])
def test_flat_labels_are_one_column(loss_fn):
    x = torch.linspace(-1, 1, 50).double()
    flat, column = model64([1, 1]), model64([1, 1])
    flat.fit(x, sin3(x), loss_fn=loss_fn, steps=3, **QUIET)
    column.fit(x[:, None], sin3(x)[:, None], loss_fn=loss_fn, steps=3, **QUIET)
    assert same_state(flat, state(column))
    assert rmse(flat, x[:, None], sin3(x)) < 0.05


def test_integer_labels_of_one_output_are_values():
    x, model = np.arange(30), model64([1, 1])
    assert model.fit(x, 3 * x, **QUIET)["train_loss"][-1] < 1e-6


@pytest.mark.parametrize(
    ("one_hot", "options"),
    [
        (False, {}),
        (True, {"loss_fn": nn.CrossEntropyLoss()}),
        (False, {"loss_fn": nn.CrossEntropyLoss(label_smoothing=0.1), "steps": 2}),
        (True, {"loss_fn": F.cross_entropy, "opt": "Adam", "steps": 100, "batch": 32}),
    ],
)
def test_iris(one_hot, options):
    x, y = load_iris(return_X_y=True)
    held = np.arange(150) % 5 == 0
    labels = np.eye(3, dtype=int)[y] if one_hot else y.astype(np.int32)
    model = KAN([4, 9, 3], seed=0)
    model.fit(x[~held], labels[~held], **options, **QUIET)
    for each in (model, model.prune()):
        assert (each(x[held]).argmax(1).numpy() == y[held]).sum() >= 28


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [[0, 1.0], [1, math.nan], [2, 0]]}, "column 1 of x holds nan in row 1"),
        ({"y": [0, math.inf, 1]}, "column 0 of y"),
        ({"y": [0.0, 1]}, "3 rows"),
        ({"y": [0, 1, 2]}, "from 0 to 1, got 2"),
        ({"y": [0.0, 1, 1]}, "integer dtype"),
        ({"x": [[0.0]] * 3}, r"\(rows, 2\)"),
        ({"opt": "SGD"}, "opt must be"),
        ({"opt": "LM", "loss_fn": F.l1_loss}, "only squared error"),
        ({"lamb": -1}, "lamb"),
        ({"steps": 2.5}, "steps"),
        ({"loss_fn": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"display_metrics": ["accuracy"]}, "accuracy"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, message):
    options = {"x": [[0, 1.0], [1, 2], [2, 0]], "y": [0, 1, 1]} | change
    model = model64([2, 2])
    before = state(model)
    with pytest.raises(ValueError, match=message):
        model.fit(options.pop("x"), options.pop("y"), **options, **QUIET)
    assert same_state(model, before)
    assert not model.is_fitted


def test_marquardt_refuses_a_million_weights_and_auto_avoids_it():
    model, x = KAN([400, 400, 1]), torch.rand(64, 400)
    with pytest.raises(ValueError, match="at most 10000 weights"):
        model.fit(x, x[:, 0], opt="LM")
    assert len(model.fit(x, x[:, 0], steps=2, **QUIET)["train_loss"]) == 2


@pytest.mark.parametrize("opt", ["Adam", "LBFGS"])
def test_a_nan_loss_leaves_the_last_good_parameters(opt):
    data, model, seen = dataset(sin3, 1, 60), model64([1, 1]), []

    def loss_fn(output, labels):
        return F.mse_loss(output, labels) * (math.nan if len(seen) >= 3 else 1)

    def record():
        seen.append(state(model))
        return 0

    with pytest.warns(RuntimeWarning, match="last good parameters"):
        history = model.fit(data, opt=opt, steps=9, loss_fn=loss_fn, metrics=[record], **QUIET)
    assert len(history["train_loss"]) == 3
    assert any(same_state(model, good) for good in seen[1:])


def test_ctrl_c_in_a_line_search_leaves_the_last_step():
    data, model, seen = dataset(sin3, 1, 60), model64([1, 1]), []

    def loss_fn(output, labels):
        if len(seen) == 2 and not same_state(model, seen[-1]):
            raise KeyboardInterrupt
        return F.mse_loss(output, labels)

    with pytest.raises(KeyboardInterrupt):
        model.fit(data, loss_fn=loss_fn, metrics=[lambda: seen.append(state(model)) or 0], **QUIET)
    assert same_state(model, seen[-1])
    assert model.is_fitted


@each_optimiser
def test_a_fine_grid_bridges_a_gap_and_goes_on_sensibly(options):
    x = torch.cat([torch.linspace(-1, -0.15, 150), torch.linspace(0.15, 1, 150)]).double()
    model = model64([1, 1], 100)
    model.fit(x, 2 + x**2, **options, **QUIET)
    for unseen in (torch.linspace(-0.15, 0.15, 50), torch.tensor([-1.1, -1.03, 1.03, 1.1])):
        assert rmse(model, unseen[:, None], 2 + unseen**2) < (
            1e-2 if "restarts" in options else 0.2
        )


def test_noise_is_not_fitted():
    x, noise = torch.linspace(-1, 1, 200).double(), 0.2 * torch.randn(200)
    model = model64([1, 1], 100)
    model.fit(x, sin3(x) + noise, **QUIET)
    assert rmse(model, x[:, None], sin3(x)) < 0.06
    x, y = make_friedman1(700, noise=1, random_state=1)
    model = model64([10, 2, 1])
    model.fit(x[:400], y[:400], **QUIET)
    assert rmse(model, x[400:], y[400:]) < 1.4


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_few_rows_and_constant_labels(rows):
    x = torch.arange(2.0 * rows).view(rows, 2)
    for y in (x[:, 0], torch.full((rows,), 7.0)):
        model = model64([2, 2, 1])
        model.fit(x, y, restarts=1, steps=10, **QUIET)
        assert model(x + 0.5).isfinite().all()
    assert rmse(model, x, y) < 1e-2


def test_grid_updates_and_refining_keep_the_error():
    model, data = fitted_exp_sin()
    before, error = state(model), held_out_rmse(model, data)
    assert held_out_rmse(model.refine(40), data) == pytest.approx(error, rel=1e-3)
    assert held_out_rmse(model.refine(33), data) < 2 * error
    assert same_state(model, before)
    model.update_grid(data["train_input"][:300])
    assert not same_state(model, before)
    assert rmse(model, data["train_input"][:300], data["train_label"][:300]) < 4 * error


@each_optimiser
def test_frozen_layers_stay(options):
    model, data = fitted_exp_sin()
    model.layers[0].requires_grad_(False)
    before = state(model.layers[0])
    model.fit(data["train_input"], 1.2 * data["train_label"], **options, **QUIET)
    assert same_state(model.layers[0], before)
    assert rmse(model, data["test_input"], 1.2 * data["test_label"]) < 0.05


def test_nothing_is_written_and_no_argument_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = dataset(exp_sin, 2, 80)
    before = copy.deepcopy(data)
    model = KAN([2, 2, 1], auto_save=True)
    model.fit(data, opt="LBFGS", steps=2, lamb=0.01, lamb_coefdiff=1, **QUIET)
    model.prune().refine(5)
    assert not list(tmp_path.iterdir())
    assert all(torch.equal(data[key], before[key]) for key in before)


def test_the_sample_is_bounded_and_holds_the_extremes():
    x, model = torch.randn(20_000, 2), KAN([2, 1])
    model.fit(x, x.sum(1), **QUIET)
    assert len(model.sample.x) == 2048
    assert torch.equal(model.sample.x.amax(0), x.amax(0))


def test_the_default_stops_gradient_descent_before_it_learns_the_noise():
    x = torch.randn(500, 10)
    y, errors = x[:, :1] + torch.randn(500, 1), []
    for steps in (None, 15):
        module = FastKAN([10, 8, 1], seed=0)
        module.fit(x[:300], y[:300], steps=steps, **QUIET)
        errors.append(rmse(module, x[300:], y[300:]))
    assert errors[0] < 1.35 < 1.4 < errors[1]
