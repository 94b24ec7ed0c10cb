"""Other libraries' models, against those libraries' own outputs."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.datasets import load_iris, make_circles
from sklearn.exceptions import NotFittedError
from sklearn.svm import SVC, SVR, LinearSVC
from torch import nn

from kan_kernels.interop import (
    from_chebykan,
    from_efficient_kan,
    from_fastkan,
    from_fourierkan,
    from_sklearn,
    from_torch_conv_kan,
)

CONVERTERS = {"efficient_kan": from_efficient_kan, "fastkan": from_fastkan}


def saved(name):
    return torch.load(Path(__file__).parent / "data" / f"{name}.pt")


@pytest.mark.parametrize("kind", ["layer", "network"])
@pytest.mark.parametrize("library", CONVERTERS)
def test_outputs_and_gradients_match(backend, library, kind):
    backend.require("edges", torch.float64)
    peer = saved(f"{library}_{kind}")
    model = CONVERTERS[library](peer["state_dict"]).to(backend.device)
    x = peer["x"].to(backend.device).requires_grad_()
    y = model(x)
    (dx,) = torch.autograd.grad(y.square().sum(), x)
    torch.testing.assert_close((y.cpu(), dx.cpu()), (peer["y"], peer["dx"]), rtol=0, atol=1e-10)


def torch_conv_kan_layer(peer):
    """The attributes of the `KANConv2DLayer` that made the file, without its code."""
    layer = nn.Module()
    for name, make in {
        "base_conv": lambda: nn.Conv2d(2, 2, (3, 2), 2, 1, bias=False),
        "spline_conv": lambda: nn.Conv2d(12, 2, (3, 2), 2, 1, bias=False),
        "layer_norm": lambda: nn.InstanceNorm2d(2),
        "prelus": nn.PReLU,
    }.items():
        layer.add_module(name, nn.ModuleList([make(), make()]))
    layer.double().load_state_dict(peer["state_dict"])
    layer.base_activation, layer.dropout, layer.grid = nn.GELU(), None, peer["grid"]
    layer.grid_size, layer.grid_range, layer.spline_order = 4, [-1.5, 1], 2
    return layer


@pytest.mark.parametrize(
    ("library", "convert"),
    [
        ("chebykan", lambda peer: from_chebykan(peer["state_dict"])),
        ("fourierkan", lambda peer: from_fourierkan(peer["state_dict"])),
        ("torch_conv_kan", lambda peer: from_torch_conv_kan(torch_conv_kan_layer(peer))),
    ],
)
def test_other_bases_and_convolutions_match(library, convert):
    peer = saved(f"{library}_layer")
    x = peer["x"].requires_grad_()
    y = convert(peer)(x)
    (dx,) = torch.autograd.grad(y.square().sum(), x)
    torch.testing.assert_close((y, dx), (peer["y"], peer["dx"]), rtol=0, atol=1e-10)
    with pytest.raises(TypeError, match="this dict has no base_conv"):
        from_torch_conv_kan(peer["state_dict"])


@pytest.mark.parametrize("library", CONVERTERS)
def test_wrapped_reordered_and_numpy_state_dicts_load_alike(library):
    peer = saved(f"{library}_network")
    state = {f"module._orig_mod.{k}": v.numpy() for k, v in reversed(peer["state_dict"].items())}
    torch.testing.assert_close(CONVERTERS[library](state)(peer["x"]), peer["y"])


def test_optional_parts_may_be_absent():
    peer = saved("efficient_kan_network")
    state = dict(peer["state_dict"])
    state["layers.0.spline_weight"] *= state.pop("layers.0.spline_scaler").unsqueeze(-1)
    torch.testing.assert_close(from_efficient_kan(state)(peer["x"]), peer["y"])

    peer = saved("fastkan_layer")
    state = {key: peer["state_dict"][key] for key in ("rbf.grid", "spline_linear.weight")}
    grid = state["rbf.grid"]
    bumps = torch.exp(
        -(((peer["x"].unsqueeze(-1) - grid) * (len(grid) - 1) / (grid[-1] - grid[0])) ** 2)
    )
    expected = bumps.flatten(-2) @ state["spline_linear.weight"].T
    torch.testing.assert_close(from_fastkan(state)(peer["x"]), expected)


def test_a_wrong_state_dict_is_named():
    state = saved("efficient_kan_network")["state_dict"]
    with pytest.raises(ValueError, match="no fast-kan state dict: it lacks 'layers.0.rbf.grid'"):
        from_fastkan(state)
    with pytest.raises(ValueError, match="layers.0.bias.*would be lost"):
        from_efficient_kan({**state, "layers.0.bias": torch.zeros(3)})
    with pytest.raises(ValueError, match="form no network"):
        from_efficient_kan({k: v for k, v in state.items() if not k.startswith("layers.0.")})
    with pytest.raises(ValueError, match="lacks 'grid'"):
        from_efficient_kan({})
    with pytest.raises(TypeError, match="state_dict must be a mapping"):
        from_efficient_kan(torch.nn.Linear(1, 1))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"kernel": "linear"}, {"kernel": "poly", "coef0": 0.5, "degree": 4}, {}, {"gamma": 3.0}],
    ids=str,
)
@pytest.mark.parametrize("kind", [SVC, SVR])
def test_support_vector_machines_match_and_train(kind, options, sparse):
    x, labels = make_circles(120, noise=0.15, factor=0.5, random_state=0)
    svm = kind(**options).fit(scipy.sparse.csr_matrix(x) if sparse else x, labels)
    module = from_sklearn(svm)
    points = np.random.default_rng(0).normal(size=(50, 2))
    y = module(torch.tensor(points))
    expected = svm.decision_function(points) if kind is SVC else svm.predict(points)
    np.testing.assert_allclose(y.detach(), expected, atol=1e-9)
    y.square().sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


def test_a_regression_without_support_vectors_is_its_constant():
    x = np.random.default_rng(0).normal(size=(9, 2))
    svm = SVR(epsilon=10).fit(x, x[:, 0])
    np.testing.assert_allclose(from_sklearn(svm)(torch.tensor(x)).detach(), svm.predict(x))


def test_other_machines_are_refused():
    x, labels = load_iris(return_X_y=True)
    with pytest.raises(ValueError, match="binary, but has 3 classes"):
        from_sklearn(SVC().fit(x, labels))
    with pytest.raises(ValueError, match="got 'sigmoid'"):
        from_sklearn(SVR(kernel="sigmoid").fit(x, labels))
    with pytest.raises(TypeError, match="got LinearSVC"):
        from_sklearn(LinearSVC())
    with pytest.raises(NotFittedError):
        from_sklearn(SVC())
