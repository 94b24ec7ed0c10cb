"""The loop around every optimiser: history, progress, and keeping the last good parameters."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, SupportsFloat

import torch
from torch import Tensor, nn

from kan_kernels.data.datasets import Split
from kan_kernels.optim.losses import Loss

History = dict[str, list[float]]
Metric = Callable[[], SupportsFloat]

_ROWS_AT_ONCE = 1 << 14


class Step(NamedTuple):
    """An optimiser's report after it has changed the module."""

    penalty: float = 0.0
    batch_loss: float | None = None  # with mini-batches, stands in for the training loss
    batch_rows: int = 0


class Reporting(NamedTuple):
    """What the user wants recorded and shown during a fit."""

    metrics: Sequence[Metric] | None = ()
    progress: bool = True
    log: int = 1  # the bar's text changes every so many steps
    display_metrics: Sequence[str] | None = None


def run_steps(
    module: nn.Module,
    loss: Loss,
    steps: Iterator[Step],
    count: int,
    reporting: Reporting,
) -> History:
    """Take up to `count` steps. Whatever interrupts them, the last good state remains."""
    from tqdm.auto import tqdm

    train, test = loss.data.train, loss.data.test
    metrics, progress, log, display_metrics = reporting
    history: History = {"train_loss": [], **({"test_loss": []} if test else {}), "reg": []}
    shown = list(display_metrics or history)
    named = _name_metrics(metrics, history)
    if unknown := set(shown) - set(history):
        raise ValueError(f"display_metrics names {sorted(unknown)}, but there are {list(history)}")

    was_training = [(part, part.training) for part in module.modules()]
    good = Snapshots(module)
    failed = batched = False
    try:
        with tqdm(total=count, disable=not progress) as bar:
            for index, step in zip(range(count), steps, strict=False):
                batched = step.batch_loss is not None
                value = (
                    evaluate(module, loss, train) if step.batch_loss is None else step.batch_loss
                )
                if failed := not (math.isfinite(value) and good.take(proven=not batched)):
                    break
                history["train_loss"].append(value)
                history["reg"].append(step.penalty)
                if test:
                    part = _window(test, index, step.batch_rows) if batched else test
                    history["test_loss"].append(evaluate(module, loss, part))
                for name, metric in named.items():
                    history[name].append(_number(metric()))
                if progress and index % log == 0:
                    text = " | ".join(f"{name}: {history[name][-1]:.2e}" for name in shown)
                    bar.set_description_str(text, refresh=False)
                bar.update()
            bar.total = bar.n  # stopping early at convergence is a finished job
        if batched and not failed:
            failed = not math.isfinite(value := evaluate(module, loss, train))
            if not failed:
                history["train_loss"][-1] = value
                if test:
                    history["test_loss"][-1] = evaluate(module, loss, test)
    except BaseException:
        good.restore()
        raise
    finally:
        module.zero_grad()
        for member, training in was_training:
            member.training = training
    if failed:
        good.restore()
        warnings.warn(
            f"the loss was not finite after {len(history['reg'])} steps, so fit stopped and kept "
            "the last good parameters; a smaller lr may help",
            RuntimeWarning,
            stacklevel=5,
        )
    return history


@torch.no_grad()
def outputs_of(module: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([module(rows) for rows in x.split(_ROWS_AT_ONCE)])


@torch.no_grad()
def evaluate(module: nn.Module, loss: Loss, split: Split) -> float:
    return loss.reported(outputs_of(module, split.x), split.y, split.weights)


def _window(split: Split, index: int, size: int) -> Split:
    stride = math.ceil(len(split.x) / size)
    return split.rows(slice(index % stride, None, stride))


def _number(value: SupportsFloat) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def _name_metrics(metrics: Sequence[Metric] | None, history: History) -> dict[str, Metric]:
    named = {}
    for metric in [metrics] if callable(metrics) else metrics or ():
        if not callable(metric):
            raise TypeError(f"each metric must be a function of no arguments, got {metric!r}")
        name = getattr(metric, "__name__", type(metric).__name__)
        name = f"{name}_{len(history)}" if name in history else name
        named[name], history[name] = metric, []
    return named


class Snapshots:
    """Copies of a module's last good parameters and buffers."""

    def __init__(self, module: nn.Module) -> None:
        self.weights = [weight.detach() for weight in module.parameters()]
        self.live = [*self.weights, *(buffer.detach() for buffer in module.buffers())]
        self.good = self.latest = [tensor.clone() for tensor in self.live]

    def take(self, proven: bool) -> bool:
        """Copy the present state, and tell whether it is finite.

        A mini-batch's loss is taken before its step, so it has `proven` only the state before.
        """
        if not proven:
            self.good = self.latest
        if not math.isfinite(sum(weight.sum(dtype=torch.float64) for weight in self.weights)):
            return False
        self.latest = [tensor.clone() for tensor in self.live]
        if proven:
            self.good = self.latest
        return True

    def restore(self) -> None:
        for tensor, saved in zip(self.live, self.good, strict=True):
            tensor.copy_(saved)
