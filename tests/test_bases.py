"""The basis classes: each one's support and derivatives against its own definition."""

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline

import kan_kernels as kk
from kan_kernels.bases.options import GAUSSIAN, LINEAR_SPLINE, TAPERED_SPLINE, EdgeOptions
from kan_kernels.bases.registry import FUSED_BASES
from tests.cases import make_knots


def test_splines_equal_scipys():
    basis, x = kk.bases.BSpline(7, 2, (0, 3)), torch.linspace(0, 2.99, 24).double().view(2, 3, 4)
    expected = BSpline.design_matrix(x.flatten(), basis.knots(x.dtype), 2).toarray()
    assert basis.size == 9
    np.testing.assert_allclose(basis(x), expected.reshape(2, 3, 4, 9), atol=1e-14)


def test_gaussians_equal_their_formula():
    x = torch.randn(5, 2).double()
    expected = np.exp(-(((x.numpy()[..., None] - np.linspace(-1, 2, 7)) / 0.5) ** 2))
    np.testing.assert_allclose(kk.bases.Gaussian(7, (-1, 2))(x), expected, atol=1e-14)


@pytest.mark.parametrize("grid", [1, 6])
@pytest.mark.parametrize("spacing", ["uneven", "repeated"])
@pytest.mark.parametrize(
    "options",
    [EdgeOptions(kind, degree) for kind in (LINEAR_SPLINE, TAPERED_SPLINE) for degree in (1, 2, 5)]
    + [EdgeOptions(GAUSSIAN, 0)],
    ids=str,
)
def test_the_support_holds_every_derivative_of_the_definition(options, spacing, grid):
    basis, knots = FUSED_BASES[options.basis], make_knots(3, grid, options.degree, spacing)
    x = torch.cat([3 * torch.randn(40, 3).double(), knots.T]).requires_grad_()
    expected = basis.evaluate(options, x, knots)
    weights = torch.randn(expected.shape[-1]).double()
    expected = expected @ weights
    for order in range(4):
        indices, values = basis.support(options.differentiated(order), x.detach(), knots)
        found = (values * (weights if indices is None else weights[indices])).sum(-1)
        torch.testing.assert_close(found, expected.detach())
        (expected,) = torch.autograd.grad((expected + 0 * x**5).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kk.bases.BSpline(0), "grid_size"),
        (lambda: kk.bases.BSpline(5, 6), "spline_order"),
        (lambda: kk.bases.BSpline(outside="clamp"), "outside"),
        (lambda: kk.bases.Gaussian(1), "num_grids"),
        (lambda: kk.bases.Gaussian(4, (1, 1)), "grid_range"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
