"""The reference against SciPy."""

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline
from scipy.special import expit

import kan_kernels as kk
from tests.cases import make_inputs, make_knots


@pytest.fixture(autouse=True)
def on_reference():
    with kk.use_backend("reference"):
        yield


def scipy_spline(knots, coefficients, degree, outside, x, derivative=0):
    if outside == "taper":  # more knots with zero coefficients make the margins part of the grid
        margin = np.arange(1, degree + 1)
        wider = np.concatenate([knots[0] - margin[::-1], knots, knots[-1] + margin])
        spline = BSpline(wider, np.pad(coefficients, ((degree, degree), (0, 0))), degree)
        return spline(x, derivative) * ((knots[0] <= x) & (x < knots[-1]))[:, None]
    spline = BSpline(knots, coefficients, degree)
    inner = x.clip(knots[degree], np.nextafter(knots[-1 - degree], -np.inf))
    if derivative == 0:
        return spline(inner) + (x - inner)[:, None] * spline(inner, 1)
    return spline(inner, derivative) * ((derivative == 1) | (x == inner))[:, None]


@pytest.mark.parametrize("outside", ["linear", "taper"])
@pytest.mark.parametrize("spacing", ["even", "uneven", "repeated"])
@pytest.mark.parametrize("degree", range(1, 6))
def test_layer_equals_scipy(degree, spacing, outside):
    x, *rest = (t.detach() for t in make_inputs(60, 3, 2, 7, degree, spacing, torch.float64))
    x = torch.cat([2 * x, rest[0].T])  # every knot is a sample too
    y = kk.functional.kan_linear(x, *rest, outside=outside)

    knots, coefficients, scale, base_weight, bias = (t.numpy() for t in rest)
    x = x.numpy()
    expected = bias + (x * expit(x)) @ base_weight
    for i in range(3):
        expected += scale[i] * scipy_spline(knots[i], coefficients[i], degree, outside, x[:, i])
    np.testing.assert_allclose(y, expected, atol=1e-11)


@pytest.mark.parametrize("outside", ["linear", "taper"])
@pytest.mark.parametrize("degree", range(1, 6))
def test_derivatives_of_every_order_equal_scipy(degree, outside):
    knots = make_knots(1, 6, degree)
    coefficients = torch.randn(1, 6 + degree, 1, dtype=torch.float64)
    x = torch.cat([2 * torch.randn(50, 1).double(), knots.T]).requires_grad_()
    y = kk.functional.kan_linear(x, knots, coefficients, outside=outside)
    for order in range(1, degree + 1):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        arrays = (knots[0].numpy(), coefficients[0].numpy(), degree, outside)
        expected = scipy_spline(*arrays, x.detach().numpy()[:, 0], order)
        np.testing.assert_allclose(y.detach(), expected, atol=1e-11 * np.abs(expected).max())


def test_basis_equals_scipy_design_matrix():
    knots = make_knots(1, 9, 3)
    x = 2 * torch.rand(40, 1, dtype=torch.float64) - 1
    expected = BSpline.design_matrix(x[:, 0].numpy(), knots[0].numpy(), 3).toarray()
    np.testing.assert_allclose(kk.functional.bspline_basis(x, knots, 3)[:, 0], expected, atol=1e-14)


@pytest.mark.parametrize("outside", ["linear", "taper"])
def test_gradient_by_knots_equals_finite_differences(outside):
    x, knots, *weights = make_inputs(9, 2, 2, dtype=torch.float64)
    with kk.use_backend(None):  # the automatic choice must notice them
        assert torch.autograd.gradcheck(
            lambda knots: kk.functional.kan_linear(x, knots, *weights, outside=outside),
            knots.requires_grad_(),
        )
