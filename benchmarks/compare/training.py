"""Adam for a fixed time, the same for every model."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.compare.tasks import Task
from benchmarks.measure import Job, synchronize

LEARNING_RATES = (3e-3, 1e-2, 3e-2, 1e-1)
_POINTS = 24


def stepper(
    model: nn.Module, task: Task, batch: int, lr: float = 1e-3
) -> tuple[Job, torch.optim.Adam]:
    """A function that trains on the next batch, and its optimiser."""
    optimiser = torch.optim.Adam(model.parameters(), lr, fused=True)
    x, y = task.train
    shape = (max(64, 8 * len(x) // batch), batch)
    picks = torch.randint(len(x), shape, generator=torch.Generator().manual_seed(0))
    batches, taken = picks.to(x.device).unbind(), 0

    def step() -> None:
        nonlocal taken
        rows, taken = batches[taken % len(batches)], taken + 1
        optimiser.zero_grad()
        task.loss(model(x[rows]), y[rows]).backward()
        optimiser.step()

    return step, optimiser


def train(
    model: nn.Module,
    task: Task,
    batch: int,
    lr: float,
    seconds: float,
    score: Callable[[], float],
    points: int = _POINTS,
) -> list[tuple[float, float]]:
    """(seconds of training, score) pairs. The rate is a cosine in time; scoring is untimed."""
    step, optimiser = stepper(model, task, batch, 0)
    step()  # at a rate of zero: one-off set-up is not training
    curve, spent, device = [], 0.0, str(task.train[0].device)
    for point in range(1 - points, 1):
        start = time.perf_counter() - spent
        while (spent := time.perf_counter() - start) < seconds * 100 ** (point / _POINTS):
            optimiser.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * spent / seconds)) / 2
            step()
        synchronize(device)
        spent = time.perf_counter() - start
        with torch.no_grad():
            curve.append((spent, score()))
    return curve


def best_rate(make: Callable[[], nn.Module], task: Task, batch: int, seconds: float) -> float:
    """The rate with the lowest validation loss: short runs leave two, and longer ones decide."""

    def final_loss(lr: float, share: float) -> float:
        model, (x, y) = make(), task.validation
        curve = train(model, task, batch, lr, share * seconds, lambda: _loss(model, task, x, y), 1)
        return curve[-1][1] if math.isfinite(curve[-1][1]) else math.inf

    finalists = sorted(LEARNING_RATES, key=lambda lr: final_loss(lr, 1 / 8))[:2]
    return min(finalists, key=lambda lr: final_loss(lr, 1 / 2))


def _loss(model: nn.Module, task: Task, x: Tensor, y: Tensor) -> float:
    return float(task.loss(model(x), y))
