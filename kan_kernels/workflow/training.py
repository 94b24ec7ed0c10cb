"""The part of `fit` that all models share: read the data, take its units, and record the fit."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from kan_kernels.bases.arguments import positive_int
from kan_kernels.compat import has_own_hooks
from kan_kernels.data.datasets import Data, read_dataset
from kan_kernels.data.loaders import Loader, read_batches, scan_loader
from kan_kernels.data.measuring import measure_units, widen_units
from kan_kernels.data.sampling import seeded
from kan_kernels.data.tables import Table
from kan_kernels.data.units import Units
from kan_kernels.layers.model import Model
from kan_kernels.layers.scaling import ScaledLayer
from kan_kernels.optim.descent import Plan, Stream
from kan_kernels.optim.loop import History, Reporting, Step, outputs_of, run_steps
from kan_kernels.optim.losses import Loss, LossFunction

# Weights with at most this share of a constant's loss were trained, in whatever loop. Random ones
# come this close only by rare luck, and only on data that needs no scaling.
_TRAINED_LOSS = 0.5
# Batch rows × parameters. Up to here a CPU's step takes about a millisecond, which an accelerator
# would spend on launching kernels and waiting for their results.
_SMALL_STEP = 5e6
_DECAYED = ("coefficients", "base_weight", "weight")
_SEED_STRIDE = 1_000_003  # keeps the fits of nearby seeds apart


class Task(NamedTuple):
    """What a call of `fit` was given to learn."""

    loss: Loss  # it holds the rows, or a sample of a loader's
    stream: Stream | None


def read_task(
    model: Model,
    out_features: int,
    data: Data | Loader,
    labels: Table | None,
    sample_weight: Table | None,
    loss_fn: LossFunction | None,
    steps: int | None,
) -> Task:
    """Check all the data, and leave it on its device."""
    width, names = model.in_features, model.feature_names
    if not isinstance(data, DataLoader):
        dataset = read_dataset(data, labels, width, None, names, sample_weight, model.target_names)
        return Task(Loss(dataset, out_features, model.dtype, loss_fn), None)
    if labels is not None or sample_weight is not None:
        raise TypeError("a DataLoader holds its own labels, and its sampler weights the rows")
    steps = None if steps is None else positive_int("steps", steps, 0)
    dataset, count = scan_loader(data, width, names, steps)
    stream = Stream(lambda: read_batches(data, width, names), count)
    return Task(Loss(dataset, out_features, model.dtype, loss_fn), stream)


@torch.no_grad()
def is_new(model: Model, loss: Loss) -> bool:
    """Whether a fit should start afresh: not after a fit, nor from weights that suit the data."""
    if model.is_fitted:
        return False
    _, labels, weights = train = loss.data.train
    output = outputs_of(model, train.x)
    guess = loss.best_constant(output).expand_as(output)
    return not 0 <= loss(output, labels, weights) < _TRAINED_LOSS * loss(guess, labels, weights)


def input_units(x: Tensor, loss: Loss, compress: bool = True) -> Units:
    """The units for a new model's first layer, whose training inputs are x."""
    _, labels, weights = loss.data.train
    known = loss.kind != "custom" or labels.shape[1:] == (loss.out_features,)
    return measure_units(x, labels if known else None, weights, compress)


def widen_limits(layer: ScaledLayer, x: Tensor) -> None:
    """Let a fitted model see new training inputs that lie beyond its columns' limits."""
    if layer.input_warp is not None:
        layer.set_units(widen_units(layer.units, x))


def decayed_weights(model: nn.Module) -> list[nn.Parameter]:
    """The weights of edges. Zero is no special value for biases, scales, centres and formulas."""
    return [
        weight
        for name, weight in model.named_parameters()
        if weight.dim() > 1
        and any(part.removesuffix("_orig") in _DECAYED for part in name.split("."))
    ]


def fit_generator(model: Model) -> torch.Generator:
    """The random numbers for the model's next fit."""
    return seeded(model.seed + _SEED_STRIDE * model.fit_count + 1)


def has_small_steps(model: nn.Module, plan: Plan) -> bool:
    size = sum(weight.numel() for weight in model.parameters())
    return plan.stream is None and plan.batch * size <= _SMALL_STEP


@contextmanager
def on_quickest_device(
    model: Model, loss: Loss, reporting: Reporting, is_small: bool
) -> Iterator[Loss]:
    """Move a small problem to the CPU meanwhile, and give the loss on the model's device.

    The model stays put if the user's code takes part, as that may hold tensors on its device.
    """
    home = model.device
    runs_users_code = loss.kind == "custom" or reporting.metrics or any(
        has_own_hooks(part) or callable(getattr(part, "base_activation", None))
        for part in model.modules()
    )  # fmt: skip
    if home == torch.device("cpu") or runs_users_code or not is_small:
        yield loss.to(home)
        return
    try:
        yield loss.to(model.to("cpu").device)
    finally:
        model.to(home)


def train(
    model: Model,
    loss: Loss,
    prepare: Callable[[], None],
    steps: Callable[[], Iterator[Step]],
    count: int,
    reporting: Reporting,
) -> History:
    """Prepare the model, and take up to `count` steps. Unless one succeeds, nothing changes."""
    before, succeeded = copy.deepcopy(model.state_dict()), False

    def counted() -> Iterator[Step]:
        nonlocal succeeded
        for step in steps():
            yield step
            succeeded = True  # the loop asks for the next step only after a good one

    try:
        with torch.no_grad():
            prepare()
            # Set first, so that a checkpoint that a metric takes holds them too.
            model.is_fitted, model.fit_count = True, model.fit_count + 1
            model.feature_names = loss.data.names
            model.target_names = loss.data.target_names or model.target_names
            history = run_steps(model, loss, counted(), count, reporting)
        succeeded = bool(history["train_loss"])
        return history
    finally:
        if not succeeded:
            model.load_state_dict(before)
