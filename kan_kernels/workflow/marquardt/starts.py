"""Random starts, compared by successive halving, which find an untrained model a good basin."""

import itertools
import sys
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.layers.block import KANBlock
from kan_kernels.workflow.grids import standardise_inputs
from kan_kernels.workflow.marquardt.jacobian import forward_pass
from kan_kernels.workflow.marquardt.problem import Problem, free_edges, weight_count, working_copy
from kan_kernels.workflow.marquardt.trainer import Trainer
from kan_kernels.workflow.random_curves import draw_curves

_START_GRID = 5  # fine enough to tell a good basin from a bad one
_START_ROWS = 400  # likewise, unless the weights need more
_START_WORK = 1.5e9  # rows × outputs × weights², summed over the starts
_STEPS_PER_GRID = 15  # a refined fit starts close to its minimum


class _Style(NamedTuple):
    """A way to start. Each finds some kinds of function that the others miss."""

    grid: int  # one interval is a polynomial, which has no local folds to get stuck in
    first_bend: float
    later_bend: float
    output_size: float
    damping: float
    additive_first: bool = False  # fit the first layer alone, through straight later ones
    wiggle: float = 0.0  # the size of random coefficients that are added to the first layer
    later_grid: int = sys.maxsize  # a further limit on the grids after the first layer
    tiled: bool = False  # each of the last layer's grids covers a part of the rows, and stays there


_STYLES = (
    _Style(1, 0.3, 0.0, 1.0, 0.1, additive_first=True),
    _Style(2, 1.0, 0.0, 3.0, 1.0),
    _Style(1, 0.0, 1.0, 1.0, 0.3),
    _Style(1, 0.3, 0.3, 0.1, 0.1),
)
# For a function that oscillates faster than smooth starts on coarse grids can follow. Fine curves
# of the inputs see the waves, and polynomials of those make their products. Folded hidden nodes let
# a coarse network oscillate, and so do coarse grids that lie side by side.
_WAVY_STYLES = (
    _Style(sys.maxsize, 0.3, 0.3, 0.1, 0.01, wiggle=1.0, later_grid=1),
    _Style(sys.maxsize, 0.3, 0.0, 0.1, 0.01, wiggle=3.0),
    _Style(sys.maxsize, 0.3, 0.3, 0.1, 0.1),
    _Style(sys.maxsize, 0.3, 0.0, 0.1, 0.01, wiggle=3.0),
    _Style(sys.maxsize, 0.0, 0.3, 0.1, 1e-4, tiled=True),
)
_TILE_OVERLAP = 1.5  # grids over each row
_WAVY_STEPS = 30  # they have no coarse fit to go on from
_POOR_LOSS = 1e-3  # of the labels' variance; a fit that leaves a pattern this large tries them
_MOST_SETBACK = 10  # the factor by which moving a fitted model's grids may raise its loss


def best_start(
    blocks: list[KANBlock],
    problem: Problem,
    count: int | None,
    generator: torch.Generator,
    free: list[Tensor] | None = None,
) -> Trainer:
    """The best of several random starts, carried to the blocks' grids and to all rows."""
    goals = [block.splines.grid_size for block in blocks]
    best = successive_halving(blocks, problem, count, generator, free)
    best = refine_gradually(best, problem, goals)
    if count is not None or len(blocks) == 1 or problem.sparsity.lamb:
        return best
    # Further steps can turn a missed wave into ripples so fine that they look like noise.
    if not (_misses_much(best) and best.run(_STEPS_PER_GRID).loss > _POOR_LOSS):
        return best
    rows = max(_START_ROWS, 4 * weight_count(blocks))
    for style in _WAVY_STYLES:
        own = replace(problem, move_grids=False) if style.tiled else problem
        rival = random_start(blocks, own.subset(rows), style, generator, free).run(_WAVY_STEPS)
        rival = refine_gradually(rival, own, goals).run(1)
        best = min(best, rival, key=lambda trainer: trainer.gcv_score)
        if not _misses_much(best):
            break
    return best


def _misses_much(trainer: Trainer) -> bool:
    return trainer.loss > _POOR_LOSS and trainer.noise_share < 1


