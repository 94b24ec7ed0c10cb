"""Adam for a fixed time, the same for every model."""

import math
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn

from benchmarks.compare.tasks import Task
from benchmarks.measure import Job, synchronize

LEARNING_RATES = (3e-3, 1e-2, 3e-2, 1e-1)
_PAUSES = 16  # for scoring, evenly spaced in the logarithm of time


def stepper(
    model: nn.Module,
    task: Task,
    batch: int,
    compiled: bool = False,
    lr: float = 1e-3,
    seed: int = 0,
) -> tuple[Job, torch.optim.Adam]:
    """A function that trains on the next batch, and its optimiser."""
    optimiser = torch.optim.Adam(model.parameters(), lr, fused=True)
    forward = torch.compile(model, dynamic=False) if compiled else model
    x, y = task.train
    shape = (max(64, 8 * len(x) // batch), batch)
    picks = torch.randint(len(x), shape, generator=torch.Generator().manual_seed(seed))
    batches, taken = picks.to(x.device).unbind(), 0

    def step() -> None:
        nonlocal taken
        rows, taken = batches[taken % len(batches)], taken + 1
        optimiser.zero_grad()
        task.loss(forward, x[rows], y[rows]).backward()
        optimiser.step()

    return step, optimiser


def train(
    model: nn.Module,
    task: Task,
    batch: int,
    lr: float,
    seconds: float,
    compiled: bool = False,
    seed: int = 0,
    pauses: int = _PAUSES,
) -> Iterator[float]:
    """Yield the seconds of training so far, at each pause. The rate is a cosine in time."""
    step, optimiser = stepper(model, task, batch, compiled, 0, seed)
    step()  # at a rate of zero: one-off set-up is not training
    spent, device = 0.0, str(task.train.x.device)
    for pause in range(1 - pauses, 1):
        start, until = time.perf_counter() - spent, seconds * 100 ** (pause / _PAUSES)
        while (spent := time.perf_counter() - start) < until:
            optimiser.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * spent / seconds)) / 2
            step()
        synchronize(device)
        spent = time.perf_counter() - start
        yield until


@torch.no_grad()
def scores(model: nn.Module, task: Task) -> tuple[float, float]:
    """The validation score, with infinity for NaN, and the test error."""
    score = task.validation_score(model)
    return score if math.isfinite(score) else math.inf, task.error(model, *task.test)


def best_rate(make: Callable[[], nn.Module], task: Task, batch: int, seconds: float) -> float:
    """The rate with the best validation score: short runs leave two, and longer ones decide."""

    def best_score(lr: float, share: float) -> float:
        model = make()
        pauses = train(model, task, batch, lr, share * seconds, pauses=4)
        return min(scores(model, task)[0] for _ in pauses)

    finalists = sorted(LEARNING_RATES, key=lambda lr: best_score(lr, 1 / 8))[:2]
    return min(finalists, key=lambda lr: best_score(lr, 1 / 2))
