"""What version 0.1.0 saved loads whole, and goes on working."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

import kan_kernels as kk
from tests.workflow.helpers import QUIET, rmse

FOLDER = Path(__file__).parent / "data/release-0.1.0"
NETWORKS = {
    "KAN": lambda: kk.KAN([4, 3, 1]),
    "FastKAN": lambda: kk.FastKAN([4, 5, 1]),
    "RBFN": lambda: kk.RBFN([4, 12, 1]),
    "MRBFN": lambda: kk.MRBFN([4, 6, 6, 1], "dense"),
}
MODULES = NETWORKS | {
    "spline": lambda: kk.FusedKANLayer(4, 3, grid_size=6),
    "taper": lambda: kk.FusedKANLayer(
        4, 3, spline_order=2, base_activation="gelu", outside="taper"
    ),
    "replaced": lambda: kk.replace_linear(
        nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    ),
    "fastkan_layer": lambda: kk.FusedFastKANLayer(4, 3),
    "rbf": lambda: kk.FusedRBFLayer(4, 5, per_dimension_sigma=True, kernel="inverse_quadratic"),
    "group": lambda: kk.GroupKANLayer(4, 3, groups=2),
}


def read(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def old_module(name, source):
    if source == "pickle":
        return read("pickles")[name]
    if source == "file":
        return kk.KAN.load(FOLDER / "edited.kan")
    module = MODULES[name]()
    module.load_state_dict(read("state_dicts")[name])
    return module


def cases(names):
    both = [(name, source) for name in names for source in ("pickle", "state dict")]
    return pytest.mark.parametrize(
        ("name", "source"), [*both, ("edited", "pickle"), ("edited", "file")]
    )


@cases(MODULES)
def test_outputs_are_the_same_and_survive_being_saved_again(name, source):
    module, expected = old_module(name, source), read("expected")
    again = pickle.loads(pickle.dumps(module))
    again.load_state_dict(module.state_dict())
    for each in (module, again):
        torch.testing.assert_close(each(expected["x"]), expected[name])


@cases(NETWORKS)
def test_networks_go_on_training_pruning_and_saving(name, source, tmp_path):
    model, expected = old_module(name, source), read("expected")
    x, y = expected["x"], expected[name]
    assert model.is_fitted
    model.fit(x, y, opt="Adam", lr=1e-5, steps=2, **QUIET)  # starting afresh would lose the fit
    assert rmse(model, x, y) < 0.05 * y.std()
    if isinstance(model, kk.KAN):
        model = model.prune(verbose=False).refine(9)
    model.save(tmp_path / "again")
    assert torch.equal(type(model).load(tmp_path / "again")(x), model(x))


def test_pickled_estimators():
    estimators, expected = read("pickles"), read("expected")
    x = expected["x"].numpy()
    found = {
        "regressor": estimators["regressor"].predict(x),
        "classifier": estimators["classifier"].predict_proba(x),
    }
    for name, values in found.items():
        torch.testing.assert_close(torch.tensor(values), torch.as_tensor(expected[name]))
        assert estimators[name].model_.is_fitted


def test_new_named_and_symbolic_models():
    saved = read("more_pickles")
    modules, x = saved["modules"], saved["x"]
    for name, module in modules.items():
        for _ in range(2):
            torch.testing.assert_close(module(x), saved["outputs"][name])
            assert getattr(module, "is_fitted", True) == (not name.startswith("new"))
            module.load_state_dict(saved["states"][name])
    swapped = pd.DataFrame(x.flip(1).numpy(), columns=["b", "a"])
    for name in ("symbolic KAN", "named FastKAN"):
        torch.testing.assert_close(modules[name](swapped), saved["outputs"][name])
    with pytest.raises(RuntimeError, match="symbolic"):  # that version did not record the function
        kk.KAN([2, 1]).load_state_dict(saved["states"]["symbolic KAN"])


def test_an_old_pickle_checks_later_loads():
    with pytest.raises(RuntimeError, match="option mismatch for base_activation"):
        read("pickles")["spline"].load_state_dict(
            kk.FusedKANLayer(4, 3, grid_size=6, base_activation="relu").state_dict()
        )
