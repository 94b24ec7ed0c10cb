"""Every back end's spline layer against the reference."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kan_kernels as kk
from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.functional import kan_linear
from tests.cases import DTYPES, make_inputs

both_outsides = pytest.mark.parametrize("outside", ["linear", "taper"])
# Kernels differ by batch and width: one shape for each family.
each_regime = pytest.mark.parametrize("shape", [(2, 4, 19), (70, 3, 2), (70, 3, 37)], ids=str)


def check(target, inputs, order=1, **options):
    target.require("edges", inputs[2].dtype)
    with target.running():
        assert not mismatches(derivatives(partial(kan_linear, **options), order), inputs)


@both_outsides
@pytest.mark.parametrize("degree", range(1, 6))
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_degrees_and_dtypes(target, dtype, degree, outside):
    check(
        target, make_inputs(45, 5, 18, 5, degree, "uneven", dtype, target.device), outside=outside
    )


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1),
        (1, 16, 16, 5),
        (2, 40, 150, 30),
        (1000, 2, 5, 5),
        (3000, 5, 1, 5),
        (700, 1, 8, 20),
        (600, 3, 3, 300),
        (130, 35, 70, 5),
        (1100, 17, 16, 5),
        (520, 4, 300, 3),
        (300, 6, 64, 100),
        (40, 2, 1100, 4),
        (90, 2, 20, 1000),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_shapes(target, dtype, shape):
    if target.is_interpreted and (
        dtype is torch.float64 or math.prod(shape) > 1.6e6 or shape[3] > 99
    ):
        pytest.skip("too slow in the interpreter")
    inputs = make_inputs(*shape, dtype=dtype, device=target.device)
    if math.prod(shape) == 1:  # the tolerance is relative, so the only sum must not cancel
        inputs[2].data.abs_()
    check(target, inputs)


def test_random_shapes_and_options(target):
    @settings(max_examples=8 if target.is_interpreted else 60)
    @given(
        shape=st.tuples(
            st.integers(1, 70 if target.is_interpreted else 150),
            st.integers(1, 20),
            st.integers(1, 80),
        ),
        grid=st.integers(1, 14 if target.is_interpreted else 40),
        degree=st.integers(1, 5),
        spacing=st.sampled_from(["even", "uneven", "repeated"]),
        outside=st.sampled_from(["linear", "taper"]),
        activation=st.sampled_from(["silu", "identity", "gelu"]),
        absent=st.sets(st.sampled_from([3, 4, 5])),
        frozen=st.sets(st.sampled_from([0, 2, 3, 4, 5])),
    )
    def run(shape, grid, degree, spacing, outside, activation, absent, frozen):
        torch.manual_seed(grid)
        inputs = make_inputs(*shape, grid, degree, spacing, torch.float64, target.device)
        for place in frozen - {2} if {0, 2} <= frozen else frozen:
            inputs[place].requires_grad_(False)
        for place in absent:
            inputs[place] = None
        check(target, inputs, outside=outside, base_activation=activation)

    run()


@both_outsides
@each_regime
@pytest.mark.parametrize("degree", [1, 3])
def test_derivatives_to_the_fourth_order(target, degree, shape, outside):
    if target.is_interpreted and shape != (2, 4, 19):
        pytest.skip("too slow in the interpreter")
    inputs = make_inputs(*shape, 4, degree, "uneven", torch.float64, target.device)
    check(target, inputs, order=3 if target.is_interpreted else 4, outside=outside)


@both_outsides
@pytest.mark.parametrize("spacing", ["even", "repeated"])
@pytest.mark.parametrize("degree", [1, 2, 3])
def test_samples_on_and_beside_the_knots(target, degree, spacing, outside):
    inputs = make_inputs(1, 4, 3, 9, degree, spacing, device=target.device)
    on = inputs[1].T
    inputs[0] = torch.cat([on, on.nextafter(on + 1), on.nextafter(on - 1)]).requires_grad_()
    check(target, inputs, order=2, outside=outside)


@pytest.mark.parametrize("spacing", ["even", "repeated"])
@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_a_wide_cubic_layer_on_its_knots_in_any_units(target, spacing, unit):
    inputs = make_inputs(1, 4, 70, 9, 3, spacing, device=target.device)
    inputs[1] = inputs[1] * unit
    on = inputs[1].T
    inputs[0] = torch.cat([on, on * (1 + 1e-5), on * 0.9]).requires_grad_()
    inputs[4].data /= max(unit, 1)
    check(target, inputs)


@pytest.mark.parametrize("drift", [0, 1e-7, 1e-6, 1e-4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_grid_that_is_almost_even_is_not_taken_for_even(target, dtype, drift):
    inputs = make_inputs(200, 3, 18, 8, 3, "even", dtype, target.device)
    inputs[1][:, 6] += drift
    check(target, inputs)


@both_outsides
@each_regime
def test_huge_inputs(target, shape, outside):
    inputs = make_inputs(*shape, device=target.device)
    inputs[0] = (1e30 * inputs[0].detach().sign()).requires_grad_()
    check(target, inputs, outside=outside)


@pytest.mark.parametrize(
    ("dtype", "grid", "reach"), [(torch.float16, 100, 2000), (torch.bfloat16, 600, 1)]
)
def test_half_precision_on_fine_grids(target, dtype, grid, reach):
    target.require("edges", dtype)
    layer = kk.FusedKANLayer(2, 17, grid_size=grid).to(target.device, dtype)
    x = (reach * torch.linspace(-1, 1, 40)).view(20, 2).to(target.device, dtype)
    assert layer.knots.dtype is torch.float32
    assert layer(x).isfinite().all()
    layer.requires_grad_(reach == 1)  # far outside, the weights' true gradients overflow float16
    check(target, [x.requires_grad_(), layer.knots, *layer.parameters()])


@both_outsides
@each_regime
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_input_spoils_its_own_row_only(target, value, shape, outside):
    x, knots, coefficients, *_ = make_inputs(*shape, device=target.device)
    spoiled = x.detach().clone()
    spoiled[1, 2] = value
    with target.running():
        clean, y = (kan_linear(rows, knots, coefficients, outside=outside) for rows in (x, spoiled))
        y.sum().backward()
    assert not y[1].isfinite().any()
    others = torch.arange(len(x)) != 1
    assert torch.equal(y[others], clean[others])


@each_regime
def test_any_strides_give_the_contiguous_result(target, shape):
    def results(inputs, make_grad):
        y = kan_linear(*inputs)
        return y, *torch.autograd.grad(y, [inputs[0], *inputs[2:]], make_grad(y))

    def scrambled(tensor):
        return torch.stack([tensor, tensor]).movedim(0, -1).contiguous()[..., 1]

    x, *rest = make_inputs(*shape, dtype=torch.float64, device=target.device)
    for view in (x.T.contiguous().T, scrambled(x), x[:1].expand_as(x)):
        expected = results([view.contiguous(), *rest], torch.ones_like)
        with target.running():
            found = results([view, *map(scrambled, rest)], lambda y: y.new_ones(()).expand_as(y))
        torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("leading", [(), (0,), (4, 5), (2, 0, 3)], ids=str)
def test_leading_dimensions(target, leading):
    inputs = make_inputs(1, 3, 4, device=target.device)
    inputs[0] = torch.randn(*leading, 3, device=target.device, requires_grad=True)
    assert kan_linear(*inputs).shape == (*leading, 4)
    check(target, inputs)


@pytest.mark.parametrize("shape", [(900, 9, 33), (20000, 2, 3)], ids=str)
def test_results_repeat_bit_for_bit(target, shape):
    if target.is_interpreted:
        pytest.skip("the interpreter runs one block at a time")
    inputs = make_inputs(*shape, device=target.device)
    first, second = (derivatives(kan_linear)(*inputs) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_backward_keeps_only_the_inputs(backend):
    if backend.name == "reference":
        pytest.skip("autograd keeps the reference's dense basis")
    inputs = make_inputs(30, 4, 5, device=backend.device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        kan_linear(*inputs)
    assert {tensor.data_ptr() for tensor in saved} == {tensor.data_ptr() for tensor in inputs}


@both_outsides
@pytest.mark.parametrize("degree", [1, 2, 5])
def test_single_samples_equal_their_rows_in_a_batch(target, degree, outside):
    x, *rest = make_inputs(40, 21, 5, 6, degree, "repeated", torch.float64, target.device)
    x = torch.cat([3 * x[:3], rest[0].T[::4], x])
    expected = kan_linear(x, *rest, outside=outside)
    for row in range(2 if target.is_interpreted else 8):
        torch.testing.assert_close(kan_linear(x[row], *rest, outside=outside), expected[row])
