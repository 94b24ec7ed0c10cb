"""The grids of every `KAN` inside the model that is being solved for."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kan_kernels.data.sampling import bounded_rows, seeded
from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.stack import KANStack, Sample
from kan_kernels.workflow.equations import knots
from kan_kernels.workflow.equations.probes import InputLog, watching
from kan_kernels.workflow.equations.terms import Batch, Term
from kan_kernels.workflow.grids import INPUT_MARGIN, has_base, standardise_inputs
from kan_kernels.workflow.random_curves import draw_curves

# A new network starts with fine curves of its inputs, and nearly polynomial ones of its hidden
# nodes, which have no folds to get stuck in.
_FIRST_GRID, _LATER_GRID = 6, 1
_MOST_START_WEIGHTS = 1000  # a wider network starts with fewer intervals, to keep its steps quick
_BEND = 0.3  # of the starting curves, against their slope
_OUTPUT_SIZE = 0.5  # of the start, against the solution's expected size
_HIDDEN_MARGIN = 0.2  # of a node's range; a node that leaves its grid meets a kink
_CHEAP_WEIGHTS = 500  # so few hardly slow a step, so their grids double
_GROWTH = 1.5  # of larger grids, in one refinement
_MOST_WEIGHTS = 2500  # a step then takes about a second on one core
_FINE_GRID = 500  # intervals; more would need too many points, and magnify rounding errors

Inputs = dict[nn.Module, Tensor]


class Grids:
    """Make this while the model's parameters still say whether they are trained."""

    def __init__(self, model: nn.Module) -> None:
        stacks = [module for module in model.modules() if isinstance(module, KANStack)]
        self.blocks = {
            block
            for stack in stacks
            for block in stack.blocks
            if block.trains_splines and block.has_plain_weights and block.mask.any()
        }
        self.stacks = [stack for stack in stacks if self.blocks.intersection(stack.blocks)]
        self.inputs: Inputs = {}  # of each network, at the points that were last watched

    def evaluate(
        self, terms: list[Term], batches: list[Batch], keep_inputs: bool = False
    ) -> list[Tensor]:
        """The terms' residuals. The networks' inputs replace `inputs`, or go in front of them."""
        log = InputLog()
        with watching(self.stacks, log):
            values = [log.evaluate(term, batch) for term, batch in zip(terms, batches, strict=True)]
        new = log.inputs()
        for stack, x in self.inputs.items() if keep_inputs else ():
            new[stack] = torch.cat([new[stack], x]) if stack in new else x
        self.inputs = new
        return values

    def idle_parameters(self) -> set[nn.Parameter]:
        """The base weights that are zero: a spline can draw that curve anyway."""
        weights = (block.splines.base_weight for block in self.blocks if not has_base(block))
        return {weight for weight in weights if weight is not None}

    def start(self) -> list[KANBlock]:
        """Give new networks smooth random curves over their inputs; return their last blocks."""
        new = [stack for stack in self.stacks if not stack.is_fitted]
        generators = {stack: seeded(stack.seed) for stack in new}
        for stack, level, block, x in self._walk(self.inputs):
            if stack in new:
                affordable = (
                    _MOST_START_WEIGHTS // int(block.mask.sum()) - block.splines.spline_order
                )
                standardise_inputs(block, x, move_knots=False)
                draw_curves(
                    block, x, level, block.mask, generators[stack],
                    grid_size=max(1, min(_LATER_GRID if level else _FIRST_GRID, affordable)),
                    bend=_BEND,
                    size=_OUTPUT_SIZE if level == len(stack.blocks) - 1 else 1,
                )  # fmt: skip
        return [stack.blocks[-1] for stack in new if stack.blocks[-1] in self.blocks]

    def cover(self) -> bool:
        """Move the grids that their inputs are about to leave, and tell whether any moved."""
        moved = False
        for _, level, block, x in self._walk(self.inputs):
            splines, z = block.splines, block.normalise(x)
            if z.isfinite().all() and not knots.covers(splines, z, _margin(level)):
                knots.regrid(splines, z, _margin(level), splines.grid_size, None)
                moved = True
        return moved

    @property
    def size(self) -> int:
        return sum(block.splines.coefficients.numel() for block in self.blocks)

    @property
    def finest(self) -> int:
        return max((block.splines.grid_size for block in self.blocks), default=0)

    @property
    def are_cheap(self) -> bool:
        return self.size < _CHEAP_WEIGHTS

    @property
    def are_large(self) -> bool:
        return self.size > _MOST_WEIGHTS

    @property
    def can_refine(self) -> bool:
        return 0 < _GROWTH * self.size <= _MOST_WEIGHTS and self.finest < _FINE_GRID

    def refine(self, term: Term, batch: Batch, weights: Tensor) -> None:
        """Add knots where this term's residual is large, and go on covering the last inputs."""
        growth = 2 if self.are_cheap else _GROWTH
        before = {stack: len(x) for stack, x in self.inputs.items()}
        (values,) = self.evaluate([term], [batch], keep_inputs=True)
        errors = (values * weights).square().sum(1).nan_to_num(0, 0)
        for stack, level, block, x in self._walk(self.inputs):
            # Each call of the network on these points saw the residual's rows, in order.
            calls, rest = divmod(len(x) - before.get(stack, 0), len(errors))
            by_row = (
                F.pad(errors.repeat(calls), (0, before.get(stack, 0)))
                if calls and not rest
                else None
            )
            size = math.ceil(growth * block.splines.grid_size)
            knots.regrid(block.splines, block.normalise(x), _margin(level), size, by_row)

    def settle(self) -> None:
        """Mark the networks as fitted, and leave them rows to be plotted and pruned by."""
        for stack in self.stacks:
            if (x := self.inputs.get(stack)) is not None:
                stack.is_fitted, stack.sample = True, Sample(x[bounded_rows(x)])

    def _walk(self, inputs: Inputs) -> Iterator[tuple[KANStack, int, KANBlock, Tensor]]:
        """Each trained block with its inputs, which follow any change to the blocks before it."""
        for stack in filter(inputs.__contains__, self.stacks):
            x = stack.used_columns(inputs[stack])
            for level, block in enumerate(stack.blocks):
                if block in self.blocks:
                    yield stack, level, block, x
                if block is not stack.blocks[-1]:
                    x = block(x)


def _margin(level: int) -> float:
    return _HIDDEN_MARGIN if level else INPUT_MARGIN
