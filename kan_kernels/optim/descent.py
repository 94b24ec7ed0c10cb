"""Adam and L-BFGS for any module."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.datasets import Split
from kan_kernels.data.sampling import seeded
from kan_kernels.optim.lbfgs import LBFGS
from kan_kernels.optim.loop import Snapshots, Step, evaluate
from kan_kernels.optim.losses import Loss

_LBFGS_WORK = 2e7  # rows × parameters, up to which full batches beat mini-batches
_BATCH = 256
_ADAM_RATE = 1e-2
_UPDATES = 1000  # of the weights in a default fit, unless `_PASSES` over the data take more
_PASSES = 10
_LM_STEPS = 200  # a limit only: it stops when it has converged
_ITERATIONS = 20  # in a step of L-BFGS, as in pykan
_SHORT_ITERATIONS = 4  # short steps let early stopping find the right moment
_HISTORY = 20  # the updates from which L-BFGS estimates the curvature
_FORBIDDING = 1e3  # times the objective: what a line search is told where that is not finite
_LEAST_ROWS_TO_HOLD_OUT = 50
_HELD_OUT = 0.2
_MOST_HELD_OUT = 2048  # rows; more would hardly change when to stop
_CHECKS = 100  # of the held-out loss in a whole run of Adam
_PATIENCE = 20  # checks without a gain, beyond as many steps again as the best one took


class Stream(NamedTuple):
    """Training data that comes in batches, and is never in memory as a whole."""

    batches: Callable[[], Iterator[Split]]  # starts another pass
    length: int  # the number of batches in a pass


@dataclass
class Plan:
    """The optimiser's settings, with the defaults filled in."""

    opt: str
    steps: int
    lr: float
    batch: int
    iterations: int  # in a step of L-BFGS
    stops_early: bool  # whether held-out rows decide on the number of steps
    weight_decay: float
    stream: Stream | None


def make_plan(
    module: nn.Module,
    loss: Loss,
    opt: str,
    steps: int | None,
    lr: float | None,
    batch: int | None,
    weight_decay: float = 0.0,
    stream: Stream | None = None,
) -> Plan:
    """Check the options. `opt` is "auto" here only if Levenberg-Marquardt is no choice."""
    rows = len(loss.data.train.x)
    size = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    if not size:
        raise ValueError("the model has no parameter that requires a gradient")
    if lr is not None and not 0 < lr < math.inf:
        raise ValueError(f"lr must be a positive number, got {lr!r}")
    if not 0 <= weight_decay < math.inf:
        raise ValueError(f"weight_decay must be a number of at least 0, got {weight_decay!r}")
    if stream is not None and (batch is not None or opt not in ("auto", "Adam")):
        raise ValueError('a DataLoader is fitted with opt="Adam", and sets the batch size itself')
    if batch is not None:
        batch = rows if batch == -1 else min(rows, positive_int("batch", batch))
    stops_early = opt == "auto" and steps is None and stream is None
    if opt == "auto":
        full_batch = rows * size <= _LBFGS_WORK and batch in (None, rows)
        # L-BFGS is the more precise, which is of no use to a classifier that stops early.
        needs_adam = stream is not None or weight_decay or (stops_early and loss.kind == "classes")
        opt = "LBFGS" if full_batch and not needs_adam else "Adam"
    batch = batch or (min(rows, _BATCH) if opt == "Adam" else rows)
    iterations = _SHORT_ITERATIONS if stops_early else _ITERATIONS
    if steps is None:
        passes = _PASSES * rows // batch if stream is None else _PASSES * stream.length
        steps = {"Adam": max(_UPDATES, passes), "LBFGS": _UPDATES // iterations, "LM": _LM_STEPS}[
            opt
        ]
    lr = lr or (_ADAM_RATE if opt == "Adam" else 1)
    steps = positive_int("steps", steps, 0)
    return Plan(opt, steps, lr, batch, iterations, stops_early, weight_decay, stream)


def optimiser_name(opt: str, known: Sequence[str]) -> str:
    for name in known:
        if isinstance(opt, str) and opt.replace("-", "").lower() == name.lower():
            return name
    raise ValueError(f"opt must be one of {', '.join(map(repr, known))}, got {opt!r}")


