"""The dense back end with a fused basis, in half precision, and in many chunks.

The kernel tests run it too, on the plain-torch basis.
"""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kan_kernels as kk
from kan_kernels import functional
from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.backends import costs, cpu
from kan_kernels.backends.dense import chunks, edge_sums, edges, rbf
from kan_kernels.backends.interface import EdgeFields, EdgeSumFields, RbfFields
from kan_kernels.bases.options import LINEAR_SPLINE, EdgeOptions, RbfOptions
from tests.cases import DTYPES, make_inputs
from tests.targets import kernels_used

CUBIC = EdgeOptions(LINEAR_SPLINE, 3)
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Products in the weights' own dtype, and several chunks."""
    monkeypatch.setattr(edges, "product_dtype", lambda weights: weights.dtype)
    monkeypatch.setattr(chunks, "CPU_VALUES", 1000)
    with kk.use_backend("dense"):
        yield


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("options", "frozen"),
    [({}, ()), ({"outside": "taper", "base_activation": "identity"}, (2,)), ({}, (0, 3, 5))],
    ids=str,
)
def test_splines_equal_the_reference(dtype, options, frozen):
    inputs = make_inputs(100, 5, 20, spacing="repeated", dtype=dtype)
    for place in frozen:
        inputs[place].requires_grad_(False)
    order = 1 if dtype.itemsize == 2 else 2
    with kernels_used() as used:
        assert not mismatches(derivatives(partial(functional.kan_linear, **options), order), inputs)
    assert used == {"dense", "cpu"}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_other_ops_equal_the_reference(dtype):
    x, knots, coefficients, scale, base_weight, _ = make_inputs(100, 5, 6, dtype=dtype)
    for function, inputs in [
        (functional.gaussian_linear, [x, torch.linspace(-2, 2, 8).to(knots), coefficients]),
        (partial(functional.bspline_basis, spline_order=3), [x, knots]),
        (lambda *t: functional.edge_statistics(*t).std, [x, knots, coefficients, scale]),
        (functional.rbf, [x, scale.T, base_weight.T.abs()]),
    ]:
        assert not mismatches(derivatives(function), inputs)


@each_half
def test_half_precision_does_not_cancel_far_outside_the_grid(dtype):
    x, knots, coefficients, *_ = make_inputs(50, 3, 4, 20, spacing="even", dtype=dtype)
    level = (10 + coefficients.detach()).requires_grad_()  # large beside its differences
    assert not mismatches(derivatives(functional.kan_linear), [100 * x.detach(), knots, level])


def test_float16_holds_slopes_beyond_its_range():
    x, knots, coefficients, *_ = make_inputs(50, 3, 4, dtype=torch.float16)
    inputs = [1e-3 * x.detach(), 1e-3 * knots, (500 * coefficients.detach()).requires_grad_()]
    assert not mismatches(derivatives(functional.kan_linear), inputs)


@each_half
def test_a_non_finite_input_spoils_its_own_row_only(dtype):
    x, knots, coefficients, *_ = make_inputs(30, 3, 4, dtype=dtype)
    x.data[[1, 2, 3], 1] = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=dtype)
    finite = functional.kan_linear(x, knots, coefficients).isfinite()
    assert not finite[1:4].any() and finite[4:].all()


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.numel())
        return result


def test_nothing_larger_than_the_rows_is_allocated(monkeypatch):
    monkeypatch.setattr(cpu, "decline", lambda *_: "off")
    x, knots, *weights = (each.detach() for each in make_inputs(600, 4, 4, grid=30))
    layer, sums, y = (x, None, knots, *weights), (x, knots, *weights[:3], weights[1]), x.clone()
    radial = (x, weights[1], weights[2])
    with LargestTensor() as largest:
        edges.backward(CUBIC, EdgeFields(*[True] * 7), edges.forward(CUBIC, *layer), *layer)
        edge_sums.backward(
            CUBIC, EdgeSumFields(*[True] * 6), edge_sums.forward(CUBIC, *sums), *sums
        )
        rbf.backward(RbfOptions(0), RbfFields(*[True] * 3), y, *radial, y)
        rbf.forward(RbfOptions(0), *radial)
    assert largest.values == x.numel()


@pytest.mark.parametrize(("outputs", "expected"), [(256, {"dense", "cpu"}), (64, {"cpu"})])
def test_a_cpu_with_bfloat16_instructions_takes_it_for_wide_layers(monkeypatch, outputs, expected):
    monkeypatch.setattr(costs, "cpu_multiplies_bfloat16", lambda: True)
    layer = kk.FusedFastKANLayer(3, outputs, dtype=torch.bfloat16)
    with kk.use_backend(None), kernels_used() as used:
        layer(torch.randn(64, 3, dtype=torch.bfloat16))
    assert used == expected
