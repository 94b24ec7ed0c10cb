"""The CUDA kernels on the host, in each way that their launch plans can divide the work.

test_sanitizer.py runs this file again under AddressSanitizer.
"""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kan_kernels import selfcheck
from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.backends import cuda
from kan_kernels.backends.cuda import basis as cuda_basis
from kan_kernels.backends.cuda import native
from kan_kernels.bases.options import (
    GAUSSIAN,
    LINEAR_SPLINE,
    TAPERED_SPLINE,
    EdgeOptions,
    RbfOptions,
)
from kan_kernels.ops.basis import basis
from kan_kernels.ops.edge_sums import edge_sums
from kan_kernels.ops.edges import edges
from kan_kernels.ops.rbf import rbf
from kan_kernels.selfcheck import CUBIC, Case
from tests.cases import DTYPES
from tests.cuda import harness

pytestmark = pytest.mark.usefixtures("on_host")
DECLINED = ("Chebyshev layer", "Fourier layer", "wide RBF layer")
SERVED = [case for case in selfcheck.CASES if case.name not in DECLINED]
each_case = pytest.mark.parametrize("case", SERVED, ids=lambda case: case.name)
SUMMING_CASES = [
    Case("edges", edges, CUBIC, (2400, 2, 66), 12),
    Case("edge_sums", edge_sums, CUBIC, (2400, 2, 66), 12),
    Case("rbf", rbf, RbfOptions(0), (700, 3, 40)),
]


def check(case, dtype=torch.float64):
    assert not case.mismatches(case.inputs(dtype, "cpu"))


@st.composite
def bases(draw):
    """Options, and a count of knots."""
    kind = draw(st.sampled_from([LINEAR_SPLINE, TAPERED_SPLINE, GAUSSIAN]))
    degree = 0 if kind == GAUSSIAN else draw(st.integers(1, 5))
    grid = draw(st.integers(1, 4) | st.integers(5, 40))
    return EdgeOptions(kind, degree, draw(st.integers(0, 1))), grid + 2 * degree + 1


@each_case
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_op_in_every_dtype(case, dtype):
    check(case, dtype)


@each_case
def test_half_weights_with_float32_samples(case):
    inputs = case.inputs(torch.bfloat16, "cpu")
    inputs[0] = case.inputs(torch.float32, "cpu")[0]
    assert not mismatches(derivatives(case.run), inputs)


@settings(max_examples=60)
@given(
    op=st.sampled_from([edges, edges, basis, edge_sums]),
    shape=st.tuples(st.integers(1, 300), st.integers(1, 12), st.integers(1, 70)),
    basis_and_knots=bases(),
    order=st.integers(1, 2),
)
def test_random_layers(op, shape, basis_and_knots, order):
    options, knot_count = basis_and_knots
    check(Case("", op, options, shape, knot_count, order=order))


@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(0, 100), st.integers(1, cuda.MAX_RBF_INPUTS), st.integers(1, 600)),
    kernel=st.integers(0, 2),
    per_dimension_sigma=st.booleans(),
    frozen=st.sets(st.integers(0, 2), max_size=2),
)
def test_random_rbf_layers(shape, kernel, per_dimension_sigma, frozen):
    case = Case("", rbf, RbfOptions(kernel), shape, 0, per_dimension_sigma)
    inputs = case.inputs(torch.float64, "cpu")
    for place in frozen:
        inputs[place].requires_grad_(False)
    assert not case.mismatches(inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("shape", "knot_count"),
    [
        ((4100, 19, 260), 9),  # enough blocks that no thread shares its rows' inputs
        ((9, 700, 12), 12),  # several tiles of inputs, shared out
        ((0, 3, 16), 12),
        ((70000, 2, 1), 9),
    ],
    ids=str,
)
def test_row_tiles(shape, knot_count, dtype):
    check(Case("", edges, CUBIC, shape, knot_count), dtype)


@pytest.mark.parametrize("case", SUMMING_CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("blocks", [1, 9, 1024])
def test_any_number_of_chunks(case, blocks):
    with mock.patch.object(native, "_ENOUGH_BLOCKS", blocks):
        check(case)


@pytest.mark.parametrize("case", SUMMING_CASES, ids=lambda case: case.name)
def test_the_order_of_blocks_and_threads_changes_no_bit(case):
    def results(backwards):
        with harness.standing_in(backwards=backwards):
            return derivatives(case.run)(*case.inputs(torch.float32, "cpu"))

    torch.testing.assert_close(results(False), results(True), rtol=0, atol=0)


@pytest.mark.parametrize("kilobytes", [64, 100, 164, 228])  # sm_75, sm_86, sm_80 and sm_90
@pytest.mark.parametrize("basis_count", [103, 1024, cuda.MAX_BASIS_COUNT])
def test_the_finest_grids_fit_in_shared_memory(basis_count, kilobytes):
    if kilobytes == 64:
        basis_count = min(basis_count, cuda.MAX_TURING_BASIS_COUNT)
    with harness.standing_in(shared_bytes=1024 * kilobytes):
        check(Case("", edges, EdgeOptions(GAUSSIAN, 0), (20, 1, 6), basis_count))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_basis_in_another_dtype_than_x(dtype):
    x, knots = Case("", basis, CUBIC, (20, 3, 0), 12).inputs(torch.float32, "cpu")
    with harness.standing_in():
        exact, rounded = (cuda_basis.forward(CUBIC, x, knots, each) for each in (None, dtype))
    assert torch.equal(rounded, exact.to(dtype))


def test_a_failed_launch_raises():
    case = Case("", edges, EdgeOptions(GAUSSIAN, 0), (20, 1, 6), cuda.MAX_BASIS_COUNT)
    with (
        harness.standing_in(shared_bytes=50 * 1024),
        pytest.raises(RuntimeError, match="edges_backward: too much shared memory"),
    ):
        check(case)


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_tensors_that_are_not_aligned(case, dtype):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)

    def run(*inputs):
        y = case.run(*(None if tensor is None else shifted(tensor) for tensor in inputs))
        y.register_hook(shifted)
        return y

    assert not mismatches(derivatives(run), case.inputs(dtype, "cpu"))


@each_case
def test_wild_samples_and_knots_stay_in_bounds_and_in_their_rows(case):
    inputs = case.inputs(torch.float32, "cpu")
    clean = case.run(*inputs)
    wild = torch.tensor([float("nan"), float("inf"), -float("inf"), 1e30, -3e38])
    inputs[0].data[:5, 0] = wild
    y = derivatives(case.run)(*inputs)["y"]
    if case.op is edge_sums:
        assert y[:, 0].isnan().all() and torch.equal(y[:, 1:], clean[:, 1:])
    else:
        assert y[:3, 0].isnan().all() and torch.equal(y[5:], clean[5:])

    if case.op is not rbf:
        knots = inputs[case.op.inputs.index("knots")]
        knots.normal_()
        knots[0, :5], knots[1, -5:], knots[2] = wild, wild, 0
        assert derivatives(case.run)(*inputs)["y"].shape == clean.shape


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("", edges, CUBIC, (1, 1, 1), cuda.MAX_BASIS_COUNT + 5), "at most 4000 basis"),
        (Case("", rbf, RbfOptions(0), (1, cuda.MAX_RBF_INPUTS + 1, 1)), "at most 16 inputs"),
    ],
)
def test_sizes_past_the_limits_are_declined(case, reason):
    with pytest.raises(RuntimeError, match=reason):
        check(case)
