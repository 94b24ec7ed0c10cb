"""Adam and L-BFGS for a KAN: with the sparsity penalty, and grids that follow the data."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kan_kernels.data.datasets import Split
from kan_kernels.layers.stack import KANStack
from kan_kernels.optim.descent import Descent, Plan
from kan_kernels.optim.loop import Step
from kan_kernels.optim.losses import Loss
from kan_kernels.workflow.grids import bridge_gaps, rows_for_grid, update_grids
from kan_kernels.workflow.sparsity import Sparsity, sum_units
from kan_kernels.workflow.training import decayed_weights

_SUPPORTS = (0.5, 0.02, 0)  # in rows: coefficients that hold less are bridged, boldest try first
_ALLOWED_GROWTH = 0.05  # of the loss, by bridging


@dataclass(frozen=True)
class GridUpdates:
    """When Adam and L-BFGS move the grids: `count` times, from step `start` up to step `stop`."""

    count: int
    start: int
    stop: int

    def due(self, index: int) -> bool:
        period = max(1, self.stop // self.count)
        return self.start <= index < self.stop and index % period == 0


class StackDescent(Descent):
    """`Descent` with the sparsity penalty. It moves the grids, and bridges gaps in the data."""

    def __init__(
        self,
        stack: KANStack,
        loss: Loss,
        plan: Plan,
        generator: torch.Generator,
        sparsity: Sparsity,
        updates: GridUpdates,
    ) -> None:
        super().__init__(stack, loss, plan, generator, decayed_weights(stack))
        self.stack, self.sparsity, self.updates = stack, sparsity, updates
        x = loss.data.train.x
        finest = max(block.splines.grid_size for block in stack.blocks)
        self.rows = loss.data.train.rows(rows_for_grid(x, finest))
        self.units = [1.0] * (len(stack.layers) - 1) + [sum_units(stack.blocks[-1], loss.scale)]

    def objective(self, batch: Split) -> tuple[Tensor, Tensor]:
        if not self.sparsity.lamb:
            return super().objective(batch)
        x, penalties = self.stack.used_columns(batch.x), []
        for block, units in zip(self.stack.blocks, self.units, strict=True):
            penalties.append(self.sparsity.of_block(block, x, units))
            x = block(x)
        penalty = torch.stack(penalties).sum()
        self.penalty = float(penalty.detach())
        return self.loss(x, batch.y, batch.weights) + self.sparsity.lamb * penalty, x

    def before_step(self, index: int) -> bool:
        if not self.updates.due(index):
            return False
        moved = update_grids(self.stack.blocks, self.stack.used_columns(self.rows.x), True)
        return self._bridge_gaps() or moved

    def steps(self) -> Iterator[Step]:
        for count, step in enumerate(super().steps(), 1):
            if count == self.plan.steps and self.updates.stop:
                self._bridge_gaps()
            yield step

    def _bridge_gaps(self) -> bool:
        """Straighten as much of what the data hardly holds as the loss allows."""
        weights = [block.splines.coefficients for block in self.stack.blocks]
        before, saved = self.value(self.rows), [weight.clone() for weight in weights]
        for least_support in _SUPPORTS:
            if not bridge_gaps(self.stack, self.rows.x, least_support):
                return False
            if self.value(self.rows) <= before + _ALLOWED_GROWTH * abs(before):
                return True
            for weight, old in zip(weights, saved, strict=True):
                weight.copy_(old)
        return False
