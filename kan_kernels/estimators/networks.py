"""One small KAN for each fold, which never sees that fold, and stops where it predicts it best.

Small calls are bound by Python, so all members run as one wide network with block-diagonal layers.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor
from tqdm.auto import tqdm

from kan_kernels.bases.bspline import even_knots
from kan_kernels.data.sampling import seeded
from kan_kernels.estimators.columns import Array
from kan_kernels.estimators.grid import Grid, interpolate
from kan_kernels.estimators.problem import FOLDS, Problem
from kan_kernels.functional.splines import kan_linear
from kan_kernels.optim.loop import History

# The sizes and rates below did best on the benchmark's development tables, and on nine others.
_WIDTHS, _WIDER, _ROWS_FOR_WIDER = (16, 8), (32, 8), 1000
HIDDEN_GRID, HIDDEN_DEGREE, HIDDEN_RANGE = 6, 3, (-2.0, 2.0)
_HIDDEN_GAIN = 1.5  # makes up for what SiLU shrinks
_WAVE_SIZE = 0.7  # beside a line's 1
_LINE_LIMIT = 5.0  # in standard deviations; a line levels off towards it
_GATE_RATE = 2.0  # a column's gate learns this much faster than its curves
_LASSO = 0.04  # of the rate: how far each step pulls the first layer's weights towards 0
_NODE_NOISE = 0.15  # added to the hidden nodes in training, so that their curves stay smooth
_LEVEL_DECAY = 0.25  # a column of n levels starts at n ** -0.25 of the size, as it overfits sooner
_RATE = 0.05
_DECAY_ROWS, _MOST_DECAY = 120, 0.4  # the weight decay is 120 / rows, up to 0.4
_JITTER_ROWS, _MOST_JITTER = 5, 0.03  # likewise the noise added to the inputs' ranks
_WARM_UP_STEPS = 10
_LEAST_STEPS, _PASSES, _MOST_STEPS = 500, 30, 10_000
_CHECKS, _LEAST_CHECK_PERIOD = 30, 10
_AVERAGED_CHECKS = 1.5  # the moving average of the weights reaches back about so far
# A mean of members overfits later than each does, so each may pass its lowest loss by this factor.
_OVERSHOOT = 1.03
_PATIENCE, _PATIENT_SHARE, _LEAST_GAIN = 4, 0.4, 0.005
_CENTRING_ROWS = 2000


class Layer(NamedTuple):
    """The weights of all members side by side, as `kan_linear` takes them."""

    coefficients: Tensor  # (in, G + k, members · out)
    base_weight: Tensor  # (in, members · out); in the first layer, the straight inputs' slopes
    bias: Tensor


class Networks(NamedTuple):
    ensemble: "Ensemble"
    weights: Tensor  # (FOLDS, weights)
    held_out: Array  # (tuning rows, scores)
    history: History


class Ensemble:
    """The members' architecture. Their weights are the rows of one matrix.

    A first-layer curve is a sum of the grid's shapes, which lets smooth curves be learned first.
    It is scaled by the gates of its column and of its edge, which let either fade as a whole.
    """

    def __init__(self, problem: Problem, grid: Grid) -> None:
        self.widths = _WIDTHS if len(problem.x) < _ROWS_FOR_WIDER else _WIDER
        self.grid, curved = grid, grid.curved
        lines = grid.lines_at_knots[curved]
        lines = lines / np.hypot(1, lines / _LINE_LIMIT)
        shapes = np.dstack([lines, _WAVE_SIZE * grid.waves(grid.intervals + 1)])
        shapes -= interpolate(shapes, grid.positions(problem.x[:_CENTRING_ROWS])).mean(0)[:, None]
        columns, owners = np.unique(grid.columns[grid.straight], return_inverse=True)
        size = len(set(grid.columns[[*curved, *grid.straight]])) ** -0.5
        self.shapes, self.owners = _tensor(size * shapes), torch.from_numpy(owners)
        self.straight_sizes = _tensor(size * np.bincount(owners)[owners, None] ** -_LEVEL_DECAY)

        indices = _tensor(np.arange(-1, grid.knots.shape[1] + 1))
        hidden = even_knots(HIDDEN_GRID, HIDDEN_DEGREE, HIDDEN_RANGE, torch.float32)
        self.knots = [indices.repeat(len(curved), 1)]
        self.knots += [hidden.repeat(FOLDS * width, 1) for width in self.widths]

        # Each part of a member's weights has a shape, and a spread of its random start.
        first, smoothest = self.widths[0], np.arange(shapes.shape[2])[:, None] < 2
        self.parts: list[tuple[tuple[int, ...], float | Array]] = [
            ((len(curved), shapes.shape[2], first), 0.5 * smoothest),
            ((len(owners), first), 0.25),
            ((len(curved) + len(columns), 1), 0.0),
            ((len(curved) + len(columns), first), 0.0),
            ((first,), 0.3),
        ]
        self.shrunk_count = sum(math.prod(shape) for shape, _ in self.parts[:2])
        sizes = (*self.widths, problem.score_count)
        for depth, (inputs, outputs) in enumerate(itertools.pairwise(sizes), 1):
            self.parts += [
                ((inputs, HIDDEN_GRID + HIDDEN_DEGREE, outputs), 0.0),
                ((inputs, outputs), 1.0 if depth < len(self.widths) else 0.1),
                ((outputs,), 0.0),
            ]

    def start(self, problem: Problem, random: np.random.Generator) -> Tensor:
        parts = [spread * random.standard_normal((FOLDS, *shape)) for shape, spread in self.parts]
        if problem.has_classes:  # the last bias starts at the classes' frequencies
            logs = np.log(problem.weights @ problem.targets + 0.5)
            parts[-1] += (logs - logs.mean()) @ np.linalg.pinv(problem.mixing)
        return _tensor(np.hstack([part.reshape(FOLDS, -1) for part in parts]))

    def layers(self, weights: Tensor) -> list[Layer]:
        """The wide network of the members whose `(members, weights)` these are."""
        parts = weights.split([math.prod(shape) for shape, _ in self.parts], 1)
        amounts, slopes, column_gates, edge_gates, bias, *hidden = (
            part.unflatten(1, shape) for part, (shape, _) in zip(parts, self.parts, strict=True)
        )
        gates, curved = edge_gates.add(column_gates, alpha=_GATE_RATE) + 1, len(self.shapes)
        amounts = (amounts * gates[:, :curved, None]).permute(1, 2, 0, 3).flatten(2)
        if len(self.owners):
            slopes = slopes * gates[:, curved + self.owners]
        slopes = slopes.transpose(0, 1).flatten(1) * self.straight_sizes
        layers = [Layer(self.shapes.bmm(amounts), slopes, bias.flatten())]
        for coefficients, base, bias in zip(hidden[::3], hidden[1::3], hidden[2::3], strict=True):
            gain = _HIDDEN_GAIN * base.shape[1] ** -0.5
            wide = _block_diagonal(gain * coefficients), _block_diagonal(gain * base)
            layers.append(Layer(*wide, bias.flatten()))
        return layers

    def inputs(self, x: Array) -> tuple[Tensor, Tensor]:
        """The curved inputs' positions among their knots, and the straight inputs."""
        return _tensor(self.grid.positions(x)), _tensor(self.grid.lines(x)[:, self.grid.straight])

    def scores(
        self,
        weights: Tensor,
        positions: Tensor,
        straight: Tensor,
        noise: torch.Generator | None = None,
    ) -> Tensor:
        """`(rows, FOLDS, scores)`. Training gives a source of `noise` for the hidden nodes."""
        first, *hidden = self.layers(weights)
        nodes = first.bias
        if positions.shape[1]:
            nodes = kan_linear(positions, self.knots[0], first.coefficients, bias=first.bias)
        if straight.shape[1]:
            nodes = nodes.addmm(straight, first.base_weight)
        for knots, layer in zip(self.knots[1:], hidden, strict=True):
            if noise is not None:
                nodes = nodes + torch.empty_like(nodes).normal_(0, _NODE_NOISE, generator=noise)
            nodes = kan_linear(
                nodes, knots, layer.coefficients, None, layer.base_weight, layer.bias
            )
        return nodes.unflatten(1, (FOLDS, -1))


