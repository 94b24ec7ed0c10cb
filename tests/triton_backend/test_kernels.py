"""What is particular to the Triton kernels. The shared tests cover the rest."""

import os
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch

from kan_kernels.accuracy import derivatives, mismatches, tolerance
from kan_kernels.backends.forcing import use_backend
from kan_kernels.backends.registry import kernels
from kan_kernels.backends.triton.form import dot_precision
from kan_kernels.bases.options import CHEBYSHEV, FOURIER, LEGENDRE, EdgeOptions
from kan_kernels.functional import kan_linear
from kan_kernels.ops.basis import basis as basis_op
from kan_kernels.ops.edge_sums import edge_sums
from kan_kernels.ops.edges import edges as edges_op
from kan_kernels.selfcheck import Case
from tests.cases import make_inputs
from tests.targets import TARGETS

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
pytestmark = pytest.mark.parametrize(
    "target", [each for each in TARGETS if each.name == "triton"], indirect=True, ids=str
)


@halves
@pytest.mark.parametrize("reach", [1, 2000])
def test_a_smooth_spline_does_not_cancel_in_half_precision(target, dtype, reach):
    """Its slope is a small difference of large terms, inside the grid and along the tangent."""
    target.require("edges", dtype)
    _, knots, _, scale, *_ = make_inputs(1, 2, 3, 40, dtype=dtype, device=target.device)
    coefficients = (1 + torch.linspace(0, 0.05, 43)).view(-1, 1).repeat(2, 1, 3).to(scale)
    x = (reach * torch.linspace(-1, 1, 40)).view(20, 2).to(scale).requires_grad_()
    with target.running():
        assert not mismatches(derivatives(kan_linear), [x, knots, coefficients, scale.detach()])


@halves
@pytest.mark.parametrize("outside", ["linear", "taper"])
def test_second_derivatives_in_half_precision(target, dtype, outside):
    target.require("edges", dtype)
    inputs = make_inputs(20, 2, 3, dtype=dtype, device=target.device)
    with target.running():
        assert not mismatches(derivatives(partial(kan_linear, outside=outside), 2), inputs)


@halves
@pytest.mark.parametrize(("unit", "reach"), [(1, 1), (1e-7, 1), (1e6, 3)])
def test_autocast_on_features_of_any_size(target, dtype, unit, reach):
    """Neither the tangent's slope nor the distance along it need fit float16."""
    target.require("edges", dtype)
    x, knots, coefficients, *_ = make_inputs(30, 3, 5, device=target.device)
    x, knots = (unit * reach * x).detach().requires_grad_(), unit * knots
    coefficients = coefficients.detach().to(dtype).float()
    with target.running(), torch.autocast(target.device, dtype):
        y = kan_linear(x, knots, coefficients)
    with use_backend("reference"):
        exact = kan_linear(x.double(), knots.double(), coefficients.double())
    assert y.dtype is dtype
    slopes = [torch.autograd.grad(each.sum(), x)[0] for each in (y, exact)]
    assert (y - exact).abs().max() <= tolerance(exact.detach(), exact.detach().to(dtype))
    assert (slopes[0] - slopes[1]).abs().max() <= torch.finfo(dtype).eps * slopes[1].abs().max()


@halves
@pytest.mark.parametrize(("grid", "nudge"), [(1, 0), (4, 0), (5, 0), (5, 0.02)])
def test_the_shortcut_for_even_knots(target, dtype, grid, nudge):
    """One knot out of place, in the second tile of inputs, has to turn it off."""
    target.require("edges", dtype)
    x, knots, *weights = make_inputs(30, 9, 3, grid, 3, "even", dtype, target.device)
    knots[-1, 5] += nudge
    x = torch.cat([x.detach(), knots.T.to(dtype)]).requires_grad_()
    with torch.no_grad():
        weights[0][-1] *= 100
    with target.running():
        assert not mismatches(derivatives(kan_linear), [x, knots, *weights])


def test_few_rows_of_many_inputs_are_summed_in_parts(target):
    inputs = [tensor.detach() for tensor in make_inputs(5, 43, 3, 18, device=target.device)]
    edges = kernels("triton", "edges")
    plan_forward = edges.plan_forward
    with target.running(), mock.patch.object(edges, "plan_forward", wraps=plan_forward) as plan:
        assert not mismatches(lambda *inputs: {"y": kan_linear(*inputs)}, inputs)
    assert plan_forward(*plan.call_args.args).parts > 1


def test_tensors_that_are_not_aligned(target):
    """The first call fixes a compiled kernel, which may assume alignment."""
    inputs = make_inputs(20, 2, 16, device=target.device)
    shifted = [torch.cat([each.new_ones(1), each.flatten()])[1:].view_as(each) for each in inputs]
    with target.running():
        expected, found = (derivatives(kan_linear)(*each) for each in (inputs, shifted))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op", "basis", "degree", "dtype", "order"),
    [
        (edges_op, CHEBYSHEV, 4, torch.float16, 1),
        (edges_op, LEGENDRE, 9, torch.float64, 2),
        (edges_op, FOURIER, 3, torch.float32, 1),
        (edges_op, FOURIER, 8, torch.float64, 2),
        (basis_op, CHEBYSHEV, 64, torch.float64, 1),
        (basis_op, LEGENDRE, 7, torch.float64, 4),
        (basis_op, FOURIER, 64, torch.float64, 3),
        (edge_sums, FOURIER, 5, torch.float64, 1),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_polynomials_and_harmonics(target, op, basis, degree, dtype, order):
    case = Case("", op, EdgeOptions(basis, degree), (20, 2, 3), order=order)
    with target.running():
        assert not case.mismatches(case.inputs(dtype, target.device))


@pytest.mark.parametrize("basis", [CHEBYSHEV, LEGENDRE, FOURIER])
@pytest.mark.parametrize("derivative", [0, 2])
def test_a_series_is_finite_exactly_where_x_is(target, basis, derivative):
    x = torch.tensor([[0, 20, -3e38, float("inf"), float("nan")]], device=target.device)
    options = EdgeOptions(basis, 9, derivative=derivative)
    (values,) = kernels("triton", "basis").forward(options, x, x.new_empty(5, 0))
    assert values[:3].isfinite().all()
    assert values[3:].isnan().all()


def test_float32_follows_the_matmul_precision(target):
    assert dot_precision(torch.float32) == "tf32x3"
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        assert dot_precision(torch.float32) == "tf32"
    finally:
        torch.set_float32_matmul_precision(before)


def test_without_the_interpreter_cpu_tensors_are_declined_and_triton_is_not_imported(target):
    script = (
        "import sys, torch, kan_kernels as kk\n"
        "assert 'triton' not in sys.modules\n"
        "with kk.use_backend('triton'): kk.FusedKANLayer(1, 1)(torch.ones(1))"
    )
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert "CPU tensors need TRITON_INTERPRET=1" in run.stderr
