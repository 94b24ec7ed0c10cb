"""A module's function is in its state dict, and nothing changes it unasked."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils

import kan_kernels as kk
from kan_kernels.layers import library
from kan_kernels.layers.state import RECORD_KEY
from tests.workflow.helpers import (
    QUIET,
    each_network,
    quick_fit,
    same_state,
    state,
    table,
    unexplained,
)


def through_safetensors(module):
    return safetensors.torch.load(safetensors.torch.save(module.state_dict()))


def with_edges(*functions):
    model = kk.KAN([3, 2], seed=0)
    for source, function in enumerate(functions):
        model.blocks[0].set_edge(source, 1, (library.find_function(function), torch.rand(4)))
    return model


@pytest.mark.parametrize(
    ("make", "option", "first", "second"),
    [
        (partial(kk.FusedKANLayer, 3, 2), "outside", "taper", "linear"),
        (partial(kk.FusedKANLayer, 3, 2), "base_activation", "identity", "silu"),
        (partial(kk.FusedKANLayer, 3, 2), "base_activation", lambda x: x.sin(), lambda x: x.cos()),
        (partial(kk.GroupKANLayer, 3, 2), "base_activation", nn.ELU(0.5), nn.ELU(2.0)),
        (partial(kk.FusedFastKANLayer, 3, 2), "base_activation", "relu", "tanh"),
        (partial(kk.FusedRBFLayer, 3, 2), "kernel", "inverse_multiquadric", "gaussian"),
        (partial(kk.MRBFN, [3, 3, 1]), "connections", "residual", "plain"),
        (partial(kk.KAN, [3, 2, 1]), "base_fun", "gelu", "silu"),
        (partial(kk.KAN, [3, [0, 2]]), "mult_arity", [[], [2, 3]], [[], [3, 2]]),
    ],
)
def test_other_options_are_refused_and_the_same_ones_load(make, option, first, second):
    saved, same, other = (make(**{option: value}) for value in (first, first, second))
    tensors, before, x = through_safetensors(saved), state(other), torch.randn(9, 3)
    same.load_state_dict(tensors)
    assert torch.equal(same(x), saved(x))
    with pytest.raises(RuntimeError, match="option mismatch"):
        other.load_state_dict(tensors, strict=False)
    assert same_state(other, before)
    other.load_state_dict({k: v for k, v in tensors.items() if not k.endswith(RECORD_KEY)})


@pytest.mark.parametrize("start", [(), ("exp", "abs"), ("x^2", "x", "cos")], ids=len)
@pytest.mark.parametrize("edges", [(), ("sin", "tanh")], ids=len)
def test_symbolic_edges_are_restored(start, edges):
    saved, fresh, x = with_edges(*edges), with_edges(*start), torch.randn(9, 3)
    affine = fresh.blocks[0].symbolic.affine
    fresh.load_state_dict(through_safetensors(saved))
    assert torch.equal(fresh(x), saved(x))
    assert (fresh.blocks[0].symbolic.affine is affine) == (len(start) == len(edges))


def test_an_edge_with_the_users_code_needs_that_code():
    saved, same = with_edges(lambda x: x.erf()), with_edges(lambda x: torch.erf(x))
    same.load_state_dict(saved.state_dict())
    assert torch.equal(same([1.0, 2, 3]), saved([1.0, 2, 3]))
    for other in (with_edges(lambda x: x.erfc()), with_edges()):
        before = state(other)
        with pytest.raises(ValueError, match="function"):
            other.load_state_dict(saved.state_dict())
        assert same_state(other, before)


def test_the_columns_in_use_are_restored():
    pruned, fresh = kk.KAN([3, 1]).prune_input(active_inputs=[0, 2]), kk.KAN([2, 1])
    fresh.load_state_dict(pruned.state_dict())
    assert torch.equal(fresh([1.0, 2, 3]), pruned([1.0, 2, 3]))


@each_network
def test_units_names_and_facts_survive_every_way_of_saving(build, tmp_path):
    x, y = table(100)
    frame = pd.DataFrame({"day": 2.46e6 + x[:, 0], "größe": np.exp(8 * x[:, 1]), "one": 1})
    model = quick_fit(build(3), frame, pd.Series(y, name="cost"))
    model.save(tmp_path / "model")
    loaded, assigned = build(3, seed=1), build(3, seed=1).to("meta")
    loaded.load_state_dict(through_safetensors(model))
    assigned.load_state_dict(state(model), assign=True)
    from_file = type(model).load(tmp_path / "model")
    for other in (loaded, assigned, from_file, pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(frame.iloc[:, ::-1]), model(frame))
        assert (other.is_fitted, other.fit_count, other.target_names) == (True, 1, ["cost"])
    assert (loaded.seed, from_file.seed) == (1, 0)
    loaded.load_state_dict(build(3).state_dict())
    assert same_state(loaded, state(build(3)))


@pytest.mark.parametrize(
    "model",
    [
        kk.FastKAN([2, 5, 1], bias=False, num_grids=4, base_activation=None, dtype=torch.float64),
        kk.MRBFN([2, 3, 4, 1], "residual", per_dimension_sigma=True, kernel="inverse_quadratic"),
        kk.MRBFN([2, 3, 4, 1], "dense", dtype=torch.bfloat16).requires_grad_(False).eval(),
    ],
    ids=["FastKAN", "residual", "dense"],
)
def test_a_networks_file_holds_its_options(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model")
    assert (repr(loaded), loaded.training) == (repr(model), model.training)
    assert torch.equal(loaded([0.3, 2]), model([0.3, 2]))
    assert len({weight.requires_grad for m in (loaded, model) for weight in m.parameters()}) == 1
    with pytest.raises(ValueError, match=rf"read it with {type(model).__name__}\.load"):
        kk.KAN.load(tmp_path / "model")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_states_can_be_averaged_and_checkpointed_in_place(tmp_path):
    first, second, mean = (kk.FastKAN([2, 3, 1]) for _ in range(3))
    states = first.state_dict(), second.state_dict()
    mean.load_state_dict({k: (states[0][k].float() + states[1][k]) / 2 for k in states[0]})
    assert torch.equal(mean.layers[0].bias, (first.layers[0].bias + second.layers[0].bias) / 2)
    quick_fit(first, pd.DataFrame(table(60)[0], columns=["a", "b"]), table(60)[1])
    dcp.save(first.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    dcp.load(states[1], checkpoint_id=tmp_path, no_dist=True)
    second.load_state_dict(states[1])
    assert same_state(second, state(first))


def test_a_moving_average_of_the_buffers_keeps_the_function():
    x, y = table(60)
    x = np.c_[x, np.zeros(60)]
    model = quick_fit(kk.KAN([3, 1]), x, y)
    average = swa_utils.AveragedModel(
        model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5), use_buffers=True
    )
    for _ in range(2):
        average.update_parameters(model)
    torch.testing.assert_close(average(x), model(x))


def test_a_damaged_record_is_refused():
    layer = kk.FusedKANLayer(2, 2)
    with pytest.raises(RuntimeError, match="damaged"):
        layer.load_state_dict(state(layer) | {RECORD_KEY: torch.zeros(8, dtype=torch.uint8)})


@each_network
def test_touching_new_weights_leaves_the_scaling_on(build):
    x, y = table(200)
    x, y, model = x * [1e-4, 3e3] + [0, 1e5], 50 * y - 900, build(2)
    model.load_state_dict(build(2, seed=5).state_dict())
    next(model.parameters()).data.mul_(0.9)
    assert unexplained(quick_fit(model, x, y), x, y) < 0.01


@pytest.mark.parametrize("how", ["trained", "declared"])
def test_weights_from_another_loop_are_kept(how):
    x, y = map(torch.tensor, table(100))
    model = kk.KAN([2, 1], seed=0)
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(60 if how == "trained" else 0):
        optimiser.zero_grad()
        (model(x)[:, 0] - y).square().mean().backward()
        optimiser.step()
    model.is_fitted, before = how == "declared", model.predict(x)
    model.fit(x, y, opt="Adam", lr=1e-6, steps=1, **QUIET)
    np.testing.assert_allclose(model.predict(x), before, atol=0.02)


@each_network
def test_a_first_fit_that_fails_changes_nothing(build):
    def interrupt(output, labels):
        if torch.is_grad_enabled():
            raise KeyboardInterrupt
        return (output - labels).abs().mean()

    (x, y), model = table(60), build(2)
    before = state(model)
    with pytest.raises(KeyboardInterrupt):
        model.fit(np.exp(9 * x), y, loss_fn=interrupt, **QUIET)
    assert same_state(model, before)


def test_in_place_edits_keep_an_optimiser_working():
    model, x = with_edges("sin", "tanh"), torch.randn(30, 3)
    weights = list(model.parameters())
    optimiser = torch.optim.Adam(weights, 0.01)
    for edit in (
        lambda: model.prune_edge(0.2, x, verbose=False),
        lambda: model.remove_edge(0, 0, 1, x),
        lambda: model.remove_node(0, 1, x),
        lambda: model.update_grid(x),
    ):
        edit()
        assert [id(weight) for weight in model.parameters()] == [id(weight) for weight in weights]
        before = model(x)
        before.sum().backward()
        optimiser.step()
        assert not torch.equal(model(x), before)
    assert not model.blocks[0].active[:2, 1].any()


@each_network
@pytest.mark.parametrize("offset", [2460000.123, 1.7e12])
def test_narrowing_the_dtype_keeps_the_digits_of_dates(build, offset):
    x, y = table(100)
    x = x + [offset, 0]
    model, narrow = quick_fit(build(2).double(), x, y), build(2)
    expected = model.predict(x)
    narrow.load_state_dict(model.state_dict())
    for each in (narrow, copy.deepcopy(model).float()):
        assert each.predict(x).dtype == np.float32
        np.testing.assert_allclose(each.predict(x), expected, atol=2e-3)


@each_network
def test_inputs_of_any_real_dtype_agree(build):
    x, y = table(100)
    seconds = (1_700_000_000 + 100 * x).astype(np.int64)
    model = quick_fit(build(2), seconds, y)
    for same in (seconds, torch.tensor(seconds), seconds.tolist(), pd.DataFrame(seconds)):
        assert torch.equal(model(same), model(seconds.astype(float)))
    with pytest.raises(TypeError, match="complex"):
        model(torch.ones(3, 2, dtype=torch.cfloat))


@each_network
@pytest.mark.parametrize("rows", [4, 10_000])
def test_every_layer_is_called_through_its_hooks(build, rows):
    model = build(2)
    layers = [part for part in model.modules() if hasattr(part, "in_features")]
    for layer in layers:
        calls = []
        with layer.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
            model(torch.rand(rows, 2))
        assert calls == [1]


def test_torchs_masks_and_parametrizations_hold_through_a_fit():
    (x, y), kan, rbfn = table(100), kk.KAN([2, 3, 1], seed=0), kk.RBFN([2, 20, 1], seed=0)
    splines = prune.random_unstructured(kan.blocks[0].splines, "coefficients", 0.3)
    parametrizations.spectral_norm(rbfn.read_out)
    for model in (kan, rbfn):
        model.fit(x, y, **({"steps": 5} if model is kan else {}), **QUIET)
        assert unexplained(model, x, y) < 0.05
    assert not splines.coefficients[splines.coefficients_mask == 0].any()
    assert rbfn.read_out.weight.norm().item() == pytest.approx(1)
    with pytest.raises(ValueError, match="parametrized or masked"):
        kan.fit(x, y, opt="LM")
    for edit in (kan.prune, partial(kan.refine, 6), partial(splines.update_grid, x)):
        with pytest.raises(ValueError, match="first remove the parametrizations"):
            edit()


@each_network
def test_a_seed_holds_in_threads_and_leaves_torchs_generator_alone(build):
    before = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(build, [20] * 24))
    assert all(same_state(model, state(models[0])) for model in models)
    assert torch.equal(torch.get_rng_state(), before)
