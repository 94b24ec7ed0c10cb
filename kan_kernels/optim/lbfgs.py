"""torch's L-BFGS for a loop of the user's own, able to go on to very small losses."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

_TORCH_LIMIT = 1e-10  # torch ignores a step's curvature, y·s, below this
_FALL = 1e-4  # of the loss, before its unit follows: the history is lost each time that it does


class LBFGS(torch.optim.LBFGS):
    """`torch.optim.LBFGS`, which stalls near a loss of 1e-10, with a setting for that limit.

    Once the loss is small, it is given to torch in a unit near its own size, and torch's
    tolerances are then in that unit too.

    Args:
        params: the parameters. Those that require no gradient stay as they are.
        tolerance_ys: the least that the limit on a step's curvature may fall to.
        arguments, options: torch's, such as `lr`, `history_size` and `line_search_fn`.

    Example:
        >>> x = torch.ones(3, requires_grad=True)
        >>> optimiser = kk.LBFGS([x], line_search_fn="strong_wolfe")
        >>> def closure():
        ...     optimiser.zero_grad()
        ...     loss = x.square().sum()
        ...     loss.backward()
        ...     return loss
        >>> float(optimiser.step(closure)), bool(x.abs().max() < 1e-6)
        (3.0, True)
    """

    def __init__(
        self, params: ParamsT, *arguments: Any, tolerance_ys: float = 1e-32, **options: Any
    ) -> None:
        if not 0 <= tolerance_ys < math.inf:
            raise ValueError(f"tolerance_ys must be a number of at least 0, got {tolerance_ys!r}")
        super().__init__(params, *arguments, **options)
        least = max(tolerance_ys / _TORCH_LIMIT, torch.finfo(torch.float32).tiny)
        self.param_groups[0].update(least_unit=least, unit=max(1.0, least), last_loss=math.inf)

    def restart(self, loss: float) -> None:
        """Forget the curvature, and take a unit near this loss.

        Example:
            >>> optimiser = kk.LBFGS([torch.ones(3, requires_grad=True)])
            >>> optimiser.restart(1e-12)  # a loss that is tiny from the start
        """
        group = self.param_groups[0]
        size = max(abs(loss), group["least_unit"]) if math.isfinite(loss) else 1
        # Dividing by a power of two rounds nothing.
        group.update(unit=2.0 ** math.floor(math.log2(size)), last_loss=size)
        self.state.clear()

    def step(self, closure: Callable[[], Tensor]) -> Tensor:  # type: ignore[override]
        """Take up to `max_iter` iterations, and return the loss before them."""
        group = self.param_groups[0]
        size = max(group["last_loss"], group["least_unit"])
        if group["last_loss"] and size < _FALL * group["unit"]:
            self.restart(size)

        def in_units() -> Tensor:
            loss = torch.as_tensor(closure()).detach()
            group["last_loss"] = abs(float(loss))
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.grad /= group["unit"]
            return loss / group["unit"]

        return super().step(in_units) * group["unit"]
