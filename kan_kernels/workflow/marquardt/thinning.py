"""Sparse fits that get past local minima: take a hidden node out, and see if the rest recover."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kan_kernels.workflow.marquardt.problem import free_edges, working_copy
from kan_kernels.workflow.marquardt.solver import Marquardt
from kan_kernels.workflow.marquardt.starts import best_start
from kan_kernels.workflow.sparsity import Sparsity

_FREE_STEPS = 10
_SPARSE_STEPS = 15
_MOST_FAILURES = 6


def thin(solver: Marquardt, generator: torch.Generator) -> Iterator[Marquardt]:
    """Yield the best solver so far, after each attempt."""
    failures = 0
    while True:
        for level, node in _removable(solver):
            trial = _without(solver, level, node)
            if trial.value > 0.99 * solver.value and solver.problem.move_grids and not failures:
                free = _between_live_nodes(trial)
                trial = best_start(trial.blocks, solver.problem, None, generator, free)
                trial.run(_SPARSE_STEPS)
            improved = trial.value < 0.99 * solver.value
            if improved:
                solver = trial.run(4 * _SPARSE_STEPS)
            failures += not improved
            yield solver
            if failures >= _MOST_FAILURES:
                return
            if improved:
                break
        else:
            return


def _removable(solver: Marquardt) -> list[tuple[int, int]]:
    """The hidden nodes that are not the last of their level, weakest first."""
    found = []
    for level in range(1, len(solver.blocks)):
        live = solver.free[level].any(1).nonzero()[:, 0].tolist()
        spreads = solver.blocks[level].edge_moments(solver.pass_.inputs[level])[1]
        shares = (spreads.sum(1) / spreads.sum()).tolist()
        found += [(shares[node], level, node) for node in live if len(live) > 1]
    return [(level, node) for _, level, node in sorted(found)]


def _without(solver: Marquardt, level: int, node: int) -> Marquardt:
    problem = solver.problem
    trial = Marquardt(
        working_copy(solver.blocks), problem._replace(sparsity=Sparsity()), free=solver.free
    )
    edges = torch.zeros_like(trial.free[level])
    edges[node] = trial.free[level][node]
    trial.flatten(level, edges)
    # Every edge between the remaining nodes gets another chance, at first without the penalty.
    free = _between_live_nodes(trial)
    loose = Marquardt(trial.blocks, trial.problem, free=free).run(_FREE_STEPS)
    return Marquardt(loose.blocks, problem, free=free).run(_SPARSE_STEPS)


def _between_live_nodes(solver: Marquardt) -> list[Tensor]:
    free = free_edges(solver.blocks)
    for level, live in enumerate(solver.free):
        if level > 0:
            free[level] &= live.any(1, keepdim=True)
        if level < len(free) - 1:
            free[level] &= live.any(0)
    return free
