"""`solve` against closed forms and SciPy, and what it does when things go wrong."""

import copy
import gc
import itertools
import math
import weakref

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import torch
from torch import nn

import kan_kernels as kk
from benchmarks.pde_set import PROBLEMS, mlp, relative_error
from kan_kernels.workflow.equations import solver, solving
from tests.equations.helpers import line, oscillator, slope, solved, worst_error

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def sine(t):
    return torch.sin(2 * t)


def kan(*width, **options):
    return kk.KAN(list(width), **{"k": 5, "seed": 0, "dtype": torch.float64, **options})


def test_poisson_with_boundary_terms(tmp_path):
    model, problem = kan(2, 4, 1), PROBLEMS["poisson"]
    history = solved(model, problem.terms(model), tolerance=1e-4)
    assert relative_error(problem, model) < history.residual <= 1e-4
    assert history.residual == pytest.approx(min(history["test_loss"]))
    assert history.residual == pytest.approx(math.hypot(*history.term_residuals))
    assert model.is_fitted
    model.save(tmp_path / "u.kan")
    assert relative_error(problem, kk.KAN.load(tmp_path / "u.kan")) < 1e-4


def test_a_coefficient_from_measurements():
    model, problem = kan(2, 4, 1), PROBLEMS["heat"]
    solved(model, problem.terms(model), tolerance=5e-4)
    assert relative_error(problem, model) < 1e-3


def test_noisy_measurements_give_the_least_squares_estimate():
    times = torch.linspace(0, 2, 50, dtype=torch.float64)[:, None]
    measured = torch.exp(-0.7 * times) + 0.02 * torch.randn_like(times)
    model = kan(1, 1)
    model.rate = nn.Parameter(torch.tensor(2.0))
    terms = [
        (lambda model, t: slope(model(t), t) + model.rate * model(t), line(0, 2)),
        (lambda model, t: model(t) - measured, times),
    ]
    with pytest.warns(RuntimeWarning, match=r"terms\[1\].*noisy measurements"):
        solved(model, terms, steps=12)
    (rate, _), covariance = scipy.optimize.curve_fit(
        lambda t, rate, size: size * np.exp(-rate * t), *torch.cat([times, measured], 1).T.numpy()
    )
    assert model.rate.item() == pytest.approx(rate, abs=covariance[0, 0] ** 0.5)


@pytest.mark.parametrize("end", [8, -8], ids=["forward", "backward"])
def test_a_nonlinear_system_does_not_come_to_rest_at_an_equilibrium(end):
    def rates(prey, hunters):
        return [prey * (1.5 - hunters), hunters * (prey - 3)]

    def equations(model, t):
        fields = model(t).split(1, 1)
        return torch.cat([slope(u, t) - f for u, f in zip(fields, rates(*fields), strict=True)], 1)

    start, model, times = torch.tensor([2.0, 1.0]), kan(1, 2), np.linspace(0, end, 40)
    terms = [(equations, line(0, end)), (lambda model, t: model(t) - start, [[0]])]
    solved(model, terms, tolerance=1e-5)
    expected = scipy.integrate.solve_ivp(
        lambda _, u: rates(*u), (0, end), start.tolist(), t_eval=times, rtol=1e-11, atol=1e-11
    )
    np.testing.assert_allclose(model.predict(times), expected.y.T, atol=1e-4)


def test_a_beam_of_fourth_order():
    def derivative(model, x, order):
        u = model(x)
        for _ in range(order):
            u = slope(u, x)
        return u

    def ends(model, x):
        return torch.cat([model(x), derivative(model, x, 2)], 1)

    terms = [
        (lambda m, x: derivative(m, x, 4) - x.sin(), line(0, math.pi)),
        (ends, [[0], [math.pi]]),
    ]
    solved(model := mlp(1, 8, 1).double(), terms, tolerance=1e-5)
    assert worst_error(model, torch.sin, 0, math.pi) < 1e-4


def test_knots_gather_in_a_boundary_layer():
    def equation(model, x):
        du = slope(model(x), x)
        return 0.01 * slope(du, x) + du

    model = kan(1, 1)
    solved(model, [(equation, line(0, 1)), (lambda m, x: m(x) - x, [[0], [1]])], tolerance=1e-5)
    assert worst_error(model, lambda x: 1 - torch.exp(-100 * x), 0, 1) < 1e-4
    knots = model.blocks[0].denormalise(model.blocks[0].splines.knots.T)
    assert (knots < 0.05).double().mean() > 0.1


