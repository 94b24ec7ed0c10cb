"""FusedKANLayer's options, starting values and conversions from nn.Linear."""

import copy

import pytest
import torch
from torch import nn

import kan_kernels as kk
from kan_kernels.functional import bspline_basis, kan_linear
from tests.cases import make_inputs, make_knots
from tests.drop_in.layers import lively


def test_the_state_has_the_documented_shapes():
    state = kk.FusedKANLayer(2, 7, grid_size=4, spline_order=2).state_dict()
    assert {name: tuple(value.shape) for name, value in state.items()} == {
        "knots": (2, 9),
        "coefficients": (2, 6, 7),
        "spline_scale": (2, 7),
        "base_weight": (2, 7),
        "bias": (7,),
        "_extra_state": (512,),
    }
    torch.testing.assert_close(state["knots"][1], torch.linspace(-2, 2, 9))
    bare = kk.FusedKANLayer(2, 7, bias=False, base_activation=None)
    assert set(bare.state_dict()) == {"knots", "coefficients", "spline_scale", "_extra_state"}


@pytest.mark.parametrize("kind", [kk.FusedKANLayer, kk.GroupKANLayer])
@pytest.mark.parametrize("activation", ["silu", "identity", "relu", None])
@pytest.mark.parametrize("grid", [3, 200])
def test_outputs_start_about_as_large_as_a_linear_layers(kind, activation, grid):
    x = torch.randn(500, 100)
    ratio = (
        kind(100, 50, grid_size=grid, base_activation=activation)(x).std()
        / nn.Linear(100, 50)(x).std()
    )
    assert 0.7 < ratio < 1.4


def test_any_activation_may_be_the_base():
    x = torch.randn(9, 3)
    kept = x.clone()
    layer = kk.FusedKANLayer(3, 2, base_activation=nn.ReLU(inplace=True))
    spline = kan_linear(x, layer.knots, layer.coefficients, layer.spline_scale, None, layer.bias)
    torch.testing.assert_close(layer(x), spline + kept.relu() @ layer.base_weight)
    assert torch.equal(x, kept)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("grid_size", 0), ("grid_size", 2.5), ("spline_order", 0), ("spline_order", 6),
        ("grid_range", (1, 1)), ("grid_range", (0, float("inf"))), ("grid_range", 3),
        ("grid_range", (1e6, 1000000.01)), ("outside", "clamp"), ("base_activation", "swish"),
        ("base_activation", nn.SiLU),
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_option_is_named_with_its_value(name, value):
    with pytest.raises(ValueError, match=name) as error:
        kk.FusedKANLayer(2, 2, **{name: value})
    assert repr(value) in str(error.value)


@pytest.mark.parametrize(
    ("place", "spoil", "message"),
    [
        (1, lambda t: t[:2], r"knots and coefficients.*\(2, 12\)"),
        (1, lambda t: t[:, :9], "spline_order 0"),
        (1, lambda t: t.to("meta"), "knots is on device meta"),
        (2, lambda t: t.long(), "coefficients must be.*int64"),
        (3, lambda t: t.T, r"spline_scale must have shape \(3, 4\), got \(4, 3\)"),
        (4, lambda t: t.double(), "base_weight has dtype torch.float64"),
        (5, lambda t: t.to("meta"), "bias is on device meta"),
    ],
)
def test_a_bad_tensor_is_named(place, spoil, message):
    inputs = make_inputs(5, 3, 4)
    inputs[place] = spoil(inputs[place])
    with pytest.raises((TypeError, ValueError), match=message):
        kan_linear(*inputs)


def test_bad_basis_arguments_are_named():
    with pytest.raises(ValueError, match=r"knots must have shape.*\(2, 7\)"):
        bspline_basis(torch.zeros(3, 2), torch.zeros(2, 7), 3)
    with pytest.raises(ValueError, match="x must have 2 features"):
        bspline_basis(torch.zeros(3, 1), make_knots(2, 5, 3), 3)


@pytest.mark.parametrize("spoiled", [-5.0, float("nan")])
def test_bad_knots_are_not_loaded(spoiled):
    layer, state = kk.FusedKANLayer(3, 2), kk.FusedKANLayer(3, 2).state_dict()
    before = copy.deepcopy(layer.state_dict())
    state["knots"][1, 4] = spoiled
    with pytest.raises(ValueError, match="knots must .* but input 1"):
        layer.load_state_dict(state)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_changed_knots_and_weights_are_used_at_once(backend):
    layer, other = (lively(kk.FusedKANLayer(3, 2, device=backend.device)) for _ in range(2))
    other.knots.copy_(make_knots(3, 5, 3))
    x = torch.randn(20, 3, device=backend.device)
    layer(x)
    for own, value in zip(layer.state_dict().values(), other.state_dict().values(), strict=True):
        own.data.copy_(value)
    assert torch.equal(layer(x), other(x))


