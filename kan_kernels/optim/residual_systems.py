"""Levenberg-Marquardt systems for residuals that can be driven to zero, as an equation's can.

They damp every unknown alike, in proportion to the mean of the diagonal of `JᵀJ`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kan_kernels.optim.least_squares import Numbers
from kan_kernels.optim.systems import NormalEquations, add_gram, cholesky_solve

_PROBE_STEP = 0.1  # the share of a step at which the residuals' curvature is measured
_LARGEST_BEND = 1.0  # of the second-order term, against the step; beyond it neither is trusted
_LEVERAGE_PROBES = 8  # enough to rank rows by
_ITERATIONS = 60  # of conjugate gradients; each costs two backward passes
_INEXACTNESS = 1e-3  # they stop once the gradient of the damped model has fallen by this factor

LinearMap = Callable[[Tensor], Tensor]


class GeodesicSystem:
    """A stored Jacobian, factorised among the unknowns or among the rows, whichever are fewer.

    The loss has long, curved valleys. Each step follows the curve to second order, which is known
    as geodesic acceleration.

    Args:
        jacobian: `(n, rows)`.
        residuals: `(rows,)`.
        residuals_after: the residuals after a move.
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
        return velocity + correction, -float(change @ (2 * self.residuals + change))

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
