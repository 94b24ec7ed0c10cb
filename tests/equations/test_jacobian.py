"""Each way to a residual's Jacobian, against one backward pass for every row."""

import pytest
import torch
from torch import nn

import kan_kernels as kk
from benchmarks.pde_set import mlp
from kan_kernels.workflow.equations.jacobian import TermJacobian
from kan_kernels.workflow.equations.model_state import prepared, trained_names
from kan_kernels.workflow.equations.terms import Batch, Term
from kan_kernels.workflow.equations.weights import Weights, flat
from tests.equations.helpers import slope

ROWS = 9
MEASURED = torch.linspace(0, 1, ROWS)


class Bumps(kk.bases.Basis):
    size = 3

    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.tensor([-1.0, 0, 1]))

    def forward(self, x):
        return torch.exp(-(x[..., None] - self.centres).square())


class OwnWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.zeros(6, 2))

    def forward(self, x):
        return torch.sin(x @ self.inner) @ self.outer


def on(basis):
    return nn.Sequential(kk.BasisKANLayer(2, 3, basis=basis), kk.BasisKANLayer(3, 2, basis=basis))


def edited_kan():
    model = kk.KAN([2, [2, 1], 2], k=5, seed=0)
    model.remove_edge(0, 0, 1)
    model.fix_symbolic(1, 0, 0, "sin", fit_params_bool=False)
    return model


def tied():
    layer = nn.Linear(2, 2)
    return nn.Sequential(layer, nn.Tanh(), layer)


MODELS = {
    "mlp": lambda: mlp(2, 4, 4, 2),
    "tied": tied,
    "kan": edited_kan,
    "chebyshev": lambda: on(kk.bases.Chebyshev(4)),
    "own basis": lambda: on(Bumps()),
    "own weights": OwnWeights,
    "fastkan": lambda: kk.FastKAN([2, 3, 2], seed=0),
    "rbfn": lambda: kk.RBFN([2, 6, 2], seed=0),
    "weight norm": lambda: nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(2, 10)), nn.Tanh(), nn.Linear(10, 2)
    ),
}


def third_order(model, x):
    u, v = model(x.requires_grad_()).unbind(1)
    du = slope(u, x)
    return torch.stack([slope(slope(du[:, 0], x)[:, 1], x)[:, 0] * v, du[:, 1] - MEASURED], 1)


def stacked_rows(model, x):
    left, right = model(torch.cat([x, x + 0.3])).chunk(2)
    return slope(left[:, 0], x)[:, 0] - right[:, 1] - MEASURED


def with_torch_func(model, x):
    return torch.func.vmap(torch.func.jacrev(model))(x).flatten(1)


def compare(model, residual):
    """Returns the names that took the slowest way."""
    x, rows = torch.rand(ROWS, 2).double(), torch.tensor([7, 0, 3, 4])
    weights = Weights(model.double(), trained_names(model))
    term = Term(0, residual, x, model, x)
    with prepared(model):
        jacobian = TermJacobian(term, Batch(x), weights)
    weights.set(weights.get() + 0.1 * torch.randn(weights.size))
    values = term(Batch(x, rows))
    gradients = (
        torch.autograd.grad(value, weights.parameters, retain_graph=True, materialize_grads=True)
        for value in values.T.flatten()
    )
    expected = torch.stack([flat(each) for each in gradients], 1)
    found = x.new_zeros(weights.size, *values.T.shape)
    with prepared(model), torch.no_grad():
        jacobian.fill(Batch(x, rows), weights, found)
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(found.flatten(1), expected)
    return jacobian.slow_names


@pytest.mark.parametrize("name", MODELS)
def test_any_module_needs_one_pass_but_for_a_few_weights(name):
    model = MODELS[name]()
    assert Weights(model, compare(model, third_order)).size <= 8


@pytest.mark.parametrize("residual", [stacked_rows, with_torch_func])
@pytest.mark.parametrize("name", ["mlp", "chebyshev"])
def test_residuals_that_hooks_cannot_follow(name, residual):
    assert compare(MODELS[name](), residual) == []


def test_residuals_that_torch_func_cannot_follow_either():
    model = mlp(2, 3, 2)
    slow = compare(model, lambda model, x: stacked_rows(model, x.requires_grad_()))
    assert slow == trained_names(model)


def test_a_constant_that_no_checked_row_depends_on():
    model = mlp(2, 3, 2)
    model.rate, model.switch = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(()))

    def residual(model, x):
        return model(x) * (1 + model.rate * (model.switch.detach().abs() > 0.01))

    assert compare(model, residual) == ["rate"]
