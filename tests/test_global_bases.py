"""The Chebyshev, Legendre and Fourier bases, against NumPy and on every back end."""

import numpy as np
import pytest
import torch
from numpy.polynomial import chebyshev, legendre
from torch import nn

import kan_kernels as kk
from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.bases import Chebyshev, Fourier, Legendre
from kan_kernels.functional import basis_linear
from tests.cases import DTYPES
from tests.drop_in.layers import gradients, lively

each_basis = pytest.mark.parametrize("kind", [Chebyshev, Legendre, Fourier])


def from_numpy(basis, x):
    """The values, and their slopes."""
    if isinstance(basis, Fourier):
        k = np.arange(1, basis.frequencies + 1)
        waves = np.exp(1j * x)[..., None] ** k
        return [np.concatenate([each.real, each.imag], -1) for each in (waves, 1j * k * waves)]
    family = chebyshev.Chebyshev if isinstance(basis, Chebyshev) else legendre.Legendre
    polynomials = [family.basis(degree) for degree in range(basis.size)]
    values = np.stack([each(np.tanh(x)) for each in polynomials], -1)
    slopes = np.stack([each.deriv()(np.tanh(x)) for each in polynomials], -1)
    return values, slopes / np.cosh(np.clip(x, -300, 300))[..., None] ** 2


@each_basis
@pytest.mark.parametrize("degree", [1, 2, 64])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 3e-4)])
def test_values_and_slopes_equal_numpys_at_any_finite_point(target, kind, degree, dtype, tolerance):
    basis = kind(degree)
    target.require("edges", dtype, options=basis.options)
    sizes = torch.tensor(
        [0, 1e-30, 1e-4, 9, 50, 8191, 1e4, 3e6, 1e20, torch.finfo(dtype).max], dtype=dtype
    )
    x = torch.cat([2 * torch.randn(30, dtype=dtype), sizes, -sizes]).unsqueeze(1)
    values, slopes = from_numpy(basis, x[:, 0].double().numpy())
    x, mixture = x.to(target.device).requires_grad_(), torch.randn(basis.size).to(x)
    y = basis_linear(x, basis, torch.eye(basis.size).to(x).unsqueeze(0))
    (by_x,) = torch.autograd.grad(y.cpu() @ mixture, x, torch.ones(len(x), dtype=dtype))
    np.testing.assert_allclose(y.detach().cpu(), values, atol=tolerance, rtol=0)
    expected = slopes @ mixture.double().numpy()
    np.testing.assert_allclose(by_x[:, 0].cpu(), expected, atol=tolerance * degree**2, rtol=0)


def check(target, basis, shape, dtype=torch.float32, order=1):
    target.require("edges", dtype, options=basis.options)
    batch, inputs, outputs = shape
    shapes = [(batch, inputs), (inputs, basis.size, outputs), (inputs, outputs), outputs]
    tensors = [torch.randn(each).to(target.device, dtype).requires_grad_() for each in shapes]
    with target.running():
        compute = derivatives(lambda x, *weights: basis_linear(x, basis, *weights), order)
        assert not mismatches(compute, tensors)


@each_basis
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(backend, kind, dtype):
    check(backend, kind(5), (45, 3, 19), dtype)


@pytest.mark.parametrize("basis", [Chebyshev(1), Legendre(40), Fourier(8)], ids=str)
@pytest.mark.parametrize(
    "shape", [(0, 2, 2), (2, 9, 70), (600, 2, 1), (530, 37, 29), (300, 2, 1100)], ids=str
)
def test_shapes(target, basis, shape):
    if target.is_interpreted and shape[0] > 2:
        pytest.skip("too slow in the interpreter")
    check(target, basis, shape, torch.float64)


@each_basis
def test_derivatives_to_the_fourth_order(backend, kind):
    check(backend, kind(4), (20, 2, 9), torch.float64, order=2 if backend.is_interpreted else 4)


@each_basis
@pytest.mark.parametrize("base_activation", ["silu", None])
@pytest.mark.parametrize("degree", [3, 64])
def test_signals_and_gradients_keep_their_size_through_eight_layers(kind, degree, base_activation):
    options = {"basis": kind(degree), "base_activation": base_activation}
    stack = nn.Sequential(*(kk.BasisKANLayer(32, 32, **options) for _ in range(8)))
    x, grad = torch.randn(100, 32, requires_grad=True), torch.randn(100, 32)
    y = stack(x)
    (by_x,) = torch.autograd.grad(y, x, grad)
    assert 0.1 < y.std(0).mean() < 2
    assert 0.1 < by_x.std() < 2


@each_basis
def test_an_eight_layer_stack_trains(kind):
    widths = [2, *[12] * 7, 1]
    stack = nn.Sequential(
        *(kk.BasisKANLayer(*pair, basis=kind(6)) for pair in zip(widths, widths[1:], strict=False))
    )
    x = 2 * torch.rand(200, 2) - 1
    y = torch.sin(3 * x[:, :1]) * x[:, 1:]
    optimiser = torch.optim.Adam(stack.parameters(), 1e-3)
    for _ in range(150):
        optimiser.zero_grad()
        loss = (stack(x) - y).square().mean()
        loss.backward()
        optimiser.step()
    assert loss < 0.02 * y.var()


@pytest.mark.parametrize("threads", [3, 16])
def test_threads(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer = lively(kk.BasisKANLayer(70, 40, basis=Chebyshev(4), dtype=torch.float64))
    x = torch.randn(2100, 70).double()
    with kk.use_backend("reference"):
        expected = gradients(layer, x)
    torch.testing.assert_close(gradients(layer, x), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Chebyshev(0), "degree must be an integer of at least 1, got 0"),
        (lambda: Legendre(2.0), "degree must be an integer"),
        (lambda: Fourier(65), "frequencies must be at most 64, got 65"),
    ],
)
def test_bad_degrees_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
