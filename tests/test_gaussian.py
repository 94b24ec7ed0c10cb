"""Every back end's FastKAN kernels against the reference."""

import pytest
import torch

from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.bases.options import compute_dtype
from kan_kernels.functional import gaussian_linear
from tests.cases import DTYPES


def make_inputs(target, batch, in_features, out_features, count, dtype=torch.float32):
    target.require("edges", dtype)
    x, coefficients, bias = (
        torch.randn(shape).to(target.device, dtype).requires_grad_()
        for shape in ((batch, in_features), (in_features, count, out_features), out_features)
    )
    centres = torch.linspace(-2, 2, count).to(target.device, compute_dtype(dtype))
    return [x, centres, coefficients, bias]


def check(target, inputs, order=1):
    with target.running():
        assert not mismatches(derivatives(gaussian_linear, order), inputs)


@pytest.mark.parametrize("count", [2, 8, 11, 33])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_centre_counts_and_dtypes(target, dtype, count):
    check(target, make_inputs(target, 45, 3, 19, count, dtype))


@pytest.mark.parametrize(
    "shape",
    [(0, 2, 2, 8), (2, 5, 70, 8), (600, 2, 3, 8), (200, 18, 40, 150), (150, 20, 300, 8)],
    ids=str,
)
def test_shapes(target, shape):
    if target.is_interpreted and shape[0] * shape[1] > 2000:
        pytest.skip("too slow in the interpreter")
    check(target, make_inputs(target, *shape))


@pytest.mark.parametrize("count", [8, 20])
def test_derivatives_to_the_third_order(target, count):
    check(target, make_inputs(target, 20, 2, 3, count, torch.float64), order=3)


@pytest.mark.parametrize("value", [float("nan"), -float("inf"), 1e30])
def test_a_non_finite_input_spoils_its_own_row_only(target, value):
    x, *rest = make_inputs(target, 40, 3, 18, 16)
    spoiled = x.detach().clone()
    spoiled[1, 2] = value
    clean, y = gaussian_linear(x, *rest), gaussian_linear(spoiled, *rest)
    assert y[1].isfinite().all() if value == 1e30 else y[1].isnan().all()
    others = torch.arange(40) != 1
    assert torch.equal(y[others], clean[others])
