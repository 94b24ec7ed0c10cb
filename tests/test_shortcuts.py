"""Blocks and FastKAN layers give the same results from one kernel as from their separate steps."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.func import functional_call

import kan_kernels as kk
from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.backends import cpu
from kan_kernels.backends.cpu import fastkan, native, scaled_edges
from kan_kernels.data.units import Warp
from kan_kernels.layers.block import KANBlock
from tests.drop_in.layers import gradients, lively

pytestmark = pytest.mark.skipif(bool(cpu.ABSENCE), reason="needs the C++ kernels")


def make_block(inputs=3, outputs=4, dtype=torch.float64, masked=True, **options):
    block = KANBlock(lively(kk.FusedKANLayer(inputs, outputs, dtype=dtype, **options)))
    for buffer in (block.input_shift, block.gain, block.offset):
        buffer.normal_()
    block.input_scale.uniform_(0.5, 2)
    block.mask.bernoulli_(0.7 if masked else 1)
    return block


def make_fastkan(inputs=5, outputs=4, dtype=torch.float64, **options):
    layer = lively(kk.FusedFastKANLayer(inputs, outputs, dtype=dtype, layernorm=True, **options))
    for parameter in layer.layernorm.parameters():
        torch.nn.init.normal_(parameter)
    return layer


each_kind = pytest.mark.parametrize("make", [make_block, make_fastkan])


@pytest.fixture(params=native.instruction_sets())
def each_instruction_set(request, monkeypatch):
    monkeypatch.setattr(native, "module", native.load(request.param))


@pytest.fixture
def kernel_calls(monkeypatch):
    spy = mock.Mock(side_effect=lambda kernel, *arguments: kernel(*arguments))
    for module in (scaled_edges, fastkan):
        monkeypatch.setattr(module, "forward", partial(spy, module.forward))
    return spy


def check(block, rows, order, by_x=True):
    names = [name for name, _ in block.named_parameters()]
    buffers = dict(block.named_buffers())

    def function(x, *weights):
        like = {k: v.to(x.dtype) if v.is_floating_point() else v for k, v in buffers.items()}
        return functional_call(block, dict(zip(names, weights, strict=True)) | like, x)

    x = torch.randn(rows, block.in_features).to(next(block.parameters())).requires_grad_(by_x)
    assert not mismatches(derivatives(function, order), [x, *block.parameters()])


@pytest.mark.parametrize(
    "shape", [(1, 4, 5), (3, 70, 9), (33, 5, 1), (700, 17, 35), (150, 140, 130)], ids=str
)
@pytest.mark.parametrize("make", [make_block, partial(make_block, masked=False), make_fastkan])
def test_shapes(each_instruction_set, kernel_calls, make, shape):
    check(make(*shape[1:]), shape[0], 1)
    assert kernel_calls.call_count == 1


@each_kind
@pytest.mark.parametrize("shape", [(1, 4, 5), (700, 17, 35), (150, 140, 130)], ids=str)
def test_float32_agrees_with_the_separate_steps(each_instruction_set, kernel_calls, make, shape):
    layer, x = make(*shape[1:], torch.float32), torch.randn(shape[:2])
    fused = gradients(layer, x)
    next(layer.children()).register_forward_hook(lambda *_: None)
    for found, expected in zip(fused, gradients(layer, x), strict=True):
        assert (found - expected).abs().max() <= 5e-6 * expected.abs().max()
    assert kernel_calls.call_count == 1


@each_kind
@pytest.mark.parametrize(("by_x", "order"), [(False, 1), (True, 1), (True, 2)])
def test_any_one_parameter_may_be_trained_alone(make, by_x, order):
    layer = make()
    for parameter in layer.parameters():
        layer.requires_grad_(False)
        parameter.requires_grad_(True)
        check(layer, 20, order, by_x)


@pytest.mark.parametrize("activation", ["silu", "identity"])
@pytest.mark.parametrize("centres", [2, 10, 11])
def test_fastkan_derivatives_to_the_second_order(kernel_calls, centres, activation):
    check(make_fastkan(num_grids=centres, base_activation=activation), 20, 2)
    assert kernel_calls.call_count == (centres <= 10)


@pytest.mark.parametrize("warped", [False, True])
@pytest.mark.parametrize("activation", ["silu", "identity", None])
def test_derivatives_to_the_third_order(kernel_calls, activation, warped):
    block = make_block(base_activation=activation, spline_order=4)
    if warped:
        warp = Warp.neutral(3)._replace(compressed=torch.tensor([True, False, True]))
        block.set_units(block.units._replace(warp=warp))
    check(block, 20, 3)
    assert kernel_calls.call_count == 1


@each_kind
def test_a_batch_of_gradients(make):
    block, x = make(3), torch.randn(5, 3).double()
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(block, x, vectorize=True), jacobian(block, x))


def test_the_input_may_change_in_place_before_the_backward_pass():
    block, x = make_block(3, 3), torch.randn(5, 3).double()
    expected = torch.autograd.grad((x + block(x)).square().sum(), block.splines.coefficients)
    x += block(x)
    torch.testing.assert_close(
        torch.autograd.grad(x.square().sum(), block.splines.coefficients), expected
    )


def test_onnx_gets_the_same_block():
    block, x = make_block(dtype=torch.float32).eval(), torch.randn(9, 3)
    program = torch.onnx.export(block, (x[:5],), dynamic_shapes=({0: "batch"},), verbose=False)
    torch.testing.assert_close(program(x)[0], block(x), atol=1e-4, rtol=1e-4)


def test_a_hook_on_the_splines_still_runs(kernel_calls):
    block, x = make_block(), torch.randn(5, 3).double()
    block.splines.register_forward_hook(lambda module, inputs, y: 0 * y)
    torch.testing.assert_close(block(x), block.offset.expand(5, -1))
    assert not kernel_calls.called


def test_a_gain_that_is_trained_gets_its_gradient():
    block, x = make_block(), torch.randn(5, 3).double()
    block.gain = torch.nn.Parameter(block.gain)
    with kk.use_backend("reference"):
        expected = gradients(block, x)
    torch.testing.assert_close(gradients(block, x), expected)


@pytest.mark.parametrize("name", ["input_shift", "input_scale", "mask", "gain", "offset"])
def test_a_buffer_of_the_wrong_size_never_reaches_the_kernel(kernel_calls, name):
    block = make_block()
    setattr(block, name, getattr(block, name)[:2])
    with pytest.raises(RuntimeError, match="size"):
        block(torch.randn(5, 3).double())
    assert not kernel_calls.called
