import copy
import inspect
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch

from kan_kernels.models.kan import KAN
from kan_kernels.workflow.data import create_dataset
from tests.workflow.helpers import (
    QUIET,
    dataset,
    exp_sin,
    fitted_exp_sin,
    model64,
    same_state,
    state,
)


def test_products_multiply_consecutive_sums():
    width = [2, [1, 2], 1]
    model = model64(width, mult_arity=[[], [2, 3], []])
    assert width == [2, [1, 2], 1]
    assert (model.width, model.width_in, model.width_out) == (
        [[2, 0], [1, 2], [1, 0]],
        [2, 3, 1],
        [2, 6, 1],
    )
    x, block = torch.rand(7, 2).double(), model.blocks[0]
    sums = block.splines(x)
    expected = torch.stack([sums[:, 0], sums[:, 1:3].prod(1), sums[:, 3:].prod(1)], 1)
    torch.testing.assert_close(block(x), expected)


def test_it_is_an_ordinary_module():
    model = KAN([3, [2, 1], 2], grid=[3, 7], k=[2, 3])
    assert (model.grid, model.k) == ([3, 7], [2, 3])
    assert model(torch.rand(4, 5, 3)).shape == (4, 5, 2)
    assert model(torch.rand(3)).shape == (2,)
    assert model(torch.rand(0, 3)).shape == (0, 2)
    model(torch.rand(9, 3)).sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in model.parameters() if p.requires_grad)
    assert model.double()(torch.rand(2, 3)).dtype == torch.float64
    assert model.bfloat16()(torch.rand(2, 3)).dtype == torch.bfloat16
    assert not model.eval().training
    assert "lamb_entropy" in inspect.signature(model.fit).parameters


def test_second_derivatives_by_the_input():
    model, x = model64([2, [1, 1], 1]), torch.rand(3, 2).double().requires_grad_()
    assert torch.autograd.gradgradcheck(model, x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"width": [2]}, "at least the inputs"),
        ({"width": [2, 0, 1]}, r"width\[1\]"),
        ({"width": [[1, 1], 1]}, r"width\[0\]"),
        ({"width": [2, [1, 1], 1], "mult_arity": 1}, "mult_arity"),
        ({"width": [2, 1], "grid": [3, 3]}, "grid"),
        ({"width": [2, 1], "k": 9}, "spline_order"),
        ({"width": [2, 1], "gird": 3}, "gird"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        KAN(**arguments)


def test_old_style_train_points_to_fit():
    with pytest.raises(TypeError, match="call fit"):
        KAN([2, 1]).train(dataset(exp_sin, 2), opt="LBFGS")


@pytest.mark.parametrize("options", [{"opt": "LM", "restarts": 2}, {"opt": "Adam", "batch": 32}])
def test_a_seed_fixes_everything_and_leaves_global_generators_alone(options):
    def generators():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before, models = generators(), []
    for seed in (3, 3, 4):
        models.append(KAN([2, 2, 1], seed=seed))
        models[-1].fit(
            create_dataset(exp_sin, 2, seed=1, train_num=99), steps=4, **options, **QUIET
        )
    assert generators() == before
    assert same_state(models[0], state(models[1]))
    assert not same_state(models[0], state(models[2]))


def test_without_a_seed_torch_decides():
    torch.manual_seed(1)
    first, second = KAN([2, 1]), KAN([2, 1])
    torch.manual_seed(1)
    assert same_state(KAN([2, 1]), state(first))
    assert not same_state(second, state(first))


def test_copies_keep_the_sample_and_pickles_do_not():
    model, data = fitted_exp_sin()
    restored = pickle.loads(pickle.dumps(model))
    assert torch.equal(restored(data["test_input"]), model(data["test_input"]))
    assert restored.sample is None
    assert copy.deepcopy(model).sample is not None


def test_a_loaded_state_dict_says_whether_it_was_fitted():
    trained, data = fitted_exp_sin()
    model = model64([2, 1, 1], 20, seed=5)
    assert not model.refine(40).is_fitted
    model.load_state_dict(trained.state_dict())
    assert model.is_fitted
    assert model.fit(data, opt="LBFGS", steps=1, **QUIET)["train_loss"][0] < 1e-3


def test_data_frames_are_read_by_name():
    frame = pd.DataFrame({"age": np.arange(40), "owner": np.arange(40) % 2 == 0})
    model = model64([2, 1])
    model.fit(frame, frame["age"] * 2.0, **QUIET)
    assert torch.equal(model(frame[["owner", "age"]]), model(frame))
    with pytest.raises(ValueError, match="years"):
        model(frame.rename(columns={"age": "years"}))
    with pytest.raises(TypeError, match="'owner'"):
        model(frame.assign(owner="yes"))


def test_create_dataset():
    data = create_dataset(lambda x: x[0] + x[1], 2, [[0, 1], [5, 6]], 30, 20, f_mode="row")
    assert data["test_label"].shape == (20, 1)
    assert (data["train_input"].floor() == torch.tensor([0, 5])).all()
    assert torch.equal(data["train_label"][:, 0], data["train_input"].sum(1))
    scaled = create_dataset(exp_sin, 2, normalize_label=True)["train_label"]
    assert float(scaled.std()) == pytest.approx(1)
    with pytest.raises(ValueError, match="ranges"):
        create_dataset(exp_sin, 2, [[0, 1]] * 3)
