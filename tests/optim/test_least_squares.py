"""The shared solver against SciPy and closed forms."""

import numpy as np
import pytest
import scipy.optimize
import torch

from kan_kernels.optim.least_squares import MAX_DAMPING, least_squares
from kan_kernels.optim.systems import NormalEquations, SmallSystem

T = np.linspace(0, 3, 40)


def decay(y):
    """a · exp(-b t) + c against y: the residuals, the loss and the linearisation."""

    def residuals(x):
        return x[..., :1] * np.exp(-x[..., 1:2] * T) + x[..., 2:] - y

    def linearise(x):
        curve = np.exp(-x[..., 1:2] * T)
        return SmallSystem(np.stack([curve, -x[..., :1] * T * curve, curve**0], -2), residuals(x))

    return residuals, lambda x: np.square(residuals(x)).sum(-1), linearise


def noisy(seed):
    rng = np.random.default_rng(seed)
    return rng.uniform(1, 5) * np.exp(-rng.uniform(0.5, 3) * T) + 0.05 * rng.normal(size=len(T))


def test_one_problem_and_a_batch_reach_scipys_minimum():
    ys = np.stack([noisy(seed) for seed in range(6)])
    batch = least_squares(*decay(ys.reshape(2, 3, -1))[1:], np.ones((2, 3, 3)))
    for y, together in zip(ys, batch.x.reshape(6, 3), strict=True):
        residuals, loss, linearise = decay(y)
        expected = scipy.optimize.least_squares(residuals, np.ones(3), xtol=1e-14, ftol=1e-14).x
        alone = least_squares(loss, linearise, np.ones(3))
        np.testing.assert_allclose(alone.x, expected, atol=1e-6)
        np.testing.assert_allclose(together, expected, atol=1e-6)
        assert alone.loss == pytest.approx(loss(alone.x))
        assert alone.steps < 30


class Ridge:
    def penalty(self, x):
        return 3 * float(x @ x)

    def product(self, x):
        return 3 * x

    def add_to(self, matrix):
        matrix[range(len(matrix)), range(len(matrix))] += 3


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_prior_gives_ridge_regression(library):
    rng = np.random.default_rng(0)
    a, y, start = rng.normal(size=(5, 8)), rng.normal(size=5), np.ones(8)
    expected = np.linalg.solve(a.T @ a + 3 * np.eye(8), a.T @ y)
    if library == "torch":
        a, y, start = map(torch.tensor, (a, y, start))

    def linearise(x):
        if library == "numpy":
            return SmallSystem(a.T, a @ x - y)
        return NormalEquations(a.T @ a, a.T @ (a @ x - y), torch.ones_like(x))

    found = least_squares(
        lambda x: float(((a @ x - y) ** 2).sum()), linearise, start, prior=Ridge()
    )
    np.testing.assert_allclose(found.x, expected, atol=1e-8)


@pytest.mark.parametrize("bad", [0.0, np.nan, np.inf, 1e200])
def test_a_useless_derivative_leaves_its_unknown_alone(bad):
    def linearise(x):
        return SmallSystem(np.stack([T, np.full_like(T, bad)]), (x[0] - 2) * T)

    found = least_squares(lambda x: np.square((x[0] - 2) * T).sum(), linearise, np.array([0.0, 7]))
    np.testing.assert_allclose(found.x, [2, 7])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e30])
def test_a_matrix_that_cannot_be_factorised_ends_the_search(bad):
    start = torch.ones(3, dtype=torch.float64)
    found = least_squares(
        lambda x: float(x @ x), lambda x: NormalEquations(x.new_full((3, 3), bad), x, x), start
    )
    assert torch.equal(found.x, start)
    assert found.damping > MAX_DAMPING


def test_forbidden_points_are_never_taken_and_a_broken_start_spoils_no_other():
    _, loss, linearise = decay(4 * np.exp(-2 * T))
    starts = np.array([[1, 1, 1], [np.nan, 1, 1]])
    found = least_squares(lambda x: np.where(x[..., 1] > 1.5, np.nan, loss(x)), linearise, starts)
    assert 1 < found.x[0, 1] <= 1.5
    assert found.loss[0] < loss(starts[0])
    assert found.loss[1] == np.inf


def test_the_callback_sees_falling_losses_and_can_stop():
    _, loss, linearise = decay(noisy(0))
    seen = []

    def callback(solution):
        seen.append(float(solution.loss))
        return len(seen) == 3

    assert least_squares(loss, linearise, np.ones(3), callback=callback).steps == 3
    assert loss(np.ones(3)) > seen[0] > seen[1] > seen[2]
    assert 0.2 < least_squares(loss, linearise, np.ones(3), goal=seen[0]).loss == seen[0]
