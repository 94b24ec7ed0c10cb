import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from kan_kernels.layers import library
from kan_kernels.models.kan import KAN
from tests.workflow.helpers import QUIET, fitted_exp_sin, model64, same_state, state


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.kan"


def rewrite(path, header=None, **arrays):
    with np.load(io.BytesIO(path.read_bytes())) as old:
        arrays = dict(old) | arrays
    text = json.dumps(json.loads(arrays["header"].tobytes()) | (header or {}))
    with open(path, "wb") as file:
        np.savez(file, **arrays | {"header": np.frombuffer(text.encode(), np.uint8)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_everything_survives(path, dtype):
    model = KAN(
        [3, [3, 1], 2], [3, 4], [2, 3], 7, base_fun="tanh", outside="taper", sb_trainable=False
    )
    x = torch.rand(80, 3)
    model.fit(x, x[:, :2] * 50, opt="Adam", steps=3, **QUIET)
    model = model.prune_node(active_neurons_id=[[0, 3]]).prune_input(active_inputs=[0, 2]).refine(6)
    model.remove_edge(0, 0, 1)
    model.blocks[1].set_edge(1, 0, (library.find_function("sin"), torch.rand(4)))
    model.feature_names = ["a", "$b", "größe"]
    model.to(dtype).eval().save(path)
    loaded = KAN.load(str(path))
    assert torch.equal(loaded(x), model(x))
    assert repr(loaded) == repr(model)
    assert (loaded.feature_names, loaded.training, loaded.dtype) == (
        model.feature_names,
        False,
        dtype,
    )
    for each in (model, loaded):  # the seed and what is frozen, too
        each.fit(x, x[:, 1:], opt="Adam", steps=3, batch=9, **QUIET)
    assert same_state(loaded, state(model))
    assert [entry.name for entry in path.parent.iterdir()] == ["model.kan"]


def test_a_file_of_format_1_loads_whole():
    model = KAN.load(Path(__file__).parents[1] / "data/format_1.kan")
    x = torch.tensor([[10, 0, 0.5], [45, 9, 1.5], [70, 0, -1]], dtype=torch.float64)
    expected = x.new_tensor([[2.9881258265855], [4.1599495573050], [2.9753841990144]])
    torch.testing.assert_close(model(x), expected, rtol=1e-12, atol=0)
    assert (model.width, model.grid, model.k) == ([[2, 0], [1, 1], [1, 0]], [3, 4], [2, 3])
    assert (model.feature_names, model.input_id) == (["age", "unused", "größe"], [0, 2])
    assert (model.seed, model.fit_count, model.is_fitted) == (7, 1, True)
    assert model.blocks[1].function_on(0, 0).name == "sin"
    assert not model.blocks[0].splines.base_weight.requires_grad


def test_the_file_holds_no_training_rows_and_the_model_works_without(path):
    model, data = fitted_exp_sin()
    model.save(path)
    content = path.read_bytes()
    assert sum(value.tobytes() in content for value in data["train_input"].numpy().flat) == 0
    loaded = KAN.load(path).prune().refine(40)
    torch.testing.assert_close(loaded(data["test_input"]), model(data["test_input"]))


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    model64([2, 1]).save(path)
    before = path.read_bytes()

    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        model64([3, 1]).save(path)
    assert path.read_bytes() == before
    assert len(list(path.parent.iterdir())) == 1


def test_what_could_not_be_restored_is_refused(path):
    anonymous, extended = KAN([1, 1]), KAN([1, 1])
    anonymous.blocks[0].set_edge(0, 0, (library.find_function(torch.erf), torch.ones(4)))
    extended.dropout = nn.Dropout()
    for model in (KAN([1, 1], base_fun=torch.sin), anonymous, extended):
        with pytest.raises(ValueError, match="cannot save"):
            model.save(path)
    assert not path.exists()


def test_a_users_function_must_be_the_same_on_loading(path, monkeypatch):
    monkeypatch.setitem(library.LIBRARY, "bump", None)
    library.add_symbolic("bump", torch.erf)
    model = KAN([1, 1])
    model.blocks[0].set_edge(0, 0, (library.find_function("bump"), torch.ones(4)))
    model.save(path)
    assert torch.equal(KAN.load(path)([0.3]), model([0.3]))
    library.add_symbolic("bump", torch.erfc)
    with pytest.raises(ValueError, match="different function named 'bump'"):
        KAN.load(path)
    del library.LIBRARY["bump"]
    with pytest.raises(ValueError, match="call add_symbolic first"):
        KAN.load(path)


def test_damage_is_reported_or_harmless(path):
    model = model64([2, 2, 1])
    model.save(path)
    content, refused = path.read_bytes(), 0
    for place in range(0, len(content), 53):
        path.write_bytes(content[:place])
        with pytest.raises(ValueError, match="damaged"):
            KAN.load(path)
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x11]) + content[place + 1 :])
        refused += 1
        with contextlib.suppress(ValueError):
            assert same_state(KAN.load(path), state(model))  # a time stamp, say
            refused -= 1
    assert refused > len(content) / 53 / 2


def test_newer_and_foreign_files(path):
    model64([2, 1]).save(path)
    rewrite(path, {"version": 3})
    with pytest.raises(ValueError, match="version 3.*upgrade"):
        KAN.load(path)
    rewrite(path, {"version": 2}, **{"layers.0.gain": np.array([{"a": 1}], dtype=object)})
    with pytest.raises(ValueError, match="allow_pickle"):
        KAN.load(path)
    torch.save(model64([2, 1]).state_dict(), path)
    with pytest.raises(ValueError, match="not from KAN.save"):
        KAN.load(path)
    with pytest.raises(FileNotFoundError):
        KAN.load(path.with_name("absent"))
