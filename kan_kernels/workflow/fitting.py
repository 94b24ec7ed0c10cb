"""`fit`: checks the data, chooses an optimiser, and keeps the grids on the data."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.datasets import Data, Split
from kan_kernels.data.loaders import Loader
from kan_kernels.data.sampling import bounded_rows
from kan_kernels.data.tables import Table
from kan_kernels.layers.stack import KANStack, Sample, check_defined
from kan_kernels.optim.descent import Plan, make_plan, optimiser_name, steps_with_early_stopping
from kan_kernels.optim.loop import History, Metric, Reporting, Step, outputs_of
from kan_kernels.optim.losses import Loss, LossFunction
from kan_kernels.workflow import training
from kan_kernels.workflow.grids import lay_grids
from kan_kernels.workflow.marquardt.problem import Problem, weight_count
from kan_kernels.workflow.marquardt.steps import marquardt_steps
from kan_kernels.workflow.sparsity import Sparsity, sum_units
from kan_kernels.workflow.stack_descent import GridUpdates, StackDescent
from kan_kernels.workflow.training import Task

MAX_LM_WEIGHTS = 10_000  # its three matrices then take 2.4 GB
MAX_LM_OUTPUTS = 100
_AUTO_LM_WEIGHTS = 2500
_AUTO_LM_WORK = 1e10  # rows × outputs × weights², about a third of a second a step on one core
_SMALL_LM_WORK = 3e8  # about 10 ms, which an accelerator would spend on launches and waiting
_LITTLE_NOISE = 1e-2  # of the labels' variance: an error this small may all be the model's own
_ROWS_PER_WEIGHT = 2  # with fewer, a close fit might be one that only interpolates
_CLEAR_GAIN = 1e-2  # of the squared error, so one more digit


class _Settings(NamedTuple):
    """The options of `fit`, checked and with their defaults filled in."""

    plan: Plan
    sparsity: Sparsity
    updates: GridUpdates
    update_grid: bool
    restarts: int | None
    smooth: bool
    callback: Callable[[], None] | None


def fit(
    stack: KANStack,
    dataset: Data | Loader,
    labels: Table | None = None,
    *,
    sample_weight: Table | None = None,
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
    weight_decay: float = 0.0,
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
    """Train in place. A new model first takes the data's units.

    Args:
        dataset: `(rows, in)` inputs, a dictionary as from `create_dataset`, or a `DataLoader` of
            `(inputs, labels)` batches, which is never held in memory as a whole.
        labels: `(rows, out)` values or `(rows,)` class numbers, beside inputs.
        sample_weight: `(rows,)`: how much each training row counts. Only the ratios matter.
        opt: "LM" (Levenberg-Marquardt), "LBFGS", "Adam", or "auto" to choose by size and loss.
        steps: the most steps to take; "LM" stops when it has converged.
        lamb: the strength of the sparsity penalty, `lamb_l1` · L1 + `lamb_entropy` · entropy.
        loss_fn: a function of (output, labels). The default is the squared error, or
            cross-entropy for integer labels and several outputs.
        metrics: functions of no arguments, recorded after every step.
        batch: rows per step for "Adam" and "LBFGS"; -1 is all.
        weight_decay: shrinks the edges' weights, for "Adam" as in AdamW and for "LBFGS" by adding
            `weight_decay / 2` times their squares to the loss.
        update_grid: whether grids, and a new model's scales, follow the data.
        restarts: how many random starts "LM" tries on a new model.
        smooth: whether "LM" smooths the curves as the noise calls for; by default `update_grid`.
        callback: runs before every step of "LM", those of its random starts too; it may raise.

    Returns:
        "train_loss", "reg", "test_loss" if there is test data, and each metric, step by step.

    Example:
        >>> data = kk.create_dataset(lambda x: x[:, 0] + x[:, 1] ** 2, n_var=2, seed=0)
        >>> kk.KAN([2, 1], seed=0).fit(data, progress=False)["test_loss"][-1] < 1e-4
        True
    """
    task = training.read_task(
        stack, stack.out_features, dataset, labels, sample_weight, loss_fn, steps
    )
    rows = len(task.loss.data.train.x)
    sparsity = Sparsity(lamb, lamb_l1, lamb_entropy, lamb_coef, lamb_coefdiff)
    opt = _choose(stack, task, sparsity, opt, lr, batch, weight_decay)
    plan = make_plan(stack, task.loss, opt, steps, lr, batch, weight_decay, task.stream)
    plan.stops_early &= not lamb  # stopping early would leave the network dense
    stop = plan.steps // 2 + 1 if stop_grid_update_step is None else stop_grid_update_step
    settings = _Settings(
        plan,
        sparsity,
        GridUpdates(
            positive_int("grid_update_num", grid_update_num),
            start_grid_update_step,
            stop if update_grid else 0,
        ),
        update_grid,
        restarts if restarts is None else positive_int("restarts", restarts),
        update_grid if smooth is None else smooth,
        callback,
    )
    reporting = Reporting(metrics, progress, positive_int("log", log), display_metrics)
    if plan.opt == "LM":
        is_small = _marquardt_work(stack, rows) <= _SMALL_LM_WORK
    else:
        is_small = training.has_small_steps(stack, plan)
    with training.on_quickest_device(stack, task.loss, reporting, is_small) as loss:
        if not (update_grid and training.is_new(stack, loss)):
            return _train(stack, loss, settings, reporting, is_new=False)
        start = copy.deepcopy(stack.state_dict())
        history = _train(stack, loss, settings, reporting, is_new=True)
        if plan.opt == "LM" and _compression_may_cost_digits(stack, loss):
            history = _retry_uncompressed(stack, loss, settings, reporting, start) or history
        return history


def _train(
    stack: KANStack,
    loss: Loss,
    settings: _Settings,
    reporting: Reporting,
    is_new: bool,
    compress: bool = True,
) -> History:
    train, plan = loss.data.train, settings.plan
    kept = train.rows(bounded_rows(train.x))
    generator, fits_before = training.fit_generator(stack), stack.fit_count

    def prepare() -> None:
        if is_new:
            _take_units(stack, loss, kept, compress)
        elif settings.update_grid and stack.blocks[0].trains_splines:
            training.widen_limits(stack.blocks[0], stack.used_columns(train.x))
        check_defined(stack, kept.x)

    def descent(loss: Loss, plan: Plan) -> StackDescent:
        return StackDescent(stack, loss, plan, generator, settings.sparsity, settings.updates)

    def all_steps() -> Iterator[Step]:
        if plan.opt != "LM":
            return steps_with_early_stopping(descent, loss, plan)
        problem = Problem(
            Split(stack.used_columns(train.x).double(), loss.dense_labels(train.y), train.weights),
            loss.kind == "classes",
            loss.scale,
            settings.sparsity,
            settings.update_grid,
            settings.smooth,
            callback=settings.callback,
        )
        restarts = settings.restarts if is_new else 0
        return map(Step, marquardt_steps(stack.blocks, problem, restarts, generator))

    try:
        return training.train(stack, loss, prepare, all_steps, plan.steps, reporting)
    finally:
        if stack.fit_count > fits_before:
            known = None if loss.kind == "custom" else loss.dense_labels(kept.y)
            stack.sample = Sample(kept.x, known, loss.kind == "classes")


def _relative_loss(stack: KANStack, loss: Loss) -> float:
    x, labels, weights = loss.data.train
    return float(loss(outputs_of(stack, x), labels, weights))


def _compression_may_cost_digits(stack: KANStack, loss: Loss) -> bool:
    """Whether a column is compressed, though the data has little noise and many rows per weight."""
    warp = stack.blocks[0].input_warp
    if warp is None or not warp.compresses or loss.kind != "squared":
        return False
    has_spare_rows = len(loss.data.train.x) >= _ROWS_PER_WEIGHT * weight_count(stack.blocks)
    return has_spare_rows and _relative_loss(stack, loss) < _LITTLE_NOISE


def _retry_uncompressed(
    stack: KANStack, loss: Loss, settings: _Settings, reporting: Reporting, start: dict[str, Tensor]
) -> History | None:
    """Fit again on linear scales, where a polynomial is exact. Keep that if it is far better."""
    fitted, goal = copy.deepcopy(stack.state_dict()), _CLEAR_GAIN * _relative_loss(stack, loss)
    sample, is_better = stack.sample, False
    try:
        stack.load_state_dict(start)
        history = _train(stack, loss, settings, reporting, is_new=True, compress=False)
        is_better = _relative_loss(stack, loss) < goal
        return history if is_better else None
    finally:
        if not is_better:
            stack.load_state_dict(fitted)
            stack.sample = sample


def _marquardt_work(stack: KANStack, rows: int) -> int:
    return rows * stack.out_features * weight_count(stack.blocks) ** 2


def suits_marquardt(stack: KANStack, rows: int) -> bool:
    """Whether Levenberg-Marquardt would be quick on this many rows."""
    few_weights = weight_count(stack.blocks) <= _AUTO_LM_WEIGHTS
    return few_weights and _marquardt_work(stack, rows) <= _AUTO_LM_WORK


def _choose(
    stack: KANStack,
    task: Task,
    sparsity: Sparsity,
    opt: str,
    lr: float | None,
    batch: int | None,
    weight_decay: float,
) -> str:
    opt = optimiser_name(opt, ("auto", "LM", "LBFGS", "Adam"))
    if opt not in ("auto", "LM"):
        return opt
    loss = task.loss
    weights, outputs = weight_count(stack.blocks), stack.out_features
    obstacles = {
        "minimises only squared error or cross-entropy": loss.kind == "custom",
        "has no lr": lr is not None,
        "smooths the curves in place of weight_decay": weight_decay != 0,
        "takes all rows at once, not a DataLoader": task.stream is not None,
        "cannot train weights that are parametrized or masked by torch": not all(
            block.has_plain_weights for block in stack.blocks
        ),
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


def _take_units(stack: KANStack, loss: Loss, kept: Split, compress: bool) -> None:
    """Put a new model on the scales and ranges of the training data."""
    x = stack.used_columns(loss.data.train.x)
    lay_grids(stack.blocks, x, training.input_units(x, loss, compress))
    last = stack.blocks[-1]
    if not last.mask.any():
        return

    def kept_loss() -> Tensor:
        return loss(stack(kept.x), kept.y, kept.weights)

    plain, before = (last.offset.clone(), last.gain.clone()), kept_loss()
    last.gain.copy_(sum_units(last, loss.scale))
    last.offset[: last.plain_count] = loss.centre[: last.plain_count]  # a product could not undo it
    # A custom loss may read the outputs as something other than labels, such as their logarithms.
    if loss.kind == "custom" and not kept_loss() < before:
        last.offset.copy_(plain[0])
        last.gain.copy_(plain[1])
