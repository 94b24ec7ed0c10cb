"""Levenberg-Marquardt: the one loop behind `fit`, `solve` and the constants of a formula.

The loop only adds vectors and compares losses, so it serves NumPy arrays and tensors alike. The
linear algebra is in the `System` that the caller builds from its Jacobian; see `systems.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]
Numbers = float | Array  # one for each problem of a batch
Vector = TypeVar("Vector", Array, Tensor)
Move_co = TypeVar("Move_co", Array, Tensor, covariant=True)

MAX_DAMPING = 1e6  # a step is then a millionth of a gradient step, and a failure means a minimum
_MIN_DAMPING = 1e-30  # above zero, so that a failure can raise it again
_FASTEST_DECAY = 0.15  # of the damping, after a step that gained all that was predicted
_FIRST_GROWTH = 3.0  # of the damping after a failure; it doubles with each further one
_ROUNDING = 1e-15  # a gain below this share of the loss cannot be measured in float64


class Prior(Protocol[Vector]):
    """A penalty `xᵀ A x` that is added to the loss."""

    def penalty(self, x: Vector) -> Numbers:
        """`xᵀ A x`."""

    def product(self, x: Vector) -> Vector:
        """`A x`, which is half the penalty's gradient."""

    def add_to(self, matrix: Vector) -> None:
        """Add A to the matrix, in place."""


class System(Protocol[Move_co]):
    """The Gauss-Newton model of the loss around one point."""

    def solve(self, damping: Numbers) -> tuple[Move_co, Numbers] | None:
        """The damped step and the gain that it predicts, or None if it needs more damping."""


class SystemWithPrior(System[Vector], Protocol):
    def add_prior(self, prior: Prior[Vector], x: Vector) -> None:
        """Include the prior in the model around x."""


@dataclass(slots=True)
class Solution(Generic[Vector]):
    x: Vector
    loss: Numbers  # with the prior's penalty; infinite if the start's was not finite
    damping: Numbers  # to go on with; above MAX_DAMPING where no step lowers the loss
    steps: int


def least_squares(
    loss: Callable[[Vector], Numbers],
    linearise: Callable[[Vector], System[Vector]],
    start: Vector,
    *,
    prior: Prior[Vector] | None = None,
    callback: Callable[[Solution[Vector]], bool | None] | None = None,
    steps: int = 100,
    tolerance: float = 1e-10,
    goal: float = 0.0,
    damping: Numbers = 1e-3,
    start_loss: Numbers | None = None,
) -> Solution[Vector]:
    """Minimise a sum of squares, or a batch of independent ones.

    A step is only taken if it lowers the loss, so a loss that is infinite or NaN marks a point as
    forbidden. No linear-algebra error is raised: a system that cannot be solved gets more damping.

    Args:
        loss: the sum of squared residuals, from `(..., n)` to `(...)`.
        linearise: builds a `System` from the Jacobian and the residuals at a point.
        start: `(n,)`, or `(..., n)` in NumPy for a batch.
        prior: a quadratic penalty to add to the loss; the system must have `add_prior`.
        callback: gets the solution after each step, and stops the search by returning True.
        steps: the most times to call `linearise`.
        tolerance: stop once two steps in a row gain less than this share of the loss.
        goal: stop at this loss.
        damping: the first step's damping, relative to the system's own scale.
        start_loss: `loss(start)`, if it is known.

    Example:
        >>> from kan_kernels.optim.systems import SmallSystem
        >>> t = np.linspace(0, 1, 9)
        >>> def residuals(x):
        ...     return np.exp(x * t) - np.exp(2 * t)
        >>> def linearise(x):
        ...     return SmallSystem((t * np.exp(x * t))[None], residuals(x))
        >>> least_squares(lambda x: np.square(residuals(x)).sum(-1), linearise, np.zeros(1)).x
        array([2.])
    """

    def objective(x: Vector) -> Numbers:
        return loss(x) if prior is None else loss(x) + prior.penalty(x)

    with np.errstate(all="ignore"):
        value = loss(start) if start_loss is None else start_loss
        value = np.fmin(value if prior is None else value + prior.penalty(start), np.inf)
        best = Solution(start, value, damping + np.zeros_like(value), 0)
        active = np.isfinite(value) & (value > goal) & (start.shape[-1] > 0)
        was_slow = np.zeros_like(active)
        while best.steps < steps and active.any():
            system = linearise(best.x)
            if prior is not None:
                cast("SystemWithPrior[Vector]", system).add_prior(prior, best.x)
            before, best = best.loss, _step(objective, system, best, active)
            del system  # or two large matrices would be alive at once
            gain = before - best.loss
            # In a batch, a problem that failed has only raised its damping, and tries again.
            is_slow = (gain > 0) & (gain < tolerance * before)
            active &= ~(is_slow & was_slow) & (best.damping <= MAX_DAMPING) & (best.loss > goal)
            was_slow = np.asarray(is_slow)
            if callback is not None and callback(best):
                break
    return best


def _step(
    objective: Callable[[Vector], Numbers],
    system: System[Vector],
    best: Solution[Vector],
    active: NDArray[np.bool_],
) -> Solution[Vector]:
    """Raise the damping until some problem's loss falls, or none can."""
    x, value, damping, count = best.x, best.loss, best.damping, best.steps
    growth = _FIRST_GROWTH
    while (active & (damping <= MAX_DAMPING)).any():
        raised, growth = damping * growth, 2 * growth
        if (found := system.solve(damping)) is None:
            damping = raised
            continue
        trial, predicted = x + found[0], np.abs(found[1])
        reached = np.fmin(objective(trial), np.inf)
        better = active & (reached < value)
        # Nielsen's rule: the better the model predicted the gain, the less damping it needs.
        agreement = np.fmin((value - reached) / predicted, 1)
        decay = np.maximum(1 - (2 * agreement - 1) ** 3, _FASTEST_DECAY)
        lowered = np.maximum(damping * decay, _MIN_DAMPING)
        if better.all():
            return Solution(trial, reached, lowered, count + 1)
        raised = np.where(predicted <= _ROUNDING * value, np.inf, raised)
        damping = np.where(better, lowered, np.where(active, raised, damping))
        if better.any():
            x = cast(Vector, np.where(better[..., None], trial, x))
            return Solution(x, np.where(better, reached, value), damping, count + 1)
    return Solution(x, value, damping, count + 1)
