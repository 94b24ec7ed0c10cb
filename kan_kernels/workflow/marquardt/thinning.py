"""Sparse fits that get past local minima: take a hidden node out, and see if the rest recover."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kan_kernels.workflow.marquardt.problem import free_edges, working_copy
from kan_kernels.workflow.marquardt.starts import best_start
from kan_kernels.workflow.marquardt.trainer import Trainer
from kan_kernels.workflow.sparsity import Sparsity

_FREE_STEPS = 10  # without the penalty, for the other nodes to take over
_SPARSE_STEPS = 15  # with it, before the removal is judged
_MOST_FAILURES = 6  # the weakest nodes come first, so later removals rarely succeed


def thin(trainer: Trainer, generator: torch.Generator) -> Iterator[Trainer]:
    """Yield the best trainer so far, after each attempt."""
    failures = 0
    while True:
        for level, node in _removable(trainer):
            trial = _without(trainer, level, node)
            if trial.value > 0.99 * trainer.value and trainer.problem.move_grids and not failures:
                free = _between_live_nodes(trial)
                trial = best_start(trial.blocks, trainer.problem, None, generator, free)
                trial.run(_SPARSE_STEPS)
            improved = trial.value < 0.99 * trainer.value
            if improved:
                trainer = trial.run(4 * _SPARSE_STEPS)
            failures += not improved
            yield trainer
            if failures >= _MOST_FAILURES:
                return
            if improved:
                break
        else:
            return


def _removable(trainer: Trainer) -> list[tuple[int, int]]:
    """The hidden nodes that are not the last of their level, weakest first."""
    found = []
    for level in range(1, len(trainer.blocks)):
        live = trainer.free[level].any(1).nonzero()[:, 0].tolist()
        spreads = trainer.blocks[level].edge_moments(trainer.last_pass.inputs[level])[1]
        shares = (spreads.sum(1) / spreads.sum()).tolist()
        found += [(shares[node], level, node) for node in live if len(live) > 1]
    return [(level, node) for _, level, node in sorted(found)]


def _without(trainer: Trainer, level: int, node: int) -> Trainer:
    problem = trainer.problem
    trial = Trainer(
        working_copy(trainer.blocks), replace(problem, sparsity=Sparsity()), free=trainer.free
    )
    edges = torch.zeros_like(trial.free[level])
    edges[node] = trial.free[level][node]
    trial.flatten(level, edges)
    # Every edge between the remaining nodes gets another chance, at first without the penalty.
    free = _between_live_nodes(trial)
    loose = Trainer(trial.blocks, trial.problem, free=free).run(_FREE_STEPS)
    return Trainer(loose.blocks, problem, free=free).run(_SPARSE_STEPS)


def _between_live_nodes(trainer: Trainer) -> list[Tensor]:
    free = free_edges(trainer.blocks)
    for level, live in enumerate(trainer.free):
        if level > 0:
            free[level] &= live.any(1, keepdim=True)
        if level < len(free) - 1:
            free[level] &= live.any(0)
    return free
