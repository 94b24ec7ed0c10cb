"""A whole fit by Levenberg-Marquardt: random starts, steps to convergence, and thinning."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kan_kernels.layers.block import KANBlock
from kan_kernels.workflow.marquardt.problem import Problem
from kan_kernels.workflow.marquardt.starts import best_start, resumed
from kan_kernels.workflow.marquardt.thinning import thin
from kan_kernels.workflow.marquardt.trainer import Trainer


def marquardt_steps(
    blocks: list[KANBlock], problem: Problem, restarts: int | None, generator: torch.Generator
) -> Iterator[float]:
    """Train the blocks in place, and yield the sparsity penalty after each step.

    With `restarts=0` they go on from their present weights, and with None the cost sets the number.
    """
    if restarts == 0 or not any(block.mask.any() for block in blocks):
        trainer = resumed(blocks, problem)
    else:
        trainer = best_start(blocks, problem, restarts, generator)
    for latest in _improvements(trainer, generator):
        for own, trained in zip(blocks, latest.blocks, strict=True):
            for target, source in zip(_state(own), _state(trained), strict=True):
                target.copy_(source)
        yield latest.penalty


def _improvements(trainer: Trainer, generator: torch.Generator) -> Iterator[Trainer]:
    while True:
        trainer.step()
        yield trainer
        if trainer.converged:
            break
    if trainer.problem.sparsity.lamb and not trainer.problem.classes:
        yield from thin(trainer, generator)


def _state(block: KANBlock) -> tuple[Tensor, ...]:
    return (*block.parameters(), *block.buffers())
