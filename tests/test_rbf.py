"""Every back end's RBF kernels against the reference, and that against scikit-learn."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel

import kan_kernels as kk
from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.bases.options import RBF_KERNELS
from kan_kernels.functional import rbf, rbf_linear
from tests.cases import DTYPES

each_kernel = pytest.mark.parametrize("kernel", RBF_KERNELS)
both_widths = pytest.mark.parametrize("per_input", [False, True])
few_and_many_inputs = pytest.mark.parametrize("in_features", [2, 70])


def make_inputs(target, batch, in_features, centres, per_input=False, dtype=torch.float32):
    widths = (centres, in_features) if per_input else (centres,)
    log_sigmas = torch.tensor(2.0 * in_features).log() + 0.5 * torch.randn(widths)
    tensors = (torch.randn(batch, in_features), torch.randn(centres, in_features), log_sigmas)
    inputs = [tensor.to(target.device, dtype).requires_grad_() for tensor in tensors]
    target.require("rbf", dtype, (centres, in_features))
    return inputs


def check(target, inputs, order=1, function=rbf, **options):
    with target.running():
        assert not mismatches(derivatives(partial(function, **options), order), inputs)


def shrink_chunks(monkeypatch, rows):
    for name in ("_CPU_VALUES", "_GPU_VALUES", "_LEAST_ROWS"):
        monkeypatch.setattr(kk.ops.rbf, name, rows)


def slopes_of(function):
    def slopes(x, *weights):
        return torch.autograd.grad(function(x, *weights).sin().sum(), x, create_graph=True)[0]

    return slopes


def test_the_reference_equals_scikit_learn():
    x, centres = torch.randn(30, 4).double(), torch.randn(7, 4).double()
    with kk.use_backend("reference"):
        y = rbf(x, centres, torch.full((7,), 2.5, dtype=torch.float64).log())
        d = -y.log()
        others = [
            rbf(x, centres, centres.new_full((7, 4), 2.5).log(), kernel=k) for k in RBF_KERNELS
        ]
    torch.testing.assert_close(y, torch.tensor(rbf_kernel(x, centres, gamma=1 / 2.5)))
    torch.testing.assert_close(others, [y, 1 / (1 + d), (1 + d) ** -0.5])


@both_widths
@few_and_many_inputs
@pytest.mark.parametrize(
    ("dtype", "kernel"), list(zip(DTYPES, (*RBF_KERNELS, "gaussian"), strict=True)), ids=str
)
def test_dtypes_and_kernels(target, dtype, kernel, in_features, per_input):
    check(target, make_inputs(target, 37, in_features, 21, per_input, dtype), kernel=kernel)


@both_widths
@pytest.mark.parametrize(
    "shape",
    [(0, 3, 2), (1, 1, 1), (3, 8, 1300), (1500, 3, 40), (300, 20, 600), (40, 784, 70)]
    + [(5, 700, 39), (70, 150, 3)],  # few samples, and few centres
    ids=str,
)
def test_shapes(target, shape, per_input):
    if target.is_interpreted and shape[0] * shape[2] > 5000:
        pytest.skip("too slow in the interpreter")
    check(target, make_inputs(target, *shape, per_input))


def test_random_shapes_and_options(target):
    target.require("rbf", torch.float64, (1, 1))

    @settings(max_examples=5 if target.is_interpreted else 40)
    @given(
        shape=st.tuples(st.integers(1, 150), st.integers(1, 16), st.integers(1, 90)),
        per_input=st.booleans(),
        kernel=st.sampled_from(RBF_KERNELS),
        frozen=st.sets(st.integers(0, 2), max_size=2),
    )
    def run(shape, per_input, kernel, frozen):
        torch.manual_seed(shape[0])
        inputs = make_inputs(target, *shape, per_input, torch.float64)
        inputs[0] = inputs[0].detach().T.contiguous().T.requires_grad_()
        for place in frozen:
            inputs[place].requires_grad_(False)
        check(target, inputs, kernel=kernel)

    run()


@each_kernel
@both_widths
def test_derivatives_to_the_third_order(backend, per_input, kernel):
    check(backend, make_inputs(backend, 9, 3, 5, per_input, torch.float64), 3, kernel=kernel)


@each_kernel
@pytest.mark.parametrize("spread", [1e-3, 0.3, 1, 2])
def test_the_widths_gradient_is_accurate_near_the_centres_and_far_from_them(target, kernel, spread):
    inputs = make_inputs(target, 140, 70, 20)
    for points in inputs[:2]:
        points.data *= spread
    with target.running():
        found = mismatches(derivatives(partial(rbf, kernel=kernel)), inputs)
    assert not [each for each in found if "by input 2" in each]


@each_kernel
@few_and_many_inputs
def test_a_sample_on_a_centre_gives_one_and_no_gradient(target, in_features, kernel):
    _, centres, log_sigmas = make_inputs(target, 1, in_features, 6)
    x = centres.detach().clone().requires_grad_()
    y = rbf(x, centres, log_sigmas, kernel=kernel).diagonal()
    torch.testing.assert_close(y, torch.ones_like(y), rtol=0, atol=1e-6)
    for gradient in torch.autograd.grad(y.sum(), (x, centres, log_sigmas)):
        torch.testing.assert_close(gradient, torch.zeros_like(gradient), rtol=0, atol=1e-6)


@both_widths
@few_and_many_inputs
@pytest.mark.parametrize(
    ("offset", "scale", "clusters"),
    [(1000, 0.1, 0), (0, 0.1, 1000), (0, 1e-21, 0), (1e24, 1e21, 0)],
    ids=["offset", "clustered", "tiny", "huge"],
)
def test_accuracy_does_not_depend_on_where_the_data_lies(
    target, offset, scale, clusters, in_features, per_input
):
    x, centres, log_sigmas = (
        t.detach() for t in make_inputs(target, 30, in_features, 9, per_input)
    )
    places = offset + clusters * torch.randn(3, in_features, device=target.device)
    moved = [places.repeat(10, 1) + scale * x, places.repeat(3, 1) + scale * centres]
    inputs = [t.requires_grad_() for t in (*moved, log_sigmas + 2 * torch.tensor(scale).log())]
    found = derivatives(rbf)(*inputs)
    with kk.use_backend("reference"):
        exact = derivatives(rbf)(*(t.detach().double().requires_grad_() for t in inputs))
    assert exact["y"].max() > 0.3
    for name, value in exact.items():
        assert (found[name] - value).abs().max() <= 1e-5 * value.abs().max(), name


@few_and_many_inputs
@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30])
def test_a_non_finite_input_spoils_its_own_row_only(target, value, in_features):
    x, *weights = make_inputs(target, 20, in_features, 18)
    spoiled = x.detach().clone()
    spoiled[1, 1] = value
    clean, y = rbf(x, *weights), rbf(spoiled, *weights)
    assert (y[1] == 0).all() if value == 1e30 else y[1].isnan().all()
    others = torch.arange(20) != 1
    torch.testing.assert_close(y[others], clean[others], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("batch", "outputs", "order"), [(0, 2, 1), (300, 1, 1), (300, 3, 1), (9, 2, 2)]
)
def test_read_out_in_chunks(backend, batch, outputs, order, monkeypatch):
    shrink_chunks(monkeypatch, max(batch // 3, 1))
    inputs = make_inputs(backend, batch, 3, 11, dtype=torch.float64)
    weight, bias = (
        torch.randn(shape).to(inputs[0]).requires_grad_() for shape in ((outputs, 11), outputs)
    )
    torch.testing.assert_close(rbf_linear(*inputs, weight, bias), rbf(*inputs) @ weight.T + bias)
    check(backend, [*inputs, weight, bias], order, rbf_linear)


@both_widths
@pytest.mark.parametrize("by_x_alone", [False, True])
def test_second_derivatives_in_chunks(backend, per_input, by_x_alone, monkeypatch):
    shrink_chunks(monkeypatch, 4)
    inputs = make_inputs(backend, 9, 3, 5, per_input, torch.float64)
    check(backend, inputs, 2, slopes_of(rbf) if by_x_alone else rbf)


@each_kernel
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_loss_on_the_slopes_is_accurate_in_float32(backend, kernel, offset):
    x, centres, log_sigmas = (t.detach() for t in make_inputs(backend, 30, 5, 9))
    places = offset * torch.randn(3, 5, device=backend.device)
    inputs = [x + places.repeat(10, 1), centres + places.repeat(3, 1), log_sigmas]
    compute = derivatives(slopes_of(partial(rbf, kernel=kernel)))
    found = compute(*(t.requires_grad_() for t in inputs))
    with kk.use_backend("reference"):
        exact = compute(*(t.detach().double().requires_grad_() for t in inputs))
    for name, value in exact.items():
        assert (found[name] - value).abs().max() <= 1e-5 * value.abs().max(), name


@pytest.mark.parametrize("read_out", [False, True])
def test_derivatives_taken_under_autocast_stay_in_float32(backend, read_out, monkeypatch):
    shrink_chunks(monkeypatch, 8)
    inputs = make_inputs(backend, 20, 3, 7)
    inputs += [torch.randn(2, 7, device=backend.device, requires_grad=True)] * read_out
    if backend.name == "reference" and read_out:
        pytest.skip("autocast reaches torch's own backward products")
    compute = derivatives(slopes_of(rbf_linear if read_out else rbf))
    with torch.autocast(backend.device):
        found = compute(*inputs)
    torch.testing.assert_close(found, compute(*inputs))
