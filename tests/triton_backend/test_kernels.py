"""What is particular to the Triton kernels. The shared tests cover the rest."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from kan_kernels.accuracy import derivatives, mismatches, tolerance
from kan_kernels.backends import triton as backend
from kan_kernels.backends.forcing import use_backend
from kan_kernels.backends.triton.form import dot_precision
from kan_kernels.functional import kan_linear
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


def test_float32_follows_the_matmul_precision(target):
    assert dot_precision(torch.float32) == "tf32x3"
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        assert dot_precision(torch.float32) == "tf32"
    finally:
        torch.set_float32_matmul_precision(before)


def test_the_choice_can_be_compiled(target):
    def doubled_if_served(x):
        return x if backend.decline("edges", x, x) else 2 * x

    x = torch.ones(1, 1, device=target.device)
    assert torch.compile(doubled_if_served, fullgraph=True, backend="eager")(x) == 2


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