@pytest.mark.parametrize("length, size, factor", [(1e-6, 1e7, 1e-9), (1e5, 1e-8, 1e12)])
def test_units_do_not_matter(length, size, factor):
    def equation(model, t):
        u = model(t)
        return factor * (slope(slope(u, t), t) + 4 / length**2 * u)

    def ends(model, t):
        return model(t) - size * sine(t / length)

    model = kan(1, 2, 1)
    solved(model, [(equation, line(0, length)), (ends, np.array([[0], [length]]))], tolerance=1e-6)
    assert worst_error(model, lambda t: size * sine(t / length), 0, length) < 1e-5 * size


@pytest.mark.parametrize(
    "points",
    [
        torch.linspace(0, 2, 200)[:, None],
        np.linspace(0, 2, 40)[:, None],
        lambda: 2 * torch.rand(7, 1),
    ],
    ids=["tensor", "few in an array", "draws seven"],
)
def test_points_as_users_give_them_and_a_float32_model(points):
    model = kk.KAN([1, 1], k=5, seed=0).train()
    model.blocks[0].splines.bias.requires_grad_(False)
    before = [(id(p), p.requires_grad, p.dtype) for p in model.parameters()]
    solved(model, oscillator(points), tolerance=1e-5)
    assert worst_error(model, sine) < 3e-5
    assert [(id(p), p.requires_grad, p.dtype) for p in model.parameters()] == before
    assert model.training
    assert all(buffer.dtype != torch.float64 for buffer in model.buffers())


