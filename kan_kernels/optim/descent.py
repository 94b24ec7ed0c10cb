"""Adam and L-BFGS for any module."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from kan_kernels.data.checks import positive_int
from kan_kernels.data.datasets import Split, read_dataset
from kan_kernels.data.sampling import seeded
from kan_kernels.optim.loop import History, Metric, Snapshots, Step, evaluate, run_steps
from kan_kernels.optim.losses import Loss, LossFunction

_LBFGS_WORK = 2e7  # rows × parameters, up to which full batches beat mini-batches
_BATCH = 256
_LEAST_ROWS_TO_HOLD_OUT = 50


@dataclass
class Plan:
    """The optimiser's settings, with the defaults filled in."""

    opt: str
    steps: int
    lr: float
    batch: int
    iterations: int = 20  # in a step of L-BFGS, as in pykan
    is_open: bool = False  # whether the user left both the optimiser and the steps to us


def make_plan(
    module: nn.Module, rows: int, opt: str, steps: int | None, lr: float | None, batch: int | None
) -> Plan:
    """`opt` is "auto" here only if Levenberg-Marquardt is not an option."""
    size = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    if not size:
        raise ValueError("the model has no parameter that requires a gradient")
    if lr is not None and not 0 < lr < math.inf:
        raise ValueError(f"lr must be a positive number, got {lr!r}")
    if batch is not None:
        batch = rows if batch == -1 else min(rows, positive_int("batch", batch))
    is_open = opt == "auto" and steps is None
    if opt == "auto":
        opt = "LBFGS" if rows * size <= _LBFGS_WORK and batch in (None, rows) else "Adam"
    batch = batch or (min(rows, _BATCH) if opt == "Adam" else rows)
    iterations = 4 if is_open else 20  # short steps let a rehearsal find where to stop
    if steps is None:
        steps = {"Adam": max(1000, 10 * rows // batch), "LBFGS": 1000 // iterations, "LM": 200}[opt]
    lr = lr or (1e-2 if opt == "Adam" else 1)
    return Plan(opt, positive_int("steps", steps, 0), lr, batch, iterations, is_open)


def optimiser_name(opt: str, known: Sequence[str]) -> str:
    for name in known:
        if isinstance(opt, str) and opt.replace("-", "").lower() == name.lower():
            return name
    raise ValueError(f"opt must be one of {', '.join(map(repr, known))}, got {opt!r}")


def fit_module(
    module: nn.Module,
    in_features: int,
    out_features: int,
    data: Any,
    labels: Any = None,
    *,
    opt: str = "auto",
    steps: int | None = None,
    lr: float | None = None,
    batch: int | None = None,
    loss_fn: LossFunction | None = None,
    metrics: Sequence[Metric] | None = (),
    progress: bool = True,
    seed: int = 0,
    names: Sequence[str] | None = None,
    prepare: Callable[[Loss], None] | None = None,
) -> History:
    """Fit a module that takes rows of any dtype, and reads data frames in the order of `names`.

    `prepare` may adapt it to the data first.
    """
    like = next(module.parameters())
    dataset = read_dataset(data, labels, in_features, like.device, names)
    loss = Loss(dataset, out_features, like.dtype, loss_fn)
    opt = optimiser_name(opt, ("auto", "Adam", "LBFGS"))
    plan = make_plan(module, len(dataset.train.x), opt, steps, lr, batch)

    def all_steps() -> Iterator[Step]:
        if prepare is not None:
            prepare(loss)
        yield from validated_steps(
            lambda loss, plan: Descent(module, loss, plan, seeded(seed)), loss, plan
        )

    return run_steps(module, loss, all_steps(), plan.steps, metrics, progress)


def validated_steps(
    start: Callable[[Loss, Plan], "Descent"], loss: Loss, plan: Plan
) -> Iterator[Step]:
    """With an open plan, first rehearse on most rows, to see when the rest stop gaining.

    A custom loss is never given a part of the rows unasked, as it may depend on their number.
    """
    train = loss.data.train
    if plan.is_open and loss.kind != "custom" and len(train.x) >= _LEAST_ROWS_TO_HOLD_OUT:
        order = torch.randperm(len(train.x), generator=seeded(0)).to(train.x.device)
        count = min(len(order) // 5, 2048)
        held_out, rest = train.rows(order[:count]), copy.copy(loss)
        rest.data = loss.data._replace(train=train.rows(order[count:]))
        rehearsal = start(rest, replace(plan, batch=min(plan.batch, len(order) - count)))
        initial = Snapshots(rehearsal.module)
        period = max(1, plan.steps // 100) if plan.opt == "Adam" else 1
        lowest, best = math.inf, plan.steps
        for index, _ in zip(range(1, plan.steps + 1), rehearsal.steps(), strict=False):
            if index % period == 0:
                if (value := evaluate(rehearsal.module, loss, held_out)) < lowest:
                    lowest, best = value, index
                elif index >= 2 * best + 20 * period:
                    break
        initial.restore()
        plan = replace(plan, steps=best)
    return itertools.islice(start(loss, plan).steps(), plan.steps)


class Descent:
    """Subclasses may add a penalty, and change the module between steps."""

    def __init__(
        self, module: nn.Module, loss: Loss, plan: Plan, generator: torch.Generator
    ) -> None:
        self.module, self.loss, self.plan, self.generator = module, loss, plan, generator
        self.weights = [weight for weight in module.parameters() if weight.requires_grad]
        self.penalty = 0.0

    def objective(self, batch: Split) -> tuple[Tensor, Tensor]:
        """The value to minimise, and the module's output."""
        output = self.module(batch.x)
        return self.loss(output, batch.y), output

    def before_step(self, index: int) -> bool:
        """Tell whether the parameters have changed their meaning."""
        return False

    def steps(self) -> Iterator[Step]:
        return self._adam() if self.plan.opt == "Adam" else self._lbfgs()

    def _adam(self) -> Iterator[Step]:
        plan = self.plan
        optimiser = torch.optim.Adam(self.weights, plan.lr, fused=True)
        for index, batch in enumerate(self._batches()):
            self.before_step(index)
            # The rate falls over the last third, so the result does not carry the batches' noise.
            optimiser.param_groups[0]["lr"] = plan.lr * min(1, 3 * (1 - index / plan.steps))
            optimiser.zero_grad()
            with torch.enable_grad():
                value, output = self.objective(batch)
                value.backward()
            optimiser.step()
            yield Step(self.penalty, self.loss.reported(output, batch.y), plan.batch)

    def _lbfgs(self) -> Iterator[Step]:
        full_batch = self.plan.batch == len(self.loss.data.train.x)
        optimiser, unit, value = None, 1.0, math.inf
        for index, batch in enumerate(self._batches()):
            changed = self.before_step(index) or not full_batch
            # torch ignores curvature below a fixed size, so the objective is kept near 1.
            if optimiser is None or changed or abs(value) < 1e-4 * unit:
                value = self.value(batch)
                unit = max(abs(value), 1e-30)
                optimiser = torch.optim.LBFGS(
                    self.weights,
                    self.plan.lr,
                    max_iter=self.plan.iterations,
                    max_eval=self.plan.iterations + 5,
                    history_size=20,
                    tolerance_grad=0,
                    tolerance_change=1e-14,
                    line_search_fn="strong_wolfe",
                )
            optimiser.step(self._closure(batch, unit, value))
            value = self.value(batch)
            yield Step(self.penalty)

    def _closure(self, batch: Split, unit: float, start: float) -> Callable[[], Any]:
        def closure() -> Tensor:
            self.module.zero_grad()
            value = self.objective(batch)[0] / unit
            if not value.isfinite():  # the line search backs off from a high value, not from NaN
                return torch.tensor(start / unit + 1e3)
            value.backward()
            return value.detach()

        return closure

    @torch.no_grad()
    def value(self, batch: Split) -> float:
        return float(self.objective(batch)[0])

    def _batches(self) -> Iterator[Split]:
        train, size = self.loss.data.train, self.plan.batch
        if size == len(train.x):
            yield from itertools.repeat(train)
        while True:
            order = torch.randperm(len(train.x), generator=self.generator).to(train.x.device)
            for start in range(0, len(order) - size + 1, size):
                yield train.rows(order[start : start + size])
