import os

import kan
import pytest
import torch

import kan_kernels as kk
from kan_kernels.interop import from_pykan
from tests.workflow.helpers import QUIET, exp_sin


@pytest.fixture(autouse=True)
def float64_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def trained(width, **options):
    model = kan.KAN(width, **{"grid": 4, "affine_trainable": True} | options)
    data = kk.create_dataset(exp_sin, model.width_in[0], train_num=60, test_num=9, seed=0)
    model.fit(data, opt="Adam", lr=0.05, steps=3)  # updates the grids
    model(data["train_input"])
    return model


def assert_same(theirs, columns, **options):
    x = 1.5 * torch.randn(200, columns)  # beyond the grids, too
    theirs.saveckpt("saved")
    for source in (theirs, "saved"):
        ours = from_pykan(source, **options)
        torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=1e-10)
    ours.save("ours")
    assert torch.equal(kk.KAN.load("ours")(x), ours(x))
    return ours


@pytest.mark.parametrize(
    ("width", "options"),
    [
        ([2, 3, 1], {}),
        ([2, [2, 2], [0, 1]], {"mult_arity": 3, "base_fun": "identity"}),
        ([2, [1, 2], 1], {"mult_arity": [[], [2, 3], []], "base_fun": "zero"}),
        ([3, 4, 1], {"grid": [3, 7], "k": [2, 4], "sparse_init": True}),
    ],
)
def test_trained_models_match(width, options):
    columns = width[0]
    assert_same(trained(width, **options), columns)


def test_pruned_refined_and_symbolic_models_match():
    model = trained([3, [4, 1], 1])
    model = model.prune_node(active_neurons_id=[[0, 2, 4]]).refine(6)
    model.remove_edge(0, 1, 1)
    model.fix_symbolic(0, 0, 0, "sin", fit_params_bool=False, random=True)
    model.fix_symbolic(0, 2, 3, "0", fit_params_bool=False, random=True)
    model.fix_symbolic(1, 1, 0, "gaussian", fit_params_bool=False, random=True)
    model.set_mode(1, 1, 0, "sn", 0.5)
    ours = assert_same(model, 3)
    data = kk.create_dataset(exp_sin, 3, train_num=300, seed=0)
    assert ours.fit(data, steps=25, **QUIET)["train_loss"][-1] < 0.1
    model.symbolic_enabled = False
    assert_same(model, 3)


def test_pruned_inputs():
    model = trained([4, 2, 1]).prune_input(active_inputs=[2, 0])
    assert_same(model, 4, input_id=[2, 0], in_features=4)
    assert from_pykan(model).input_id == [2, 0]
    assert from_pykan("saved").in_features == 2


def test_an_anonymous_function_converts_only_live():
    model, x = trained([2, 1]), torch.rand(9, 2)
    model.fix_symbolic(0, 0, 0, torch.erf, fit_params_bool=False)
    torch.testing.assert_close(from_pykan(model)(x), model(x), rtol=0, atol=1e-10)
    model.saveckpt("saved")
    with pytest.raises(ValueError, match=r"edge \(0, 0, 0\)"):
        from_pykan("saved")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_checkpoints_never_run_code():
    trained([2, 1]).saveckpt("saved")
    with open("saved_config.yml", "a") as config:
        config.write("device: !!python/object/apply:os.mkdir [ran]\n")
    from_pykan("saved")
    torch.save({"act_fun.0.grid": MakesAFolder()}, "saved_state")
    with pytest.raises(ValueError, match="more than plain data"):
        from_pykan("saved")
    assert not os.path.exists("ran")
    torch.save({}, "saved_state")
    with pytest.raises(ValueError, match="not a whole pykan"):
        from_pykan("saved")
    with pytest.raises(FileNotFoundError):
        from_pykan("absent")
