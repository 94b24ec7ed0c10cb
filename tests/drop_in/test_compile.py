"""Compilers, tracers and exporters."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import kan_kernels as kk
from kan_kernels.backends.geometry import Geometry, conv_options
from kan_kernels.backends.interface import EdgeInputs
from kan_kernels.backends.reference import piecewise
from kan_kernels.bases.bspline import basis_kind
from kan_kernels.bases.options import GAUSSIAN, LINEAR_SPLINE, EdgeOptions
from tests.cases import make_inputs
from tests.drop_in.layers import LAYERS, gradients, lively
from tests.targets import kernels_used


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_one_graph_serves_every_batch_size_on_the_fused_kernels(make):
    layer = lively(make(6, 3))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with kernels_used() as used, torch._dynamo.config.patch(error_on_recompile=True):
        found = [(x, gradients(compiled, x)) for x in (torch.randn(n, 2, 6) for n in (7, 19, 300))]
    assert used == {"cpu"}
    for x, results in found:
        assert_close(results, gradients(layer, x))


def test_inductor():
    model = lively(nn.Sequential(*(make(6, 6) for make in LAYERS.values())))
    x = torch.randn(9, 6)
    assert_close(gradients(torch.compile(model, fullgraph=True), x), gradients(model, x))


def test_compiled_code_follows_use_backend_autocast_and_transforms(make):
    layer, x = make(6, 3), torch.randn(5, 6)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compiled(x)
    with kk.use_backend("reference"), kernels_used() as used:
        compiled(x)
    assert not used
    with torch.autocast("cpu"):
        assert torch.equal(compiled(x), layer(x))
    slopes = torch.func.vmap(torch.func.jacrev(layer))
    assert_close(torch.compile(slopes, fullgraph=True, backend="aot_eager")(x), slopes(x))


def test_a_compiled_transformer_and_penalty():
    block = kk.replace_linear(nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True))
    lively(block).eval()

    def function(x):
        return block(x), block.linear1.sparsity_penalty(x)

    x = torch.randn(3, 5, 8)
    with torch.no_grad():
        assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_fused_op(make, strict, tmp_path):
    layer = lively(make(6, 3))
    dynamic = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(
        layer, (torch.randn(5, 6),), dynamic_shapes=dynamic, strict=strict
    )
    assert "torch.ops.kan_kernels" in program.graph_module.code
    torch.export.save(program, tmp_path / "layer.pt2")
    x = torch.randn(11, 6)
    assert_close(torch.export.load(tmp_path / "layer.pt2").module()(x), layer(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracers_record_the_kernels(make):
    layer, x = lively(make(6, 3)), torch.randn(5, 6)
    step = make_fx(lambda x: gradients(layer, x))(torch.randn(5, 6))
    assert_close(step(x), gradients(layer, x))
    assert_close(torch.jit.trace(layer, torch.randn(5, 6))(x), layer(x))


def test_a_step_reads_no_value_on_the_host(make):
    layer, x = make(6, 3), torch.randn(5, 6)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:  # it raises on any such read
        found = gradients(layer, mode.from_tensor(x))
    assert [value.shape for value in found] == [value.shape for value in gradients(layer, x)]


def test_onnx_export_uses_standard_operators(tmp_path):
    model = lively(
        nn.Sequential(*(make(6, 6) for make in LAYERS.values()), kk.RBFN([6, 5, 2]))
    ).eval()
    path, dynamic = tmp_path / "model.onnx", ({0: "batch"},)
    program = torch.onnx.export(
        model, (torch.randn(5, 6),), path, dynamic_shapes=dynamic, verbose=False
    )
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session, x = onnxruntime.InferenceSession(path), 2 * torch.randn(40, 6)
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(torch.from_numpy(y), model(x))


@pytest.mark.parametrize("outside", ["linear", "taper"])
@pytest.mark.parametrize("degree", [1, 3, 5])
@pytest.mark.parametrize(("grid", "spacing"), [(1, "even"), (7, "repeated"), (200, "uneven")])
def test_the_polynomials_that_onnx_gets_equal_the_splines(grid, spacing, degree, outside):
    x, knots, *weights = make_inputs(300, 3, 4, grid, degree, spacing, torch.float64)
    x, knots = (torch.cat([x, 1e6 * x[:5], knots.T]) + 1000, knots + 1000)
    inputs = EdgeInputs(x, None, knots, *weights)
    found = piecewise.forward(EdgeOptions(basis_kind(outside), degree), inputs)
    torch.testing.assert_close(found, kk.functional.kan_linear(x, knots, *weights, outside=outside))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_the_older_onnx_exporter_and_a_wide_layer(tmp_path):
    model = lively(nn.Sequential(kk.FusedKANLayer(3, 40), kk.FusedKANLayer(40, 2, outside="taper")))
    path, x = tmp_path / "model.onnx", torch.randn(11, 3)
    batch = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    torch.onnx.export(model, (x[:5],), path, dynamo=False, **batch)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), model(x))


def op_samples():
    x, knots, *weights = make_inputs(5, 3, 4)
    spline = list(EdgeOptions(LINEAR_SPLINE, 3))
    slopes = list(EdgeOptions(LINEAR_SPLINE, 3, derivative=1))
    centres, log_sigmas = (torch.randn(shape, requires_grad=True) for shape in ((4, 3), 4))
    images = torch.randn(2, 3, 7, requires_grad=True)
    shared, base = (torch.randn(shape, requires_grad=True) for shape in ((2, 8), 2))
    geometry = Geometry((2,), (2,), (1,), (1,), 1)
    conv = list(conv_options(EdgeOptions(LINEAR_SPLINE, 3), geometry, channels_last=False))
    return {
        "edges": (x, x.detach().cos().requires_grad_(), knots, *weights, slopes),
        "conv": (images, None, knots, *weights[:3], weights[3][:2].detach().requires_grad_(), conv),
        "groups": (x, x.detach().cos(), knots[:2], shared, None, base, None, slopes),
        "basis": (x, knots, list(EdgeOptions(GAUSSIAN, 0))),
        "edge_sums": (x, knots, *weights[:3], torch.zeros(3, 4), spline),
        "rbf": (x, centres, log_sigmas, [0]),
        "rbf_readout": (x, centres, log_sigmas, weights[1], None, [1]),
    }


@pytest.mark.parametrize(
    "name", ["edges", "conv", "groups", "basis", "edge_sums", "rbf", "rbf_readout"]
)
def test_opcheck(name):
    *inputs, options = op_samples()[name]
    forward, backward = (getattr(torch.ops.kan_kernels, name + end) for end in ("", "_backward"))
    assert set(torch.library.opcheck(forward, (*inputs, options, "cpu")).values()) == {"SUCCESS"}

    y = forward(*inputs, options, "cpu").detach()
    needs = [value is not None and value.requires_grad for value in inputs]
    saved = [None if value is None else value.detach() for value in inputs] + [y] * (name == "rbf")
    report = torch.library.opcheck(backward, (torch.randn_like(y), *saved, options, "cpu", needs))
    assert set(report.values()) == {"SUCCESS"}