def successive_halving(
    blocks: list[KANBlock],
    problem: Problem,
    count: int | None,
    generator: torch.Generator,
    free: list[Tensor] | None = None,
) -> Trainer:
    """Train random starts on coarse grids and few rows, and drop the worse half each round."""
    weights = weight_count(blocks, _START_GRID)
    problem = problem.subset(max(_START_ROWS, 4 * weights))
    if count is None:
        # An additive model has one minimum, and a classifier gains nothing from the deepest.
        nesting = 0 if problem.classes else len(blocks) - 1 + bool(blocks[-1].arities)
        affordable = int(_START_WORK / (problem.data.y.numel() * max(weights, 1) ** 2))
        count = max(1, min(affordable, 8 * nesting, 16))
    # At full strength, the penalty would favour the starts that give up first.
    gentle = replace(problem, sparsity=replace(problem.sparsity, lamb=problem.sparsity.lamb * 0.1))
    sizes = [min(block.splines.grid_size, _START_GRID) for block in blocks]
    steps = 4 * max(2, len(blocks))
    styles = itertools.islice(itertools.cycle(_STYLES), count)
    candidates = [
        random_start(blocks, gentle, style, generator, free).run(steps) for style in styles
    ]
    candidates = [
        finer(candidate, gentle, sizes).run(steps) for candidate in _best_of(candidates, 0.75)
    ]
    while len(candidates) > 1:
        candidates = _best_of(candidates, 0.5)
        if len(candidates) <= 2 and problem.sparsity.lamb and candidates[0].problem is gentle:
            candidates = [finer(candidate, problem, sizes) for candidate in candidates]
        candidates = [candidate.run(steps) for candidate in candidates]
    return candidates[0]


def _best_of(candidates: list[Trainer], share: float) -> list[Trainer]:
    ranked = sorted(candidates, key=lambda candidate: candidate.gcv_score)
    return ranked[: max(1, int(share * len(ranked)))]


@torch.no_grad()
def random_start(
    blocks: list[KANBlock],
    problem: Problem,
    style: _Style,
    generator: torch.Generator,
    free: list[Tensor] | None,
) -> Trainer:
    """Random lines and parabolas, without the base branch."""
    blocks = working_copy(blocks)
    free = free or free_edges(blocks)
    x = problem.data.x
    for level, (block, edges) in enumerate(zip(blocks, free, strict=True)):
        if block.trains_splines:
            if level:
                standardise_inputs(block, x, move_knots=False)
            most = min(style.grid, style.later_grid) if level else style.grid
            draw_curves(
                block, x, level, edges, generator,
                grid_size=min(block.splines.grid_size, most),
                bend=style.later_bend if level else style.first_bend,
                size=style.output_size if level == len(blocks) - 1 else 1,
            )  # fmt: skip
            if style.tiled and level == len(blocks) - 1:
                _tile_grids(block, x)
            if style.wiggle and not level:
                weights = block.splines.coefficients
                draws = torch.randn(weights.shape, generator=generator, device="cpu").to(weights)
                weights.add_(draws * edges[:, None], alpha=style.wiggle)
        x = block(x)
    if style.additive_first and len(blocks) > 1:
        blocks = _one_layer(blocks, problem, free, 0, damping=1e-3).run(1).blocks
    if style.tiled:
        blocks = _one_layer(blocks, problem, free, len(blocks) - 1, damping=1e-8).run(4).blocks
    return Trainer(blocks, problem, style.damping, free)


def _one_layer(
    blocks: list[KANBlock], problem: Problem, free: list[Tensor], level: int, damping: float
) -> Trainer:
    alone = [edges & (place == level) for place, edges in enumerate(free)]
    return Trainer(blocks, replace(problem, move_grids=False), damping, alone)


def _tile_grids(block: KANBlock, x: Tensor) -> None:
    """Narrow the inputs' grids, and centre them on rows that are evenly spread along the first."""
    count, knots = x.shape[1], block.splines.knots
    ranks = (2 * torch.arange(count, device=x.device) + 1) * len(x) // (2 * count)
    centres = block.normalise(x[x[:, 0].argsort()[ranks]].diagonal())
    offsets = knots - block.grid_ends.mean(0)[:, None]
    knots.copy_(centres[:, None] + min(1, _TILE_OVERLAP / count) * offsets)


def resumed(blocks: list[KANBlock], problem: Problem) -> Trainer:
    """Go on from the present weights. The grids stay, if moving them would undo a good fit."""
    trainer = Trainer(working_copy(blocks), problem)
    if not problem.move_grids or trainer.loss <= _POOR_LOSS:
        return trainer
    before = problem.loss(forward_pass(working_copy(blocks), problem.data.x).output.detach())
    if trainer.loss <= _MOST_SETBACK * before:
        return trainer
    return Trainer(working_copy(blocks), replace(problem, move_grids=False))


def finer(trainer: Trainer, problem: Problem, sizes: list[int]) -> Trainer:
    """Go on from `trainer`, which is used up, on grids of these sizes."""
    blocks = trainer.blocks
    for block, size, x in zip(blocks, sizes, trainer.last_pass.inputs, strict=True):
        if size != block.splines.grid_size:
            block.splines = block.splines.refine(size, block.normalise(x))
    return Trainer(blocks, problem, free=trainer.free)


def refine_gradually(trainer: Trainer, problem: Problem, goals: list[int]) -> Trainer:
    """Double the grids up to their goals: a coarse fit tells a fine one what lies between rows."""
    while True:
        now = [block.splines.grid_size for block in trainer.blocks]
        sizes = [min(goal, 2 * size) for size, goal in zip(now, goals, strict=True)]
        trainer = finer(trainer, problem, sizes)
        if sizes == goals:
            return trainer
        trainer.run(_STEPS_PER_GRID)
