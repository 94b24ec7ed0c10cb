"""`fit`: checks the data, chooses an optimiser, and keeps the grids on the data."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kan_kernels.data.checks import positive_int
from kan_kernels.data.datasets import Split, read_dataset
from kan_kernels.data.sampling import bounded_rows, seeded
from kan_kernels.layers.stack import KANStack, Sample, check_defined
from kan_kernels.optim.descent import make_plan, optimiser_name, validated_steps
from kan_kernels.optim.loop import History, Metric, Step, run_steps
from kan_kernels.optim.losses import Loss, LossFunction
from kan_kernels.workflow.data import check_no_strays
from kan_kernels.workflow.grids import lay_grids
from kan_kernels.workflow.marquardt.problem import Problem, weight_count
from kan_kernels.workflow.marquardt.steps import marquardt_steps
from kan_kernels.workflow.sparsity import Sparsity, sum_units
from kan_kernels.workflow.stack_descent import GridUpdates, StackDescent

MAX_LM_WEIGHTS = 10_000  # its three matrices then take 2.4 GB
MAX_LM_OUTPUTS = 100
_AUTO_LM_WEIGHTS = 2500
_AUTO_LM_WORK = 1e10  # rows × outputs × weights², about a third of a second a step on one core


def fit(
    stack: KANStack,
    dataset: Any,
    labels: Any = None,
    *,
    opt: str = "auto",
    steps: int | None = None,
    lamb: float = 0.0,
    lamb_l1: float = 1.0,
    lamb_entropy: float = 2.0,
    lamb_coef: float = 0.0,
    lamb_coefdiff: float = 0.0,
    loss_fn: LossFunction | None = None,
    metrics: Sequence[Metric] | None = (),
    lr: float | None = None,
    batch: int | None = None,
    update_grid: bool = True,
    grid_update_num: int = 10,
    start_grid_update_step: int = 0,
    stop_grid_update_step: int | None = None,
    restarts: int | None = None,
    smooth: bool | None = None,
    callback: Callable[[], None] | None = None,
    progress: bool = True,
    log: int = 1,
    display_metrics: Sequence[str] | None = None,
) -> History:
    """Train in place on a dictionary as from `create_dataset`, or on inputs and labels.

    Args:
        opt: "LM" (Levenberg-Marquardt), "LBFGS", "Adam", or "auto" to choose by size and loss.
        steps: the most steps to take; "LM" stops when it has converged.
        lamb: the strength of the sparsity penalty, `lamb_l1` · L1 + `lamb_entropy` · entropy.
        loss_fn: a function of (output, labels). The default is the squared error, or
            cross-entropy for integer labels and several outputs.
        metrics: functions of no arguments, recorded after every step.
        batch: rows per step for "Adam" and "LBFGS"; -1 is all.
        update_grid: whether grids, and an untrained model's scales, follow the data.
        restarts: how many random starts "LM" tries on an untrained model.
        smooth: whether "LM" smooths the curves as the noise calls for; by default `update_grid`.
        callback: runs before every step of "LM", those of its random starts too; it may raise.

    Returns:
        "train_loss", "reg", "test_loss" if there is test data, and each metric, step by step.
    """
    data = read_dataset(dataset, labels, stack.in_features, stack.device, stack.feature_names)
    loss = Loss(data, stack.out_features, stack.dtype, loss_fn)
    sparsity = Sparsity(lamb, lamb_l1, lamb_entropy, lamb_coef, lamb_coefdiff)
    train = loss.data.train
    opt = _choose(stack, loss, sparsity, opt, lr, batch)
    plan = make_plan(stack, len(train.x), opt, steps, lr, batch)
    restarts = restarts if restarts is None else positive_int("restarts", restarts)
    stop = plan.steps // 2 + 1 if stop_grid_update_step is None else stop_grid_update_step
    updates = GridUpdates(
        positive_int("grid_update_num", grid_update_num),
        start_grid_update_step,
        stop if update_grid else 0,
    )
    kept = train.rows(bounded_rows(train.x))
    generator = seeded(stack.seed + 1_000_003 * stack.fit_count + 1)
    is_new = stack.is_untrained and update_grid
    if is_new:
        check_no_strays(train.x, data.names)

    def all_steps() -> Iterator[Step]:
        if is_new:
            _meet_data(stack, loss, kept)
        check_defined(stack, kept.x)
        if plan.opt != "LM":
            plan.is_open &= not lamb  # stopping early would leave the network dense
            yield from validated_steps(
                lambda loss, plan: StackDescent(stack, loss, plan, generator, sparsity, updates),
                loss,
                plan,
            )
            return
        problem = Problem(
            Split(stack.used_columns(train.x).double(), loss.dense_labels(train.y)),
            loss.kind == "classes",
            loss.scale,
            sparsity,
            update_grid,
            update_grid if smooth is None else smooth,
            callback=callback,
        )
        penalties = marquardt_steps(stack.blocks, problem, restarts if is_new else 0, generator)
        yield from map(Step, penalties)

    log = positive_int("log", log)
    untrained = stack.is_untrained
    try:
        with torch.no_grad():
            return run_steps(
                stack, loss, all_steps(), plan.steps, metrics, progress, log, display_metrics
            )
    finally:
        if not (untrained and stack.is_untrained):
            stack.is_untrained = False
            stack.fit_count += 1
            stack.feature_names = data.names
            known = None if loss.kind == "custom" else loss.dense_labels(kept.y)
            stack.sample = Sample(kept.x, known, loss.kind == "classes")


def suits_marquardt(stack: KANStack, rows: int) -> bool:
    weights = weight_count(stack.blocks)
    return weights <= _AUTO_LM_WEIGHTS and rows * stack.out_features * weights**2 <= _AUTO_LM_WORK


def _choose(
    stack: KANStack, loss: Loss, sparsity: Sparsity, opt: str, lr: float | None, batch: int | None
) -> str:
    opt = optimiser_name(opt, ("auto", "LM", "LBFGS", "Adam"))
    if opt not in ("auto", "LM"):
        return opt
    weights, outputs = weight_count(stack.blocks), stack.out_features
    obstacles = {
        "minimises only squared error or cross-entropy": loss.kind == "custom",
        "has no lr": lr is not None,
        "takes all rows at once, not a batch": batch not in (None, -1),
        "has no lamb_coef or lamb_coefdiff": sparsity.on_coefficients,
        "trains only spline coefficients and symbolic edges, and these are frozen": not weights,
        f"takes at most {MAX_LM_WEIGHTS} weights, not {weights}": weights > MAX_LM_WEIGHTS,
        f"takes at most {MAX_LM_OUTPUTS} outputs, not {outputs}": outputs > MAX_LM_OUTPUTS,
    }
    obstacle = next((reason for reason, applies in obstacles.items() if applies), None)
    if opt == "LM" and obstacle:
        raise ValueError(f'opt="LM" {obstacle}; use "LBFGS" or "Adam"')
    if opt == "LM" or (suits_marquardt(stack, len(loss.data.train.x)) and not obstacle):
        return "LM"
    return "Adam" if lr is not None and lr < 0.5 else "auto"  # L-BFGS's lr is near 1


def _meet_data(stack: KANStack, loss: Loss, kept: Split) -> None:
    """Put an untrained model on the data's scales."""
    lay_grids(stack.blocks, stack.used_columns(loss.data.train.x))
    last = stack.blocks[-1]
    if not last.mask.any():
        return
    plain, before = (last.offset.clone(), last.gain.clone()), loss(stack(kept.x), kept.y)
    last.gain.copy_(sum_units(last, loss.scale))
    last.offset[: last.plain_count] = loss.centre[: last.plain_count]  # a product could not undo it
    # A custom loss may read the outputs as something other than labels, such as their logarithms.
    if loss.kind == "custom" and not loss(stack(kept.x), kept.y) < before:
        last.offset.copy_(plain[0])
        last.gain.copy_(plain[1])
