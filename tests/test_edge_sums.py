"""Per-edge statistics: every back end against the reference, and that against the layer itself."""

from functools import partial

import pytest
import torch

import kan_kernels as kk
from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.backends.reference import edge_sums as reference_sums
from kan_kernels.functional import edge_statistics, kan_linear
from tests.cases import DTYPES, make_inputs


def stacked(*inputs, **options):
    return torch.stack(edge_statistics(*inputs, **options))


def check(target, inputs, order=1, **options):
    target.require("edge_sums", inputs[0].dtype)
    with target.running():
        assert not mismatches(derivatives(partial(stacked, **options), order), inputs[:5])


@pytest.mark.parametrize("activation", ["silu", "identity", "gelu"])
def test_statistics_are_those_of_each_edge(activation, monkeypatch):
    monkeypatch.setattr(reference_sums, "_VALUES_AT_ONCE", 100)
    inputs = make_inputs(50, 3, 4, dtype=torch.float64)[:5]
    x, *weights = inputs
    edges = [
        kan_linear(x[:, i, None], *(w[i, None] for w in weights), base_activation=activation)
        for i in range(3)
    ]
    phi = torch.stack(edges, 1)
    expected = torch.stack([phi.abs().mean(0), phi.mean(0), phi.std(0, correction=0)])
    found = stacked(*inputs, base_activation=activation)
    leaves, grad = [x, *weights[1:]], torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (found, expected)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(target, dtype):
    check(target, make_inputs(64, 3, 18, dtype=dtype, device=target.device))


@pytest.mark.parametrize(
    ("shape", "outside", "absent"),
    [
        ((2, 1, 1, 1, 1), "linear", ()),
        ((70, 19, 70, 9, 5), "taper", (3,)),
        ((33, 2, 5, 40, 2), "linear", (4,)),
        ((2500, 2, 5, 5, 3), "linear", ()),
    ],
    ids=str,
)
def test_shapes_and_options(target, shape, outside, absent):
    if target.is_interpreted and shape[0] * shape[1] > 1000:
        pytest.skip("too slow in the interpreter")
    inputs = make_inputs(*shape, dtype=torch.float64, device=target.device)
    check(target, [None if i in absent else t for i, t in enumerate(inputs)], outside=outside)


def test_second_derivatives(backend):
    check(backend, make_inputs(12, 2, 3, dtype=torch.float64, device=backend.device), order=2)


def test_forward_mode():
    x, *weights = make_inputs(12, 2, 3, dtype=torch.float64)[:5]
    hessian = torch.func.hessian(lambda x: stacked(x, *weights).square().sum())
    with kk.use_backend("reference"):
        expected = hessian(x)
    torch.testing.assert_close(hessian(x), expected)
    assert torch.autograd.gradcheck(lambda x: stacked(x, *weights), x, check_forward_ad=True)


def test_the_spread_survives_a_large_mean(backend):
    backend.require("edge_sums", torch.float32)
    x, knots, coefficients, *_ = make_inputs(300, 2, 3, device=backend.device)
    spreads = (
        edge_statistics(x.clamp(-1, 1), knots, coefficients + shift).std for shift in (0, 300)
    )
    torch.testing.assert_close(*spreads, rtol=1e-3, atol=0)


def test_the_penalty_is_l1_plus_entropy_and_dead_edges_keep_it_finite(backend):
    backend.require("edge_sums", torch.float32)
    layer = kk.FusedKANLayer(3, 2, device=backend.device)
    layer.spline_scale.data[0] = layer.base_weight.data[0] = 0
    x = torch.randn(20, 3, device=backend.device)
    statistics = layer.edge_statistics(x)
    alive = statistics.mean_abs[1:].flatten()
    entropy = torch.distributions.Categorical(alive).entropy()
    penalty = layer.sparsity_penalty(x, lamb_l1=3, lamb_entropy=5)
    torch.testing.assert_close(penalty, 3 * alive.sum() + 5 * entropy)
    (penalty + statistics.std.sum()).backward()
    assert all(p.grad.isfinite().all() for p in (layer.coefficients, layer.spline_scale))
