"""Levenberg-Marquardt systems for residuals that can be driven to zero, as an equation's can.

They damp every unknown alike, in proportion to the mean of the diagonal of `JᵀJ`.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from kan_kernels.optim.least_squares import Numbers
from kan_kernels.optim.systems import NormalEquations, add_gram, cholesky_solve

_PROBE_STEP = 0.1  # the share of a step at which the residuals' curvature is measured
_LARGEST_BEND = 1.0  # of the second-order term, against the step; beyond it neither is trusted
_MOST_TRIALS = 6  # of one step, as it is corrected; each costs far less than a new Jacobian
_CLOSE = 0.1  # a loss is near enough to its prediction within this share of itself and of the gain
_LEAST_APPROACH = 0.8  # corrections end once one leaves more than this share of the excess
_LEVERAGE_PROBES = 8  # enough to rank rows by
_ITERATIONS = 60  # of conjugate gradients; each costs two backward passes
_INEXACTNESS = 1e-3  # they stop once the gradient of the damped model has fallen by this factor

LinearMap = Callable[[Tensor], Tensor]


class GeodesicSystem:
    """A stored Jacobian, factorised among the unknowns or among the rows, whichever are fewer.

    The loss has long, curved valleys. Each step follows the curve to second order, which is known
    as geodesic acceleration, and is then corrected until the residuals are as predicted.

    Args:
        jacobian: `(n, rows)`.
        residuals: `(rows,)`.
        residuals_after: the residuals after a move. The returned step is one of the moves tried.
    """

    def __init__(self, jacobian: Tensor, residuals: Tensor, residuals_after: LinearMap) -> None:
        self.jacobian, self.residuals, self.residuals_after = jacobian, residuals, residuals_after
        self.by_rows = len(residuals) < len(jacobian)
        vectors = jacobian.T if self.by_rows else jacobian
        gram = vectors.new_zeros(len(vectors), len(vectors))
        add_gram(gram, vectors)
        metric = (gram.trace() / len(jacobian)).expand(len(gram))
        self.equations = NormalEquations(gram, torch.zeros_like(metric), metric)
        self.factor: Tensor | None = None

    def solve(self, damping: Numbers) -> tuple[Tensor, float] | None:
        self.factor = self.equations.factor(float(damping))
        if self.factor is None:
            return None
        velocity = self._cancelling(self.residuals, self.factor)
        change = velocity @ self.jacobian
        probed = self.residuals_after(_PROBE_STEP * velocity)
        bend = ((probed - self.residuals) / _PROBE_STEP - change) / _PROBE_STEP
        correction = self._cancelling(bend, self.factor)
        if not correction.norm() <= _LARGEST_BEND * velocity.norm():
            return None
        gain = -float(change @ (2 * self.residuals + change))
        return self._corrected(velocity, velocity + correction, gain, self.factor), gain

    def _corrected(self, velocity: Tensor, move: Tensor, gain: float, factor: Tensor) -> Tensor:
        """Cancel what the linear model missed, again and again, with Anderson's acceleration."""
        predicted = float(self.residuals.square().sum()) - gain
        best, excess = move, math.inf
        targets: list[Tensor] = []
        misses: list[Tensor] = []
        for _ in range(_MOST_TRIALS):
            reached = self.residuals_after(move)
            loss = float(reached.square().sum())
            before, excess = excess, loss - predicted
            best = move if excess < before else best
            if not _CLOSE * min(gain, loss) < excess < _LEAST_APPROACH * before:
                break
            missed = reached - self.residuals - move @ self.jacobian
            targets.append(velocity + self._cancelling(missed, factor))
            misses.append((targets[-1] - move) @ self.jacobian)
            move = _extrapolated(torch.stack(targets), torch.stack(misses))
        return best

    def leverages(self, generator: torch.Generator) -> Tensor:
        """`(rows,)`: roughly, how much the latest step relied on each row alone."""
        if self.factor is None:
            return torch.ones_like(self.residuals)
        shape = (len(self.residuals), _LEVERAGE_PROBES)
        probes = torch.randn(shape, generator=generator, device="cpu").to(self.residuals)
        return (self._cancelling(probes, self.factor).T @ self.jacobian).square().mean(0)

    def _cancelling(self, residuals: Tensor, factor: Tensor) -> Tensor:
        """The damped move that cancels these residuals."""
        if self.by_rows:
            return -(self.jacobian @ cholesky_solve(factor, residuals))
        return -cholesky_solve(factor, self.jacobian @ residuals)


def _extrapolated(targets: Tensor, misses: Tensor) -> Tensor:
    """The affine combination of the targets whose same combination of misses is least."""
    shares = misses[-1] @ torch.linalg.pinv((misses[:-1] - misses[-1]).nan_to_num(0, 0, 0))
    move: Tensor = targets[-1] - shares @ (targets[:-1] - targets[-1])
    return move


class MatrixFreeSystem:
    """A Jacobian known only by its products, solved roughly by conjugate gradients.

    Its memory is a few vectors.

    Args:
        jvp: `v -> J v`.
        vjp: `u -> Jᵀ u`.
        residuals: `(rows,)`.
        generator: draws the probe that measures the size of J.
    """

    def __init__(
        self, jvp: LinearMap, vjp: LinearMap, residuals: Tensor, generator: torch.Generator
    ) -> None:
        self.jvp, self.vjp, self.residuals = jvp, vjp, residuals
        probe = torch.randn(len(residuals), generator=generator, device="cpu").to(residuals)
        self.metric = float(vjp(probe).square().mean())

    def solve(self, damping: Numbers) -> tuple[Tensor, float] | None:
        shift, left = float(damping) * self.metric, self.residuals
        direction = -self.vjp(left)
        move, slope = torch.zeros_like(direction), direction @ direction
        goal = _INEXACTNESS**2 * slope
        for _ in range(_ITERATIONS):
            if not slope > goal:
                break
            change = self.jvp(direction)
            length = slope / (change @ change + shift * direction @ direction)
            move, left = move + length * direction, left + length * change
            descent = -self.vjp(left) - shift * move
            previous, slope = slope, descent @ descent
            direction = descent + slope / previous * direction
        return move, float(self.residuals @ self.residuals - left @ left)