@torch.inference_mode(False)
@torch.autocast("cpu", enabled=False)
def fit_networks(
    problem: Problem, grid: Grid, random: np.random.Generator, progress: bool
) -> Networks:
    """Train with AdamW, and keep each member's last good moving average of its weights."""
    ensemble, tuning = Ensemble(problem, grid), problem.tuning
    inputs, rows = ensemble.inputs(problem.x), len(problem.x)
    batch = min(rows, _batch_size(rows))
    steps = int(np.clip(_PASSES * rows // batch, _LEAST_STEPS, _MOST_STEPS))
    period = max(_LEAST_CHECK_PERIOD, min(steps // _CHECKS, rows // batch))
    checked = inputs[0][: len(tuning.x)], inputs[1][: len(tuning.x)]
    weights = ensemble.start(problem, random).requires_grad_()
    average, best = weights.detach().clone(), weights.detach().clone()
    decay = min(_MOST_DECAY, _DECAY_ROWS / rows)
    optimiser = torch.optim.AdamW([weights], _RATE, (0.9, 0.99), weight_decay=decay, fused=True)

    history: History = {"train_loss": [], "test_loss": [], "reg": []}
    held_out, lowest = np.zeros((len(tuning.x), problem.score_count)), np.full(FOLDS, np.inf)
    records: list[float] = []
    batches = _batches(problem, grid, inputs, batch, random)
    noise = seeded(int(random.integers(2**31)))
    shrunk = weights.detach()[:, : ensemble.shrunk_count]
    mixing = _tensor(problem.mixing) if problem.has_classes else None
    for step in tqdm(range(1, steps + 1), disable=not progress):
        # The rate falls over the last third, so a long run does not end on the batches' noise.
        share = min(1, step / _WARM_UP_STEPS, 3 * (steps + 1 - step) / steps)
        optimiser.param_groups[0]["lr"] = _RATE * share
        positions, straight, targets, shares = next(batches)
        weights.grad = None
        loss = _loss(ensemble.scores(weights, positions, straight, noise), targets, shares, mixing)
        loss.backward()
        optimiser.step()
        shrunk.copy_(F.softshrink(shrunk, _LASSO * _RATE * share))
        # Early on the average is shorter, so that it forgets the random start.
        average.lerp_(weights.detach(), max(1 / (_AVERAGED_CHECKS * period), 4 / (step + 3)))
        if step % period:
            continue
        scores = ensemble.scores(average, *checked)
        own = scores.numpy()[np.arange(len(scores)), tuning.folds].astype(np.float64)
        losses = np.bincount(tuning.folds, tuning.losses(own), FOLDS)
        is_good, lowest = losses < _OVERSHOOT * lowest, np.fmin(lowest, losses)
        best = average.where(torch.from_numpy(is_good)[:, None], best)
        held_out[is_good[tuning.folds]] = own[is_good[tuning.folds]]
        history["train_loss"].append(problem.reported(loss.item()))
        history["test_loss"].append(problem.reported(losses.sum() / len(own)))
        history["reg"].append(0.0)
        records.append(lowest.sum())
        wait = max(_PATIENCE, math.ceil(_PATIENT_SHARE * len(records)))
        if len(records) > wait and records[-1] > (1 - _LEAST_GAIN) * records[-1 - wait]:
            break
    return Networks(ensemble, best, held_out, history)


def _batch_size(rows: int) -> int:
    """The noise of small batches guards against overfitting; large ones make better use of time."""
    return 64 if rows < 1500 else 128 if rows < 15_000 else 256


def _batches(
    problem: Problem,
    grid: Grid,
    inputs: tuple[Tensor, Tensor],
    size: int,
    random: np.random.Generator,
) -> Iterator[tuple[Tensor, ...]]:
    """Positions, straight inputs, targets, and each row's share in each member's loss."""
    positions, straight = inputs
    shares = problem.weights[:, None] * (problem.folds[:, None] != np.arange(FOLDS))
    fixed = straight, _tensor(problem.targets[:, None]), _tensor(shares / (size * (FOLDS - 1)))
    last = _tensor(grid.counts)
    jitter = min(_MOST_JITTER, _JITTER_ROWS / len(positions)) * (last - 1)
    while True:
        order = torch.from_numpy(random.permutation(len(positions))[len(positions) % size :])
        noise = torch.from_numpy(random.standard_normal(positions.shape, np.float32))
        # The outer intervals can be very wide, so their rows stay where they are.
        moved = positions.addcmul(noise, jitter).clamp(min=2).minimum(last - 1)
        moved = moved.where((positions >= 2) & (positions <= last - 1), positions)
        yield from zip(*(part[order].split(size) for part in (moved, *fixed)), strict=True)


def _loss(scores: Tensor, targets: Tensor, shares: Tensor, mixing: Tensor | None) -> Tensor:
    """The members' mean squared error or, with `mixing`, their cross-entropy."""
    if mixing is None:
        losses = F.mse_loss(scores, targets.expand_as(scores), reduction="none").mean(2)
    else:
        losses = -((scores @ mixing).log_softmax(2) * targets).sum(2)
    return losses.flatten() @ shares.flatten()


def _block_diagonal(weights: Tensor) -> Tensor:
    """`(members, in, ..., out) -> (members · in, ..., members · out)`."""
    return weights.movedim(0, -1).diag_embed(dim1=0, dim2=-2).flatten(-2).flatten(0, 1)


def _tensor(values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32, order="C"))
