"""Weights that solve an initial value problem in the order of time.

Plain least squares would accept one early error, if that let the solution rest at an equilibrium
for the remaining time. Here a row counts less the more residual lies before it, so the error is
pushed forward until it leaves the domain. The weights become equal as the residual vanishes.
"""

import torch
from torch import Tensor

from kan_kernels.workflow.equations.balance import Balance
from kan_kernels.workflow.equations.terms import Batch
from kan_kernels.workflow.equations.weights import flat

_TRUSTED = 1e-3  # a relative residual so far, up to which later rows count in full


def initial_time(batches: list[Batch], orders: list[int | None]) -> float | None:
    """Where the conditions hold, if there is one variable and they all hold at one value of it."""
    if any(batch.points[0].numel() > 1 for batch in batches):
        return None
    times: set[float] = set()
    for batch, order in zip(batches, orders, strict=True):
        low, high = map(float, batch.points.aminmax())
        if low == high or order == 0:
            times |= {low, high}
    return times.pop() if len(times) == 1 else None


class Timeline:
    """How the relative residual adds up from the initial time."""

    def __init__(
        self, start: float, batches: list[Batch], residuals: list[Tensor], balance: Balance
    ) -> None:
        self.sizes = [batch.size for batch in batches]
        times = flat(batch.select(batch.points) - start for batch in batches).abs()
        pairs = zip(residuals, balance.weights, strict=True)
        squares = flat((r * w / balance.size).square().sum(1) / len(r) for r, w in pairs)
        ordered, order = times.sort()
        totals = torch.cat([squares.new_zeros(1), squares[order].cumsum(0)])
        self.earlier, self.total = totals[torch.searchsorted(ordered, times)], totals[-1]

    def row_weights(self) -> list[Tensor]:
        """For each term, `(rows,)`."""
        return list((1 + self.earlier / _TRUSTED**2).rsqrt().split(self.sizes))

    def typical_share(self) -> float:
        """The part of the residual before a typical row, which falls as the error moves on."""
        shares = self.earlier[self.earlier > 0] / self.total
        return float(shares.log().mean().div(2).exp().nan_to_num(1))