def steps_with_early_stopping(
    start: Callable[[Loss, Plan], "Descent"], loss: Loss, plan: Plan
) -> Iterator[Step]:
    """The steps of a fit. If it stops early, a trial on most rows finds when the rest stop gaining.

    A custom loss is never given a part of the rows unasked, as it may depend on their number.
    """
    train = loss.data.train
    if plan.stops_early and loss.kind != "custom" and len(train.x) >= _LEAST_ROWS_TO_HOLD_OUT:
        order = torch.randperm(len(train.x), generator=seeded(0)).to(train.x.device)
        count = min(int(_HELD_OUT * len(order)), _MOST_HELD_OUT)
        held_out, rest = train.rows(order[:count]), copy.copy(loss)
        rest.data = loss.data._replace(train=train.rows(order[count:]))
        trial = start(rest, replace(plan, batch=min(plan.batch, len(order) - count)))
        initial = Snapshots(trial.module)
        period = max(1, plan.steps // _CHECKS) if plan.opt == "Adam" else 1
        lowest, best = math.inf, plan.steps
        for index, _ in zip(range(1, plan.steps + 1), trial.steps(), strict=False):
            if index % period == 0:
                if (value := evaluate(trial.module, loss, held_out)) < lowest:
                    lowest, best = value, index
                elif index >= 2 * best + _PATIENCE * period:
                    break
        initial.restore()
        plan = replace(plan, steps=best)
    return itertools.islice(start(loss, plan).steps(), plan.steps)


class Descent:
    """Adam or L-BFGS on a module. Subclasses may add a penalty, and change it between steps.

    Adam shrinks the `decayed` weights as AdamW does, and L-BFGS penalises their squares.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        plan: Plan,
        generator: torch.Generator,
        decayed: Sequence[nn.Parameter] = (),
    ) -> None:
        self.module, self.loss, self.plan, self.generator = module, loss, plan, generator
        self.weights = [weight for weight in module.parameters() if weight.requires_grad]
        self.decayed = [weight for weight in decayed if weight.requires_grad and plan.weight_decay]
        self.penalty = 0.0

    def objective(self, batch: Split) -> tuple[Tensor, Tensor]:
        """The value to minimise, and the module's output."""
        output = self.module(batch.x)
        return self.loss(output, batch.y, batch.weights), output

    def before_step(self, index: int) -> bool:
        """Tell whether the parameters have changed their meaning."""
        return False

    def steps(self) -> Iterator[Step]:
        return self._adam() if self.plan.opt == "Adam" else self._lbfgs()

    def _adam(self) -> Iterator[Step]:
        plan = self.plan
        decayed = set(self.decayed)
        groups = [
            {"params": [w for w in self.weights if w not in decayed], "weight_decay": 0.0},
            {"params": self.decayed, "weight_decay": plan.weight_decay},
        ]
        optimiser = torch.optim.AdamW([g for g in groups if g["params"]], plan.lr, fused=True)
        for index, batch in enumerate(self._batches()):
            self.before_step(index)
            # The rate falls over the last third, so the result does not carry the batches' noise.
            for group in optimiser.param_groups:
                group["lr"] = plan.lr * min(1, 3 * (1 - index / plan.steps))
            optimiser.zero_grad()
            with torch.enable_grad():
                value, output = self.objective(batch)
                value.backward()
            optimiser.step()
            yield Step(
                self.penalty, self.loss.reported(output, batch.y, batch.weights), len(batch.x)
            )

    def _lbfgs(self) -> Iterator[Step]:
        full_batch = self.plan.batch == len(self.loss.data.train.x)
        optimiser = LBFGS(
            self.weights,
            self.plan.lr,
            max_iter=self.plan.iterations,
            max_eval=self.plan.iterations + 5,
            history_size=_HISTORY,
            tolerance_grad=0,
            tolerance_change=1e-14,
            line_search_fn="strong_wolfe",
        )
        for index, batch in enumerate(self._batches()):
            if self.before_step(index) or not full_batch or not index:
                value = self.value(batch)
                optimiser.restart(value)
            optimiser.step(self._closure(batch, value))
            value = self.value(batch)
            yield Step(self.penalty)

    def _closure(self, batch: Split, start: float) -> Callable[[], Tensor]:
        def closure() -> Tensor:
            self.module.zero_grad()
            value = self._penalised(batch)
            if not value.isfinite():  # the line search backs off from a high value, not from NaN
                return value.new_tensor(start + _FORBIDDING * abs(start))
            value.backward()
            return value.detach()

        return closure

    @torch.no_grad()
    def value(self, batch: Split) -> float:
        return float(self._penalised(batch))

    def _penalised(self, batch: Split) -> Tensor:
        value, _ = self.objective(batch)
        for weight in self.decayed if self.plan.opt == "LBFGS" else ():
            value = value + self.plan.weight_decay / 2 * weight.square().sum()
        return value

    def _batches(self) -> Iterator[Split]:
        train, size = self.loss.data.train, self.plan.batch
        while self.plan.stream is not None:
            yield from map(self.loss.read, self.plan.stream.batches())
        if size == len(train.x):
            yield from itertools.repeat(train)
        while True:
            order = torch.randperm(len(train.x), generator=self.generator).to(train.x.device)
            for start in range(0, len(order) - size + 1, size):
                yield train.rows(order[start : start + size])
