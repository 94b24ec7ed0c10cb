"""Every back end's group splines against the reference, and that against SciPy."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import BSpline

import kan_kernels as kk
from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.functional import group_spline
from tests.cases import DTYPES, make_inputs


def group_inputs(target, batch, width, groups, grid=5, degree=3, dtype=torch.float64):
    target.require("edges", dtype)
    _, knots, coefficients, _, base, _ = make_inputs(
        1, groups, 1, grid, degree, dtype=dtype, device=target.device
    )
    x = 0.8 * torch.randn(batch, width).to(base)
    x, coefficients, base = (
        t.detach().requires_grad_() for t in (x, coefficients[..., 0], base[:, 0])
    )
    return [x, knots, coefficients, base]


def check(target, inputs, order=1, **options):
    with target.running():
        assert not mismatches(derivatives(partial(group_spline, **options), order), inputs)


def test_the_reference_equals_scipy():
    _, knots, coefficients, *_ = make_inputs(1, 2, 1, dtype=torch.float64)
    x, coefficients = 2 * torch.rand(20, 5).double() - 1, coefficients.detach()[..., 0]
    with kk.use_backend("reference"):
        y = group_spline(x, knots, coefficients)
    for column, group in enumerate([0, 0, 0, 1, 1]):
        expected = BSpline(knots[group], coefficients[group], 3)(x[:, column])
        torch.testing.assert_close(y[:, column], torch.tensor(expected))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(target, dtype):
    check(target, group_inputs(target, 45, 7, 2, dtype=dtype))


def test_random_shapes_and_options(target):
    if target.is_interpreted:
        pytest.skip("too slow in the interpreter")

    @settings(max_examples=25)
    @given(
        shape=st.tuples(st.sampled_from([0, 1, 3, 50, 700]), st.integers(5, 90), st.integers(1, 5)),
        grid=st.sampled_from([1, 5, 40, 200]),
        degree=st.integers(1, 5),
        outside=st.sampled_from(["linear", "taper"]),
        activation=st.sampled_from(["silu", "identity", "gelu", None]),
        frozen=st.sampled_from([0, 1, 2, 3]),
    )
    def run(shape, grid, degree, outside, activation, frozen):
        torch.manual_seed(grid)
        inputs = group_inputs(target, *shape, grid, degree)
        inputs[frozen].requires_grad_(False)
        inputs[3] = inputs[3] if activation else None
        check(target, inputs, outside=outside, base_activation=activation)

    run()


def test_derivatives_to_the_third_order(backend):
    check(backend, group_inputs(backend, 9, 5, 2), order=2 if backend.is_interpreted else 3)


@pytest.mark.parametrize("place", range(1, 4))
def test_tensors_that_do_not_fit_are_refused(backend, place):
    inputs = group_inputs(backend, 4, 6, 3)
    inputs[place] = inputs[place][:2]
    with pytest.raises(ValueError, match="shape"):
        group_spline(*inputs)
