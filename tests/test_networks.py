"""The FastKAN, RBF and group layers as learners, and the networks made of them."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, make_blobs, make_circles
from torch import nn

import kan_kernels as kk
from kan_kernels.functional import products
from kan_kernels.models.rbf import CONNECTIONS
from tests.drop_in.layers import gradients, lively


def bump(x):
    return torch.exp(-4 * x.square().sum(1, keepdim=True))


def adam_loss(model, x, y, loss, steps):
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        value = loss(model(x), y)
        value.backward()
        optimiser.step()
    return value.item()


@pytest.mark.parametrize("inputs", [1, 2])
@pytest.mark.parametrize("kind", [kk.FastKAN, kk.RBFN, kk.MRBFN])
def test_few_inputs_learn_a_bump_from_the_default_start(kind, inputs):
    x = 2 * torch.rand(300, inputs) - 1
    model = kind([inputs, 12, 12, 1] if kind is kk.MRBFN else [inputs, 12, 1])
    assert adam_loss(model, x, bump(x), nn.MSELoss(), 200) < 0.02 * bump(x).var()


@pytest.mark.parametrize("inputs", [2, 128, 784])
@pytest.mark.parametrize("per_input", [False, True])
def test_default_rbf_outputs_and_gradients_are_alive(inputs, per_input):
    layer = kk.FusedRBFLayer(inputs, 32, per_dimension_sigma=per_input)
    y, *found = gradients(layer, torch.randn(200, inputs))
    assert 0.05 < y.mean() < 0.8
    assert all(gradient.abs().median() > 1e-7 for gradient in found)


def test_the_default_rbf_start_trains_at_784_inputs():
    digits = load_digits()
    images = torch.tensor(digits.images[:300] / 16).float()
    x = nn.functional.interpolate(images[:, None], 28).flatten(1)
    labels = torch.tensor(digits.target[:300])
    assert adam_loss(kk.RBFN([784, 24, 10]), x, labels, nn.CrossEntropyLoss(), 200) < 0.5


@pytest.mark.parametrize("per_input", [False, True])
def test_init_from_data_finds_scikit_learns_clusters_at_any_scale(per_input):
    x = 1e4 + 50 * make_blobs(600, centers=4, cluster_std=0.2, random_state=1)[0]
    layer, state = kk.FusedRBFLayer(2, 4, per_dimension_sigma=per_input), torch.get_rng_state()
    layer.init_from_data(x, seed=0)
    assert torch.equal(torch.get_rng_state(), state)
    expected = KMeans(4, n_init=3, random_state=0).fit(x).cluster_centers_
    np.testing.assert_allclose(np.sort(layer.centres.detach(), 0), np.sort(expected, 0), rtol=1e-6)
    assert layer(torch.tensor(x).float()).amax(1).min() > 0.5


@pytest.mark.parametrize("rows", [[[3.0, 3.0]], [[0.0, 1.0], [1.0, 1.0]] * 4])
def test_init_from_data_with_fewer_distinct_rows_than_centres(rows):
    layer = kk.FusedRBFLayer(2, 5)
    layer.init_from_data(rows)
    y = layer(torch.tensor(rows))
    assert y.isfinite().all()
    torch.testing.assert_close(y.amax(1), torch.ones(len(rows)))


@pytest.mark.parametrize("connections", CONNECTIONS)
def test_connections_are_as_defined_and_use_every_parameter(connections):
    model, x = kk.MRBFN([3, 5, 5, 4, 2], connections), torch.randn(20, 3)
    hidden = x
    for index, layer in enumerate(model.layers):
        if connections == "dense":
            hidden = torch.cat([hidden, layer(hidden)], 1)
        elif connections == "residual":
            hidden = layer(hidden) + (hidden if index == 1 else model.shortcuts[index](hidden))
        else:
            hidden = layer(hidden)
    if connections == "dense":
        hidden = nn.functional.mish(model.mix(hidden))
    y, *found = gradients(model, x)
    torch.testing.assert_close(y, model.read_out(hidden))
    assert all(gradient.any() for gradient in found)


@pytest.mark.parametrize("connections", CONNECTIONS)
def test_a_deep_network_separates_two_circles(connections):
    x, labels = make_circles(300, noise=0.05, factor=0.5, random_state=0)
    model = kk.MRBFN([2, 8, 8, 8, 2], connections, seed=0)
    model.fit(x, labels, steps=5, progress=False)
    assert (model(x).argmax(1).numpy() == labels).mean() > 0.98


def test_the_classic_fit_is_the_least_squares_read_out():
    data = kk.create_dataset(bump, 2, seed=0, dtype=torch.float64)
    model = kk.RBFN([2, 40, 1], dtype=torch.float64)
    history = model.fit(data, ridge=0)
    features = np.c_[model.layers[0](model.normalise(data["train_input"])).detach(), np.ones(1000)]
    residual = np.linalg.lstsq(features, data["train_label"].numpy())[1]
    assert history["train_loss"] == pytest.approx([(residual[0] / 1000) ** 0.5], rel=1e-3)
    assert history["test_loss"][0] < 5e-3


@pytest.mark.parametrize("kind", [kk.FastKAN, kk.RBFN, kk.MRBFN])
def test_fit_takes_unscaled_tables_and_repeats(kind):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.integers(18, 90, 300), "price": rng.uniform(1e5, 9e5, 300)})
    y = 5e3 + 1e3 * np.sin(table.age / 20) + table.price / 1e3
    state = torch.get_rng_state()
    first, second = (kind([2, 16, 1], seed=3) for _ in range(2))
    options = {"progress": False} | ({} if kind is kk.RBFN else {"steps": 5})
    history = first.fit(table, y, **options)
    second.fit(table.to_numpy(), y.to_numpy()[:, None], **options)
    assert history["train_loss"][-1] < 0.05 * y.std()
    assert torch.equal(torch.get_rng_state(), state)
    loaded = kind([2, 16, 1])
    loaded.load_state_dict(second.state_dict())
    assert torch.equal(first(table[["price", "age"]]), loaded(table.to_numpy()))


def test_fit_goes_on_from_weights_trained_elsewhere():
    x = 2 * torch.rand(200, 2) - 1
    model = kk.MRBFN([2, 12, 1])
    reached = adam_loss(model, x, bump(x), nn.MSELoss(), 100) ** 0.5
    history = model.fit(x, bump(x), opt="Adam", lr=1e-6, steps=1, progress=False)
    assert history["train_loss"][-1] < 1.1 * reached


def test_bad_data_and_options_change_nothing():
    model = kk.RBFN([2, 5, 1])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="column 1 of x holds nan"):
        model.fit(np.array([[0, np.nan]]), np.zeros(1))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="at most 20000 centres"):
        kk.RBFN([1, 30_000, 1]).fit(np.zeros(3), np.zeros(3))
    with pytest.raises(ValueError, match="connections.*'skip'"):
        kk.MRBFN([2, 3, 1], "skip")
    with pytest.raises(ValueError, match=r"at least 3 sizes, got \[2, 1\]"):
        kk.MRBFN([2, 1])
    with pytest.raises(ValueError, match="kernel.*'cubic'"):
        kk.FusedRBFLayer(2, 2, kernel="cubic")


@pytest.mark.parametrize("rows", [30, 6000])
def test_a_group_layer_is_a_kan_layer_with_shared_curves(rows):
    layer = lively(kk.GroupKANLayer(7, 4, groups=3, dtype=torch.float64))
    group, weight = torch.tensor([0, 0, 0, 1, 1, 2, 2]), layer.linear.weight.T
    x = torch.randn(rows, 7).double()
    expected = kk.functional.kan_linear(
        x, layer.knots[group], layer.coefficients[group, :, None].expand(-1, -1, 4), weight,
        layer.base_weight[group, None] * weight, layer.bias,
    )  # fmt: skip
    y, leaves = layer(x), list(layer.parameters())
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(v.square().sum(), leaves) for v in (y, expected))
    )


def test_a_large_product_through_onednn_gives_the_same_derivatives(monkeypatch):
    layer, x = kk.GroupKANLayer(70, 90), torch.randn(2, 900, 70, requires_grad=True)

    def results(onednn):
        monkeypatch.setattr(products, "_ONEDNN_IS_FASTER", onednn)
        assert products.onednn_pays(x, layer.linear.weight) is onednn
        y = layer(x).add_(1)
        (slopes,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y, slopes, *torch.autograd.grad(slopes.square().sum(), list(layer.parameters()))

    for found, expected in zip(results(True), results(False), strict=True):
        assert (found - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize("kind", [kk.FastKAN, kk.MRBFN])
def test_a_float32_network_keeps_the_digits_of_timestamps(kind):
    seconds = np.random.default_rng(0).uniform(0, 1000, (300, 1))
    history = kind([1, 12, 1], seed=0).fit(
        seconds + 1.7e9, np.sin(seconds / 200), steps=5, progress=False
    )
    assert history["train_loss"][-1] < 0.01


def test_a_later_fit_reads_a_dictionary_of_data_frames_by_name():
    table = pd.DataFrame(np.random.default_rng(0).random((60, 2)) * (1, 100), columns=["a", "b"])
    first = kk.FastKAN([2, 3, 1], seed=0)
    first.fit(table, table["a"], steps=2, progress=False)
    second = copy.deepcopy(first)
    for network, frame in ((first, table), (second, table[["b", "a"]])):
        network.fit({"train_input": frame, "train_label": table["a"]}, steps=2, progress=False)
    assert torch.equal(first(table), second(table))
