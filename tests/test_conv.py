"""The convolutions against unfolded patches, and every back end's kernels against the reference."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kan_kernels as kk
from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.backends.dense import chunks
from tests.cases import DTYPES
from tests.drop_in.layers import gradients, lively
from tests.targets import TARGETS

CLASSES = {1: kk.FusedKANConv1d, 2: kk.FusedKANConv2d, 3: kk.FusedKANConv3d}
SERVING = [each for each in TARGETS if each.name in ("dense", "cpu")]


class Waves(kk.bases.Basis):
    size = 3

    def __init__(self):
        super().__init__()
        self.rates = nn.Parameter(torch.tensor([0.5, 1.0, 2.0]))

    def forward(self, x):
        return torch.cos(x.unsqueeze(-1) * self.rates)


KINDS = {
    "cubic": lambda: {},
    "tapered": lambda: {"grid_size": 9, "spline_order": 5, "outside": "taper"},
    "gelu": lambda: {"base_activation": "gelu", "spline_order": 1},
    "chebyshev": lambda: {"basis": kk.bases.Chebyshev(3), "base_activation": None},
    "fourier": lambda: {"basis": kk.bases.Fourier(2)},
    "gaussian": lambda: {"basis": kk.bases.Gaussian(16)},
    "custom": lambda: {"basis": Waves()},
}


def unfolded(layer, x):
    """The definition: each tap's own linear layer of edges on that tap's pixels of the patches."""
    margins = []
    for axis in reversed(range(layer.axes)):
        total = layer.dilation[axis] * (layer.kernel_size[axis] - 1)
        named = {"same": [total // 2, total - total // 2], "valid": [0, 0]}
        margins += named.get(layer.padding) or [layer.padding[axis]] * 2
    mode = layer.padding_mode.replace("zeros", "constant")
    patches = F.pad(torch.stack([x, torch.ones_like(x)]).flatten(0, 1), margins, mode)
    for axis, (taps, stride, step) in enumerate(
        zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    ):
        patches = patches.unfold(2 + axis, step * (taps - 1) + 1, stride)[..., ::step]
    patches, inside = patches.flatten(-layer.axes).movedim(1, -1).chunk(2)  # (..., tap, in)

    if layer.basis is None:
        values = kk.functional.bspline_basis(
            patches, layer.knots, layer.spline_order, outside=layer.outside
        )
    else:
        values = layer.basis(patches)
    taps = math.prod(layer.kernel_size)
    weights = layer.coefficients
    if layer.spline_scale is not None:
        weights = weights * layer.spline_scale[:, None]
    phi = torch.einsum("...tic,icto->...tio", values, weights.unflatten(2, (taps, -1)))
    if layer.base_weight is not None:
        activated = getattr(F, layer.base_activation)(patches)
        phi = phi + activated[..., None] * layer.base_weight.unflatten(1, (taps, -1)).movedim(0, 1)
    y = (phi * inside[..., None]).sum(-3).unflatten(-2, (layer.groups, -1)).sum(-2).flatten(-2)
    return (y if layer.bias is None else y + layer.bias).movedim(-1, 1)


class Unfolded(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        with kk.use_backend("reference"):
            return unfolded(self.layer, x)


@st.composite
def layers_and_images(draw):
    axes, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 5]))

    def per_axis(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(axes))

    kernel_size, dilation = per_axis(1, 5 - axes), per_axis(1, 3)
    padding = draw(st.sampled_from([None, None, "same", "valid"])) or per_axis(0, 3)
    stride = 1 if padding == "same" else per_axis(1, 4)
    if padding == "valid" and draw(st.booleans()):  # patches that tile the image
        stride, dilation = kernel_size, (1,) * axes
    mode = draw(st.sampled_from(["zeros", "zeros", "zeros", "reflect", "replicate", "circular"]))
    channels = [groups * draw(st.sampled_from(each)) for each in ([1, 2, 3], [1, 2, 8, 11])]
    torch.manual_seed(draw(st.integers(0, 99)))
    layer = CLASSES[axes](
        *channels, kernel_size, stride, padding, dilation, groups, draw(st.booleans()), mode,
        dtype=torch.float64, **KINDS[draw(st.sampled_from(list(KINDS)))](),
    )  # fmt: skip
    size = []
    for axis, extra in enumerate(per_axis(0, 4)):
        reach = dilation[axis] * (kernel_size[axis] - 1) + 1
        margin = 0 if isinstance(padding, str) else padding[axis]
        least = reach - 2 * margin if mode == "zeros" else max(reach, margin + 1)
        size.append(max(least, 1) + extra)
    x = torch.randn(draw(st.integers(1, 3)), *size, channels[0], dtype=torch.float64).movedim(-1, 1)
    return lively(layer), x if draw(st.booleans()) else x.contiguous()


@settings(max_examples=100)
@given(layers_and_images(), st.sampled_from([1, 150, 1 << 20]))
def test_every_argument_against_unfolded_patches(case, chunk):
    layer, x = case
    expected = gradients(Unfolded(layer), x)
    with mock.patch.object(chunks, "CPU_VALUES", chunk):
        for backend in ("reference", "dense", None):
            with kk.use_backend(backend):
                torch.testing.assert_close(gradients(layer, x), expected)


def check(target, layer, x, order=1):
    names, values = zip(*lively(layer).to(target.device).named_parameters(), strict=True)

    def function(x, *values):
        state = dict(zip(names, values, strict=True))
        knots = layer.knots.double() if x.dtype is torch.float64 else layer.knots
        return torch.func.functional_call(layer, state | {"knots": knots}, x)

    with target.forced(), target.running():
        assert not mismatches(
            derivatives(function, order), [x.to(values[0]).requires_grad_(), *values]
        )


@pytest.mark.parametrize("target", SERVING, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["cubic", "chebyshev"])
def test_dtypes(target, dtype, kind):
    layer = kk.FusedKANConv2d(6, 20, 3, padding=1, groups=2, dtype=dtype, **KINDS[kind]())
    check(target, layer, torch.randn(3, 6, 7, 9))


@pytest.mark.parametrize("target", SERVING, ids=str)
@pytest.mark.parametrize("kind", ["cubic", "fourier"])
def test_derivatives_to_the_third_order(target, kind):
    layer = kk.FusedKANConv2d(4, 10, 3, (1, 2), 1, groups=2, dtype=torch.float64, **KINDS[kind]())
    check(target, layer, torch.randn(2, 4, 4, 5), order=3)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ((2, 5, 3, 1, 2, 2), (1, 2, 61, 47)),  # tasks that meet inside an image
        ((3, 4, 5, 2, 6), (2, 3, 2500)),
        ((2, 3, 3, 1, 1), (1, 2, 1, 30, 40)),
        (
            (20, 130, 3, 1, 1),
            (30, 20, 3, 2),
        ),  # several panels, and more outputs than one pass takes
        ((48, 48, 3, 1, 1, 1, 48), (3, 48, 9, 9)),  # groups shared out among threads
    ],
    ids=str,
)
def test_threads_and_tiles(threads, arguments, shape, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer = lively(CLASSES[len(shape) - 2](*arguments, dtype=torch.float64))
    x = torch.randn(shape, dtype=torch.float64)
    with kk.use_backend("reference"):
        expected = gradients(layer, x)
    torch.testing.assert_close(gradients(layer, x), expected)


@pytest.mark.parametrize("kind", ["cubic", "gelu", "custom"])
@pytest.mark.parametrize("backend", ["reference", "dense", None])
def test_shapes_and_memory_formats_are_those_of_torch(kind, backend):
    formats = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d}
    for axes, last in formats.items():
        layer = CLASSES[axes](3, 4, 2, padding="same", **KINDS[kind]()).to(memory_format=last)
        x = torch.randn(2, 3, *range(4, 4 + axes))
        with kk.use_backend(backend):
            y, y_last = layer(x), layer(x.contiguous(memory_format=last))
            torch.testing.assert_close(layer(x[1]), y[1])
            empty = gradients(layer, x[:0])
        assert y.shape == (2, 4, *x.shape[2:])
        assert y.is_contiguous()
        assert y_last.is_contiguous(memory_format=last)
        torch.testing.assert_close(y_last, y)
        assert empty[0].shape == (0, *y.shape[1:])
        assert not any(gradient.any() for gradient in empty[1:])


@pytest.mark.parametrize("backend", ["dense", "cpu"])
def test_a_non_finite_pixel_spoils_only_the_outputs_that_read_it(backend):
    layer, x = kk.FusedKANConv2d(4, 6, 3, padding=1, groups=2), torch.randn(2, 4, 6, 6)
    x[1, 3, 0, 2] = math.inf
    spoiled = torch.zeros(2, 6, 6, 6, dtype=torch.bool)
    spoiled[1, 3:, :2, 1:4] = True
    with kk.use_backend(backend):
        assert torch.equal(~layer(x).isfinite(), spoiled)


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        sizes = (each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        self.values = max(self.values, *sizes, 0)
        return result


@pytest.mark.parametrize("batch", [1, 16])
def test_a_custom_basis_is_evaluated_in_bounded_chunks(batch, monkeypatch):
    monkeypatch.setattr(chunks, "CPU_VALUES", 1000)
    layer, x = kk.FusedKANConv1d(8, 2, 3, basis=Waves()), torch.randn(batch, 8, 320 // batch)
    with LargestTensor() as largest:
        gradients(layer, x)
    assert largest.values == x.numel()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"in_channels": 0}, "in_channels must be an integer of at least 1"),
        ({"kernel_size": (3, 3, 3)}, "kernel_size must be one integer or 2"),
        ({"kernel_size": 2.0}, "kernel_size must be an integer"),
        ({"stride": (1, 0)}, "stride must be an integer of at least 1"),
        ({"padding": -1}, "padding must be an integer of at least 0"),
        ({"padding": "full"}, "Invalid padding string"),
        ({"padding": "same", "stride": 2}, "not supported for strided"),
        ({"padding_mode": "wrap"}, "padding_mode must be one of"),
        ({"groups": 3}, "in_channels must be divisible by groups"),
        ({"groups": 4}, "out_channels must be divisible by groups"),
        ({"spline_order": 9}, "spline_order must be"),
        ({"basis": kk.bases.Fourier(2), "grid_size": 9}, "grid_size is an option of the splines"),
    ],
    ids=str,
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        kk.FusedKANConv2d(**{"in_channels": 4, "out_channels": 6, "kernel_size": 3} | arguments)


@pytest.mark.parametrize("kind", ["cubic", "custom"])
def test_bad_input_is_named(kind):
    layer, x = kk.FusedKANConv2d(2, 3, 3, dilation=2, **KINDS[kind]()), torch.zeros(1, 2, 5, 5)
    for bad, error, message in [
        (x[:, :1], ValueError, r"must have 2 channels.*got \(1, 1, 5, 5\)"),
        (x[None], ValueError, r"\(batch, 2, height, width\) or"),
        (x[..., :4], ValueError, r"size \(5, 4\).*too small"),
        (x.to("meta"), ValueError, "x is on device meta"),
        (x.double(), TypeError, "x has dtype torch.float64"),
        (x.byte(), TypeError, "x must be.*torch.uint8"),
        (x.numpy(), TypeError, "x must be.*ndarray"),
    ]:
        with pytest.raises(error, match=message):
            layer(bad)


def test_a_state_with_another_geometry_is_refused():
    state = kk.FusedKANConv2d(2, 3, (1, 3)).state_dict()
    with pytest.raises(RuntimeError, match="kernel_size"):
        kk.FusedKANConv2d(2, 3, (3, 1)).load_state_dict(state)


@pytest.mark.parametrize("groups", [1, 16])
def test_outputs_start_about_as_large_as_those_of_torch(groups):
    x = torch.randn(8, 16, 9, 9)
    ours, theirs = (make(16, 64, 3, groups=groups)(x).std() for make in (CLASSES[2], nn.Conv2d))
    assert 0.7 < ours / theirs < 1.4


def test_update_grid_and_refine_keep_the_function():
    layer = kk.FusedKANConv2d(4, 6, 3, padding=1, groups=2, grid_size=8, dtype=torch.float64)
    layer.coefficients.data[:] = torch.linspace(-1, 1, 11)[:, None] * torch.randn(4, 1, 27)
    x = torch.rand(5, 4, 6, 6).double() * torch.arange(1, 5)[:, None, None]
    y, coefficients, random_state = layer(x), layer.coefficients, torch.get_rng_state()
    layer.update_grid(x.numpy())
    assert layer.coefficients is coefficients
    torch.testing.assert_close(layer.knots[:, -4], x.amax((0, 2, 3)))
    torch.testing.assert_close(layer(x), y)
    assert torch.equal(torch.get_rng_state(), random_state)

    finer = lively(layer).refine(16, x[0])
    assert (finer.grid_size, layer.grid_size, finer.coefficients.shape[1]) == (16, 8, 19)
    torch.testing.assert_close(finer(x), layer(x))
    with pytest.raises(TypeError, match="refine needs the spline options.*Fourier"):
        kk.FusedKANConv1d(1, 1, 1, basis=kk.bases.Fourier(2)).refine(3)


@pytest.mark.parametrize("options", [{"grid_size": 7}, {"basis": Waves()}], ids=["spline", "basis"])
def test_replace_conv_keeps_the_function_and_what_it_cannot_convert(options):
    model = nn.Sequential(
        nn.Conv3d(2, 4, (1, 2, 3), padding="same", padding_mode="circular"),
        nn.Flatten(2, 3),
        nn.Conv2d(4, 6, 3, 2, 2, groups=2, bias=False).requires_grad_(False),
        nn.ConvTranspose2d(6, 3, 2),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 3, 1)),
        nn.Flatten(2),
        nn.Conv1d(3, 2, 3, dilation=2),
    )
    x = 3 * torch.randn(2, 2, 3, 4, 5)
    y = model(x)
    with pytest.warns(UserWarning, match=r"replace_conv kept 4 \(ParametrizedConv2d"):
        assert kk.replace_conv(model, **options) is model
    assert [type(model[n]) for n in (6, 2, 0)] == list(CLASSES.values())
    assert not model[2].base_weight.requires_grad
    assert model[0].basis is None or model[0].basis is not model[2].basis
    torch.testing.assert_close(model(x), y)
    with pytest.raises(ValueError, match="selects no nn.Conv1d"):
        kk.replace_conv(model, "3")
    with pytest.raises(TypeError, match="conv must be an nn.Conv1d, got Conv2d"):
        kk.FusedKANConv1d.from_conv(nn.Conv2d(1, 1, 1))
