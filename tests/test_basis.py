"""Every back end's dense basis against the reference."""

from functools import partial

import pytest
import torch

from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.functional import bspline_basis
from tests.cases import DTYPES, make_inputs


def check(target, x, knots, degree, order=1, outside="taper"):
    target.require("basis", x.dtype)
    function = partial(bspline_basis, spline_order=degree, outside=outside)
    with target.running():
        assert not mismatches(derivatives(function, order), [x, knots])


@pytest.mark.parametrize("degree", range(1, 6))
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_degrees_and_dtypes(target, dtype, degree):
    x, knots, *_ = make_inputs(70, 5, 1, 6, degree, "uneven", dtype, target.device)
    check(target, x, knots, degree)


@pytest.mark.parametrize("outside", ["linear", "taper"])
@pytest.mark.parametrize("spacing", ["even", "repeated"])
def test_higher_derivatives_with_samples_on_the_knots(target, spacing, outside):
    x, knots, *_ = make_inputs(20, 3, 1, 5, 3, spacing, torch.float64, target.device)
    check(target, torch.cat([2 * x, knots.T]), knots, 3, order=3, outside=outside)


@pytest.mark.parametrize(
    "shape", [(0, 2, 5), (1, 1, 1), (600, 19, 5), (33, 2, 13), (50, 2, 300)], ids=str
)
def test_shapes(target, shape):
    x, knots, *_ = make_inputs(*shape[:2], 1, shape[2], device=target.device)
    check(target, x.T.contiguous().T.unsqueeze(0), knots, 3)


def test_far_inputs_give_zero_and_non_finite_ones_nan(target):
    knots = make_inputs(1, 1, 1, device=target.device)[1]
    x = torch.tensor([[1e30], [-3e38], [float("inf")], [float("nan")]], device=target.device)
    with target.running():
        values = bspline_basis(x, knots, 3)
    assert (values[:2] == 0).all()
    assert values[2:].isnan().all()