def test_a_kan_inside_a_module_that_builds_in_the_conditions():
    class Solution(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = kan(1, 1)

        def forward(self, t):
            return 2 * t + t**2 * self.network(100 * t + 7)

    solved(model := Solution(), oscillator()[:1], tolerance=1e-7)
    assert worst_error(model, sine) < 1e-7


def test_derivatives_by_torch_func():
    def equation(model, t):
        return torch.func.vmap(torch.func.jacrev(model))(t)[..., 0] + model(t)

    model = kan(1, 1)
    solved(model, [(equation, line(0, 2)), (lambda m, t: m(t) - 1, [[0]])], tolerance=1e-6)
    assert worst_error(model, lambda t: torch.exp(-t)) < 1e-5


def test_a_second_solve_goes_on_from_the_first():
    model = kan(1, 2, 1)
    first = solved(model, oscillator(), tolerance=1e-4)
    assert solved(model, oscillator(), steps=2).residual < 2 * first.residual < 2e-4


def test_more_weights_than_rows():
    solved(
        model := mlp(1, 32, 32, 1), oscillator(torch.linspace(0, 2, 60)[:, None]), tolerance=1e-5
    )
    assert worst_error(model, sine) < 1e-4


@pytest.mark.parametrize("model", [lambda: mlp(1, 8, 1), lambda: kan(1, 1)], ids=["mlp", "kan"])
def test_a_large_model_needs_no_jacobian(model, monkeypatch):
    monkeypatch.setattr(solver, "_JACOBIAN_ENTRIES", 1000)
    monkeypatch.delattr(solver, "TermJacobian")
    solved(model := model(), oscillator(), tolerance=5e-3)
    assert worst_error(model, sine) < 2e-2


def test_no_graph_outlives_its_step():
    def equation(model, t):
        u = model(t)
        inputs.append(weakref.ref(t))
        return slope(slope(u, t), t) + 4 * u

    inputs = []
    solved(mlp(1, 8, 1), [(equation, line(0, 2)), oscillator()[1]], tolerance=0.1)
    gc.collect()
    assert inputs
    assert not any(reference() is not None for reference in inputs)


def test_terms_that_contradict_each_other_are_reported():
    def too_high(model, t):
        return model(t) - 5

    with pytest.warns(RuntimeWarning, match=r"not converged.*held-out.*did not help.*terms\["):
        history = solved(kan(1, 1), [*oscillator(), (too_high, [[0]])])
    assert not history.converged
    assert len(history["train_loss"]) < 100


def test_a_fit_of_too_few_points_is_not_called_held_out():
    history = solved(kan(1, 1), oscillator(torch.linspace(0, 2, 5)[:, None]))
    assert "training points" in history.message
    assert "test_loss" not in history


def test_the_time_limit(monkeypatch):
    monkeypatch.setattr(solving, "perf_counter", itertools.count().__next__)
    with pytest.warns(RuntimeWarning, match="ran out of time"):
        history = solved(mlp(1, 8, 1), oscillator(), time_limit=6, tolerance=1e-12)
    assert 1 <= len(history["train_loss"]) <= 3


@pytest.mark.parametrize("fault", [KeyboardInterrupt, math.nan])
def test_the_best_weights_survive(fault):
    (equation, points), start = oscillator()
    calls = itertools.count()

    def failing(model, t):
        if next(calls) < 150:
            return equation(model, t)
        if fault is KeyboardInterrupt:
            raise fault
        return equation(model, t) * fault

    model = kk.KAN([1, 2, 1], k=5, seed=0)
    expected = pytest.raises(fault) if fault is KeyboardInterrupt else pytest.warns(match="finite")
    with expected:
        solved(model, [(failing, points), start], tolerance=1e-14)
    assert worst_error(model, sine) < 1e-3
    assert model.dtype == torch.float32
    assert model.blocks[0].splines.coefficients.requires_grad


def test_progress(capsys):
    kk.solve(kan(1, 1), oscillator(), tolerance=1e-3)
    shown = capsys.readouterr()
    assert "residual:" in shown.err
    assert "converged" in shown.out


POINTS = torch.rand(30, 1)
MISTAKES = {
    "mean": (lambda m, t: m(t).square().mean(), POINTS, "one row for each"),
    "centred": (lambda m, t: m(t) - m(t).mean(), POINTS, "mixes rows"),
    "neighbours": (lambda m, t: m(t) - m(t).detach().roll(1), line(0, 1), "mixes rows"),
    "tiny": (lambda m, t: 1e-20 * m(t).cumsum(0), POINTS, "mixes rows"),
    "broadcast": (lambda m, t: m(t) - POINTS[:, 0], POINTS, r"mixes rows.*\(30, 30\)"),
    "small broadcast": (lambda m, t: m(t) - POINTS[:3, 0], POINTS[:3], "mixes rows"),
    "tuple": (lambda m, t: (m(t), m(t)), POINTS, "one real tensor, got tuple"),
    "singular": (lambda m, t: m(t) / t, [[1], [0]], r"not finite at the point \[0.0\]"),
    "no graph": (lambda m, t: torch.autograd.grad(m(t).sum(), t)[0], POINTS, "create_graph"),
    "float32": (lambda m, t: m(t) @ torch.ones(1, 2), POINTS, r"float32.*\.double\(\)"),
    "float32 module": (lambda m, t: m(t) - nn.Linear(1, 1)(t), POINTS, r"float32.*\.double\(\)"),
    "no points": (lambda m, t: m(t), lambda: torch.empty(0, 1), "at least one row"),
    "nan points": (lambda m, t: m(t), [[math.nan]], "not all finite"),
    "swapped": (POINTS, lambda m, t: m(t), "pairs"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(name):
    *term, message = MISTAKES[name]
    model = kk.KAN([1, 2, 1], seed=0)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        solved(model, [*oscillator(), term])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "model",
    [
        kan(1, 2, 1, k=[5, 2]),
        kk.FusedKANLayer(1, 1, spline_order=1),
        nn.Sequential(nn.Linear(1, 4), nn.ReLU(inplace=True), nn.Linear(4, 1)),
    ],
)
def test_a_rough_model_is_refused(model):
    with pytest.raises(ValueError, match=r"order 2.*too rough"):
        solved(model, oscillator())


def test_a_constant_outside_the_model_is_pointed_out():
    rate = nn.Parameter(torch.ones(()))
    with pytest.warns(RuntimeWarning, match="not a parameter of the model"):
        solved(kan(1, 1), [(lambda m, t: m(t) - rate * t, POINTS)], tolerance=1e-3)


@pytest.mark.parametrize("options", [{"steps": 0}, {"time_limit": math.nan}, {"tolerance": "1"}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        solved(kan(1, 1), oscillator(), **options)
