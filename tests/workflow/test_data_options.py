"""Sample weights, weight decay, data loaders and `predict`."""

import itertools
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import kan_kernels as kk
from kan_kernels.data.loaders import scan_loader
from kan_kernels.optim.loop import Reporting
from kan_kernels.workflow import training
from tests.workflow.helpers import (
    QUIET,
    each_network,
    model64,
    quick_fit,
    same_state,
    state,
    table,
    unexplained,
)


class Batches(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


def stream(generate):
    return DataLoader(Batches(generate), batch_size=None)


@each_network
def test_conflicting_labels_give_their_weighted_mean(build):
    x, y = table(100)
    weights = np.repeat([3e-9, 1e-9], 100)
    model = quick_fit(build(2), np.r_[x, x], np.r_[y, y + 1], sample_weight=weights)
    assert np.mean(model.predict(x)[:, 0] - y) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"opt": "Adam", "steps": 150, "batch": 50, "lr": 0.05},
        {"loss_fn": nn.CrossEntropyLoss(reduction="none"), "steps": 2},
    ],
    ids=["LM", "Adam", "custom"],
)
def test_weights_set_the_classes_odds(options):
    x, model = np.tile(np.linspace(0, 1, 50), 2), model64([1, 2], 1)
    labels = np.repeat([0, 1], 50)
    model.fit(x, labels, sample_weight=1 + 3 * labels, **options, **QUIET)
    assert model(x[:, None]).softmax(1)[:, 1].mean().item() == pytest.approx(0.8, abs=0.03)


def test_a_weighted_line_is_scikit_learns():
    draw = np.random.default_rng(0)
    x, y, weights = draw.random((40, 1)), draw.normal(size=40), draw.random(40) ** 3
    model = model64([1, 1], 1, k=1, base_fun="zero")
    history = model.fit(x, y, sample_weight=weights, smooth=False, **QUIET)
    expected = LinearRegression().fit(x, y, weights).predict(x)
    np.testing.assert_allclose(model.predict(x)[:, 0], expected, atol=1e-4)
    assert history["train_loss"][-1] ** 2 == pytest.approx(
        np.average((y - expected) ** 2, weights=weights)
    )


