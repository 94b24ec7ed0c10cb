"""What `nn.Linear` does as a module."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import kan_kernels as kk
from tests.drop_in.layers import OnImages, gradients, lively, require
from tests.targets import kernels_used


@pytest.mark.parametrize("leading", [(), (0,), (4, 5)], ids=str)
def test_leading_dimensions(make, leading):
    layer, x = lively(make(6, 3)), torch.randn(*leading, 6)
    with kk.use_backend("reference"):
        expected = gradients(layer, x)
    assert expected[0].shape == (*leading, 3)
    torch.testing.assert_close(gradients(layer, x), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors(make, layout):
    layer, parts = make(6, 3), [torch.randn(2, 6), torch.randn(5, 6)]
    y = layer(torch.nested.nested_tensor(parts, layout=layout))
    torch.testing.assert_close(list(y.unbind()), [layer(part) for part in parts])


def test_a_lazily_negated_input(make):
    layer, x = make(1, 3), torch.tensor([[0.3 + 0.7j]]).conj().imag
    assert torch.equal(layer(x), layer(torch.tensor([[-0.7]])))


def test_bad_input_is_named(make):
    layer = make(2, 3)
    with pytest.raises(ValueError, match=r"must have 2 features.*\(4, 3\)"):
        layer(torch.zeros(4, 3))
    with pytest.raises(TypeError, match="x has dtype torch.float64.*torch.float32"):
        layer(torch.zeros(4, 2).double())
    with pytest.raises(TypeError, match="x must be.*torch.int64"):
        layer(torch.zeros(4, 2).long())
    with pytest.raises(TypeError, match="x must be.*ndarray"):
        layer(torch.zeros(4, 2).numpy())
    with pytest.raises(ValueError, match="x is on device meta"):
        layer(torch.zeros(4, 2, device="meta"))
    with pytest.raises(ValueError, match="in_(features|channels).*got 0"):
        make(0, 3)
    with pytest.raises(TypeError, match="dtype.*torch.int32"):
        make(2, 3, dtype=torch.int32)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_input_spoils_its_own_row_only(make, value):
    layer, x = make(6, 3), torch.randn(20, 6)
    clean = layer(x)
    x[7, 1] = value
    y = layer(x)
    assert not y[7].isfinite().any()
    assert torch.equal(y[8:], clean[8:])
    assert torch.equal(y[:7], clean[:7])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("after_linear", [False, True])
def test_autocast(backend, make, dtype, after_linear):
    if backend.is_interpreted and dtype is torch.bfloat16:
        pytest.skip("the interpreter has no bfloat16")
    model = nn.Sequential(*[nn.Linear(6, 6)] * after_linear, make(6, 3)).to(backend.device)
    require(backend, model[-1], dtype)
    x = torch.randn(20, 6, device=backend.device)
    expected = gradients(model, x)
    with torch.autocast(backend.device, dtype):
        found = gradients(model, x)
    assert found[0].dtype is (torch.float32 if isinstance(model[-1], kk.FusedRBFLayer) else dtype)
    for value, exact in zip(found, expected, strict=True):
        assert (value - exact).norm() <= 0.05 * exact.norm()
    assert all(gradient.dtype is torch.float32 for gradient in found[1:])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("first", "later"),
    [(None, None), ("reference", None), (None, "reference"), ("cpu", "reference")],
)
def test_checkpointing_recomputes_on_the_forward_back_end(make, reentrant, first, later):
    layer, x = lively(make(6, 3)), torch.randn(5, 6, requires_grad=True)
    with kk.use_backend(first):
        expected = gradients(layer, x)
        loss = checkpoint(layer, x, use_reentrant=reentrant).double().square().sum()
    with kernels_used() as used:
        if later:
            with kk.use_backend(later):
                loss.backward()
        else:
            loss.backward()
    assert used == (set() if first == "reference" else {"cpu"})
    torch.testing.assert_close([x.grad, *(p.grad for p in layer.parameters())], expected[1:])


def test_inference_mode(make):
    layer, x = make(6, 3), torch.randn(5, 6)
    with torch.inference_mode():
        y, other = layer(x), make(6, 3)
        other.load_state_dict(layer.state_dict())
        assert torch.equal(other(x), y)
    assert torch.equal(gradients(layer, x)[0], y)


def test_each_parameter_may_be_frozen(make):
    """In float64, since a gradient that is wanted alone may come from another kernel."""
    layer, x = lively(make(6, 3)).double(), torch.randn(20, 6).double()
    expected = gradients(layer, x)
    for place, parameter in enumerate(layer.parameters(), 2):
        parameter.requires_grad_(False)
        torch.testing.assert_close(gradients(layer, x), expected[:place] + expected[place + 1 :])
        parameter.requires_grad_(True)
    torch.testing.assert_close(gradients(layer.requires_grad_(False), x), expected[:2])


def test_the_meta_device_and_to_empty(make):
    with torch.device("meta"):
        layer = make(6, 3)
        assert layer(torch.empty(5, 6)).shape == (5, 3)
    direct, x = make(6, 3), torch.randn(5, 6)
    layer.to_empty(device="cpu")
    for each in (layer, direct):
        torch.manual_seed(1)
        each.reset_parameters()
    assert torch.equal(layer(x), direct(x))


def test_copies_and_files_after_a_forward_pass(make, tmp_path):
    layer, x = lively(make(6, 3)), torch.randn(5, 6)
    y = layer(x)
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "layer")
    loaded, assigned = make(6, 3), make(6, 3, device="meta")
    loaded.load_state_dict(safetensors.torch.load_file(tmp_path / "layer"))
    assigned.load_state_dict(layer.state_dict(), assign=True)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded, assigned):
        assert torch.equal(other(x), y)


def test_a_failed_load_changes_nothing(make):
    layer = make(6, 3)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(make(5, 3).state_dict())
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_half_precision_keeps_grids_in_float32(make):
    layer = make(6, 3)
    grids = [buffer.clone() for buffer in layer.buffers()]
    for converted in (layer.half(), layer.to(torch.bfloat16), make(6, 3, dtype=torch.float16)):
        assert {parameter.dtype.itemsize for parameter in converted.parameters()} == {2}
        torch.testing.assert_close(list(converted.buffers()), grids, rtol=0, atol=0)
        assert converted(torch.randn(2, 6).to(next(converted.parameters()))).isfinite().all()


def test_parametrizations_and_pruning_masks_take_effect(make):
    layer, x = make(6, 3), torch.randn(5, 6)
    name = next(layer.named_parameters())[0]
    squashed, masked = copy.deepcopy(layer), copy.deepcopy(layer)
    parametrize.register_parametrization(squashed, name, nn.ReLU())
    prune.custom_from_mask(masked, name, getattr(layer, name) > 0)
    getattr(layer, name).data.relu_()
    assert torch.equal(squashed(x), layer(x))
    assert torch.equal(masked(x), layer(x))


def test_the_output_may_be_changed_in_place(make):
    layer, x = make(6, 3), torch.randn(2, 5, 6)
    if isinstance(layer, kk.FusedRBFLayer):
        pytest.skip("as with torch.exp, backward needs the output")
    found, expected = (gradients(nn.Sequential(layer, nn.ReLU(flag)), x) for flag in (True, False))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("swapped", [0, 1])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformers_fast_paths_do_not_skip_the_layer(make, swapped):
    if isinstance(make(8, 16), OnImages):
        pytest.skip("a convolution never stands in a transformer's linear1")
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(block, 2)
    encoder.layers[swapped].linear1 = lively(make(8, 16))
    x, padding = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [2], [4]])

    def outputs(encoder):
        return encoder.layers[swapped](x), encoder(x, src_key_padding_mask=padding)[~padding]

    expected = outputs(encoder)
    with torch.no_grad():
        torch.testing.assert_close(
            outputs(copy.deepcopy(encoder).eval()), expected, rtol=1e-4, atol=1e-4
        )
    assert not hasattr(make(8, 16), "weight")