@pytest.mark.parametrize("bias", [True, False])
def test_from_linear_is_that_map_everywhere_and_then_learns(bias):
    linear = nn.Linear(3, 4, bias, dtype=torch.float64)
    layer = kk.FusedKANLayer.from_linear(linear, grid_size=7)
    x = torch.cat([torch.randn(50, 3), torch.tensor([[100, -100, 1e30]])]).double()
    torch.testing.assert_close(layer(x), linear(x), rtol=1e-13, atol=1e-13)
    layer(x[:50]).square().sum().backward()
    assert layer.coefficients.grad.any()


def test_replace_linear_keeps_a_transformers_function_and_leaves_no_dead_module():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    encoder, x = nn.TransformerEncoder(block, 2), torch.randn(3, 5, 8)
    expected = encoder(x)
    assert kk.replace_linear(encoder) is encoder
    y = encoder(x)
    torch.testing.assert_close(y, expected)
    y[..., 0].square().sum().backward()
    layers = [module for module in encoder.modules() if isinstance(module, kk.FusedKANLayer)]
    assert len(layers) == 4
    assert all(layer.coefficients.grad.any() for layer in layers)


def test_replace_linear_keeps_ties_and_reports_what_it_cannot_replace():
    shared, head, hooked = nn.Linear(4, 4), nn.Linear(4, 9), nn.Linear(4, 4)
    model = nn.Sequential(nn.Embedding(9, 4), shared, hooked, shared, head)
    head.weight = model[0].weight
    hooked.register_forward_hook(lambda module, inputs, output: 2 * output)
    tokens = torch.arange(9)
    expected = model(tokens)
    kept = r"2 \(it has forward hooks or backward hooks\), 4 \(0 and 4 have tied"
    with pytest.warns(UserWarning, match=kept):
        kk.replace_linear(model)
    assert isinstance(model[1], kk.FusedKANLayer)
    assert model[1] is model[3]
    assert model[4].weight is model[0].weight
    torch.testing.assert_close(model(tokens), expected)


@pytest.mark.parametrize("where", ["1", ["7", "1*"], lambda name, linear: linear.out_features == 4])
def test_replace_linear_selects(where):
    model = kk.replace_linear(nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4)), where)
    assert [type(module) for module in model] == [nn.Linear, kk.FusedKANLayer]
    with pytest.raises(TypeError, match="its parent must call it"):
        nn.functional.linear(torch.zeros(3), model[1].weight)
    with pytest.raises(AttributeError, match="its parent must call it.*weight.shape"):
        model[1].weight.shape  # noqa: B018
    assert copy.deepcopy(model).double()[1].weight.dtype is torch.float64


def test_replace_linear_reports_a_selected_layer_that_is_never_called():
    with pytest.warns(UserWarning, match=r"out_proj \(its parent never calls it"):
        kk.replace_linear(nn.MultiheadAttention(8, 2), "out_proj")


def test_a_failed_replacement_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4, dtype=torch.complex64))
    with pytest.raises(TypeError, match="complex64"):
        kk.replace_linear(model)
    with pytest.raises(ValueError, match="selects no nn.Linear"):
        kk.replace_linear(model, "mlp.*")
    assert [type(module) for module in model] == [nn.Linear, nn.Linear]


@pytest.mark.filterwarnings("ignore:replace_linear kept lm_head")
def test_replace_linear_in_a_hugging_face_model():
    from transformers import T5Config, T5ForConditionalGeneration  # it inspects `.weight`

    config = T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    model, tokens = T5ForConditionalGeneration(config).eval(), torch.randint(20, (2, 5))
    expected = model(tokens, decoder_input_ids=tokens).logits
    kk.replace_linear(model)
    assert sum(isinstance(module, kk.FusedKANLayer) for module in model.modules()) == 16
    torch.testing.assert_close(model(tokens, decoder_input_ids=tokens).logits, expected)


def test_a_call_that_passed_its_checks_excuses_no_other():
    layer, x = kk.FusedKANLayer(3, 2), torch.randn(4, 3)
    torch.testing.assert_close(layer(x), layer(x))
    with pytest.raises(ValueError, match="3 features"):
        layer(x.T)
    with pytest.raises(TypeError, match="got dtype torch.int32"):
        layer(x.int())
    with pytest.raises(ValueError, match="device meta"):
        layer(x.to("meta"))
    with torch.autocast("cpu"):
        assert layer(x).dtype is torch.bfloat16
    layer.bias.data = torch.zeros(1)
    with pytest.raises(ValueError, match=r"bias must have shape \(2,\)"):
        layer(x)