@each_network
def test_rows_of_no_weight_are_as_if_absent(build):
    x, y = table(80)
    spoiled = quick_fit(
        build(2), np.r_[x, 1e6 * x], np.r_[y, -9 * y], sample_weight=[1] * 80 + [0] * 80
    )
    assert same_state(spoiled, state(quick_fit(build(2), x, y, sample_weight=np.ones(80))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": [1, 2]}, "each of the 3 training rows"),
        ({"sample_weight": [1, -2, 1]}, "-2.0 in row 1"),
        ({"sample_weight": [1, 1, np.nan]}, "nan in row 2"),
        ({"sample_weight": [0, 0, 0]}, "zero for every row"),
        ({"sample_weight": [1, 1, 2], "loss_fn": nn.L1Loss()}, "each row's loss"),
        ({"weight_decay": -1}, "weight_decay"),
        ({"weight_decay": 0.1, "opt": "LM"}, "weight_decay"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        kk.KAN([1, 1]).fit([0, 1, 2], [0, 1, 4], **options)


def test_adams_weight_decay_is_decoupled_and_spares_all_but_the_edges():
    model = kk.FastKAN([4, 3, 1], dtype=torch.float64)
    model.is_fitted, before = True, state(model)
    options = {"lr": 0.1, "weight_decay": 0.5, "steps": 1, "loss_fn": lambda y, _: 0 * y.sum()}
    model.fit(np.eye(4), np.ones(4), **options, **QUIET)
    for name, weight in model.named_parameters():
        factor = 0.95 if name.endswith(("coefficients", "base_weight")) else 1
        torch.testing.assert_close(weight, factor * before[name])


def test_weight_decay_under_lbfgs_is_ridge_regression():
    (x, y), model = table(60), kk.RBFN([2, 6, 1], seed=0, dtype=torch.float64)
    model.fit(x, y)
    model.layers.requires_grad_(False)
    model.fit(x, y, opt="LBFGS", steps=5, weight_decay=0.02, **QUIET)
    features = model.layers[0](model.normalise(torch.tensor(x))).numpy()
    features, labels = features - features.mean(0), (y - y.mean()) / y.std()
    expected = np.linalg.solve(
        features.T @ features / 60 + 0.01 * np.eye(6), features.T @ labels / 60
    )
    np.testing.assert_allclose(model.read_out.weight.detach()[0], expected, atol=1e-5)


@each_network
def test_a_loader_of_unscaled_rows_is_fitted(build):
    x, y = table(500)
    x, y, model = x * [1e3, 1e-3] + 40, 100 * y + 3000, build(2)
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 120, shuffle=True)
    model.fit(loader, **({} if isinstance(model, kk.RBFN) else {"steps": 120, "lr": 0.03}), **QUIET)
    assert unexplained(model, x, y) < 0.02


def test_an_endless_stream_of_classes_is_not_kept():
    alive, most = weakref.WeakSet(), 0

    def generate():
        nonlocal most
        while True:
            alive.add(x := torch.randn(200, 2))
            most = max(most, len(alive))
            yield x, (x[:, 0] > 0).long()

    model = kk.KAN([2, 2], seed=0)
    assert model.fit(stream(generate), steps=60, lr=0.05, **QUIET)["train_loss"][-1] < 0.15
    assert most < 4


def test_the_sample_of_a_sorted_stream_is_bounded_and_even():
    rows = torch.arange(50_000.0)[:, None]
    dataset, count = scan_loader(stream(lambda: ((x, x) for x in rows.split(500))), 1, None, None)
    x = dataset.train.x
    assert (len(x), count, x.min(), x.max()) == (4096, 100, 0, 49_999)
    assert (x.histc(5) - 4096 / 5).abs().max() < 100


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no batches"),
        ([torch.ones(4, 2)], {}, "pair of inputs and labels"),
        (
            [(torch.ones(4, 2), torch.ones(4)), (torch.eye(2).log(), torch.ones(2))],
            {},
            "column 1 of batch 1's x",
        ),
        ([(torch.ones(4, 2), torch.ones(4))], {"opt": "LBFGS"}, "Adam"),
        ([(torch.ones(4, 2), torch.ones(4))], {"sample_weight": [1] * 4}, "sampler"),
    ],
)
def test_a_bad_loader_is_named(batches, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kk.KAN([2, 1]).fit(stream(lambda: iter(batches)), **options)


def test_a_stream_that_can_be_read_only_once_is_refused():
    once, model = itertools.repeat((torch.randn(4, 2), torch.randn(4)), 3), kk.KAN([2, 1])
    with pytest.raises(ValueError, match="repeatedly"):
        model.fit(stream(lambda: once), **QUIET)
    assert not model.is_fitted


@each_network
def test_predict_gives_the_outputs_as_an_array(build):
    model, x = build(2), np.random.default_rng(0).normal(size=(5000, 2))
    np.testing.assert_allclose(model.predict(x), model(x).detach().numpy(), atol=1e-6)
    assert model.predict(x[:0]).shape == (0, 1)
    assert model.bfloat16().predict(x[:3]).dtype == np.float32


@each_network
def test_errors_name_the_column(build):
    x, y = table(60)
    frame = pd.DataFrame(x, columns=["age", "dose"])
    model = quick_fit(build(2), frame, y)
    for wrong, message in [
        (frame.assign(dose=np.nan), "'dose' of x holds nan"),
        (frame.assign(dose=pd.array([None] * 60, "Int64")), "'dose'"),
        (frame.assign(age=pd.Timestamp(2020, 1, 1)), "'age'"),
        (frame[["age"]], r"lacks.*\['dose'\]"),
        (frame.assign(id=1), r"does not read: \['id'\]"),
    ]:
        for call in (model.predict, lambda x: model.fit(x, y)):
            with pytest.raises((TypeError, ValueError), match=message):
                call(wrong)
    with pytest.raises(ValueError, match="'cost' of y holds inf"):
        model.fit(frame, pd.Series(np.inf, range(60), name="cost"))
    with pytest.raises(ValueError, match="resolve column 'cost'"):
        model.fit(frame, pd.Series(1e9 + y, name="cost"))


def test_a_later_fit_reads_the_labels_by_name():
    x, y = table(60)
    labels, model = pd.DataFrame({"low": y, "high": y + 100}), model64([2, 2])
    for frame in (labels, labels[["high", "low"]]):
        quick_fit(model, x, frame)
    np.testing.assert_allclose(model.predict(x), labels, atol=0.05)


@pytest.mark.parametrize(
    ("is_small", "metrics", "visits_the_cpu"),
    [(True, (), True), (False, (), False), (True, [len], False)],
)
def test_a_small_problem_visits_the_cpu_and_the_model_returns(
    monkeypatch, is_small, metrics, visits_the_cpu
):
    model, moves, home = kk.KAN([2, 1]), [], torch.device("cpu", 1)
    loss = training.read_task(model, 1, *table(9), None, None, None).loss
    monkeypatch.setattr(kk.KAN, "device", home)
    monkeypatch.setattr(kk.KAN, "to", lambda self, device: moves.append(device) or self)
    with (
        pytest.raises(KeyboardInterrupt),
        training.on_quickest_device(model, loss, Reporting(metrics), is_small),
    ):
        raise KeyboardInterrupt
    assert moves == (["cpu", home] if visits_the_cpu else [])
