"""The CPU kernels split their work rightly over any number of threads."""

import pytest
import torch

import kan_kernels as kk
from kan_kernels import functional
from kan_kernels.accuracy import derivatives, mismatches
from tests.cases import make_inputs
from tests.drop_in.layers import gradients


def network(*width):
    return kk.KAN(list(width), seed=0)


@pytest.fixture(params=[1, 3, 16])
def threads(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)


@pytest.mark.parametrize(
    "shape",
    [(2, 90, 700, 5), (100, 40, 300, 5), (2100, 1, 70, 9), (9000, 3, 2, 5), (4200, 70, 17, 5)]
    + [(260, 3, 3200, 5)],
    ids=str,
)
def test_spline_kernels(threads, shape):
    inputs = make_inputs(*shape, dtype=torch.float64)
    assert not mismatches(derivatives(functional.kan_linear), inputs)
    few = [inputs[0][:700], *inputs[1:5]]
    assert not mismatches(derivatives(lambda *t: functional.edge_statistics(*t).mean_abs), few)
    assert not mismatches(derivatives(lambda *t: functional.bspline_basis(*t, 3)), inputs[:2])


@pytest.mark.parametrize(
    "shape", [(5, 30, 2000), (3000, 2, 100), (700, 20, 90), (3500, 9, 30)], ids=str
)
def test_rbf_kernels(threads, shape):
    batch, in_features, centres = shape
    shapes = ((batch, in_features), (centres, in_features), (centres,))
    inputs = [torch.rand(size, dtype=torch.float64, requires_grad=True) for size in shapes]
    assert not mismatches(derivatives(functional.rbf), inputs)


@pytest.mark.parametrize("make", [kk.FusedFastKANLayer, kk.GroupKANLayer, network])
def test_kernels_with_steps_around_the_edges(threads, make):
    layer, x = make(21, 30).double(), torch.randn(3000, 21).double()
    with kk.use_backend("reference"):
        expected = gradients(layer, x)
    torch.testing.assert_close(gradients(layer, x), expected)


@pytest.mark.parametrize(
    "make", [kk.FusedKANLayer, kk.FusedFastKANLayer, kk.FusedRBFLayer, kk.GroupKANLayer, network]
)
def test_results_do_not_depend_on_which_thread_takes_a_task(threads, make):
    layer, x = make(70, 24), torch.randn(5000, 70)
    first = gradients(layer, x)
    for _ in range(5):
        assert all(map(torch.equal, gradients(layer, x), first))
