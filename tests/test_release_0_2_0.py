"""What version 0.2.0 saved loads whole, and goes on working."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import kan_kernels as kk
from tests.workflow.helpers import QUIET

FOLDER = Path(__file__).parent / "data/release-0.2.0"
NETWORKS = {
    "KAN": lambda: kk.KAN([4, [2, 1], 1]),
    "FastKAN": lambda: kk.FastKAN([4, 4, 1]),
    "RBFN": lambda: kk.RBFN([4, 8, 1]),
    "MRBFN": lambda: kk.MRBFN([4, 5, 5, 1], "residual"),
}
BASES = (kk.bases.BSpline, kk.bases.Gaussian, kk.bases.Chebyshev, kk.bases.Legendre)
LAYERS = {
    "spline": lambda: kk.FusedKANLayer(4, 3, base_activation="gelu", outside="taper"),
    "fastkan": lambda: kk.FusedFastKANLayer(4, 3),
    "rbf": lambda: kk.FusedRBFLayer(4, 5, per_dimension_sigma=True, kernel="inverse_quadratic"),
    "group": lambda: kk.GroupKANLayer(4, 3, groups=2),
    "bases": lambda: nn.Sequential(*(kk.BasisKANLayer(4, 4, basis=kind(3)) for kind in BASES)),
    "conv1d": lambda: kk.FusedKANConv1d(2, 2, 3, groups=2, basis=kk.bases.Fourier(2)),
    "conv2d": lambda: kk.FusedKANConv2d(2, 3, 2, stride=2, padding=1, padding_mode="reflect"),
    "replaced": lambda: kk.replace_linear(nn.Sequential(nn.Linear(4, 2))),
}
MODULES = NETWORKS | LAYERS


def read(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def saved_module(name, source):
    if source == "pickle":
        return read("pickles")[name]
    module = MODULES[name]()
    if source == "file":
        return type(module).load(FOLDER / f"{name}.kan")
    module.load_state_dict(read("state_dicts")[name])
    return module


@pytest.mark.parametrize("source", ["pickle", "state dict"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_give_the_same_outputs(name, source):
    x, y = read("expected")[name]
    torch.testing.assert_close(saved_module(name, source)(x), y)


@pytest.mark.parametrize("source", ["pickle", "state dict", "file"])
@pytest.mark.parametrize("name", NETWORKS)
def test_networks_keep_their_units_and_names_and_go_on_training(name, source, tmp_path):
    model, (x, y) = saved_module(name, source), read("expected")[name]
    reversed_frame = pd.DataFrame(x.flip(1).numpy(), columns=list("dcba"))
    torch.testing.assert_close(model(reversed_frame), y, rtol=1e-4, atol=1e-4)
    model.fit(x, y, opt="Adam", lr=1e-5, steps=2, **QUIET)  # starting afresh would lose the fit
    assert (model(x) - y).abs().max() < 0.05 * y.std()
    model.save(tmp_path / "again")
    assert torch.equal(type(model).load(tmp_path / "again")(x), model(x))


def test_estimators_keep_their_encoding_and_uncertainty():
    saved, expected = read("pickles"), read("expected")
    frame, regressor = pd.DataFrame(expected["table"]), saved["regressor"]
    found = {
        "mean and std": regressor.predict(frame, return_std=True),
        "interval": regressor.predict_interval(frame),
        "probabilities": saved["classifier"].predict_proba(frame),
    }
    for name, values in found.items():
        torch.testing.assert_close(torch.tensor(np.array(values)), expected[name])


def test_a_hugging_face_folder():
    from transformers import AutoModel

    x, y = read("expected")["bert"]
    model = kk.interop.from_pretrained(AutoModel, FOLDER / "bert")
    torch.testing.assert_close(model(x).last_hidden_state, y)
