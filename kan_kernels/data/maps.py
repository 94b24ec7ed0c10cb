"""Ways to even out a skewed column or one with strays, and the labels' choice among them."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.data.columns import Columns, bulk, densest_half, skew

_STRAYING = 20.0  # the skew from which strays are clamped unless the labels speak against it
_VERY_SKEWED = 100.0  # below this the labels must call for compression, and above it against
_SHARPER = 6  # from so many widths on, asinh is a logarithm to within a percent
_LEAST_ROWS = 20  # for the labels to say anything about a map
_SIGNIFICANT = 2.0  # standard errors by which a map must beat the preferred one
_LEAST_GAIN = 0.1  # and the share of the error that it must save
_DEGREE = 4  # of the trial polynomials, which bend about as much as a coarse spline
_RESOLUTION = 1e-4  # a polynomial could magnify finer detail than this, but training would not
_ROWS_PER_COLUMN = 15  # with fewer, backfitting would explain away the noise as well
_WILD_ERROR = 2.0  # in standard deviations of the labels
_LEAST_SPARE = 1e-3  # bounds the held-out error of a row that alone fixes part of a polynomial


class ColumnMap(NamedTuple):
    """`clamp(t, low, high)` of a column, for t = x or `asinh((x - pivot) / width)`."""

    low: float = -math.inf
    high: float = math.inf
    pivot: float = 0.0
    width: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        values = x if self.width is None else ((x - self.pivot) / self.width).asinh()
        return values.clamp(self.low, self.high)


def _fenced(free: ColumnMap, distinct: Tensor, ordered: Tensor) -> ColumnMap:
    """The map with strays held one bulk's width away, where a spline can still tell them apart."""
    values = free(distinct).unique_consecutive()
    low, high = bulk(values, free(ordered))
    return free._replace(
        low=low - (high - low) if values[0] < low else -math.inf,
        high=high + (high - low) if values[-1] > high else math.inf,
    )


def candidate_maps(columns: Columns, column: int) -> list[ColumnMap]:
    """The maps that may suit a column, the preferred one first."""
    if not columns.is_crowded(column):
        return [ColumnMap()]
    distinct, ordered = columns.distinct(column), columns.ordered[column]

    def unevenness(candidate: ColumnMap) -> float:
        values = candidate(distinct).unique_consecutive()
        return skew(values) if len(values) > len(distinct) // 2 else math.inf

    plain = _fenced(ColumnMap(), distinct, ordered)
    inner = distinct[(distinct > plain.low) & (distinct < plain.high)]
    compressing = [_fenced(each, distinct, ordered) for each in _compressions(inner)]
    compressing.sort(key=unevenness)
    if unevenness(plain) < _STRAYING <= skew(distinct):  # strays were the only trouble
        ranked = [plain, ColumnMap(), *compressing]
    elif skew(distinct) < _VERY_SKEWED:
        ranked = [ColumnMap(), *compressing]
    else:
        ranked = [*compressing, plain, ColumnMap()]
    return list(dict.fromkeys(ranked))


def _compressions(distinct: Tensor) -> list[ColumnMap]:
    """Maps that are logarithmic away from the densest values, from either end, or from zero."""
    if len(distinct) < 3:
        return []
    values = distinct.tolist()
    first, last = densest_half(distinct)
    middle, width = values[(first + last) // 2], values[last] - values[first]
    step = 1 + len(values) // 100  # the outermost percent stays linear
    maps = [
        ColumnMap(pivot=middle, width=width),
        ColumnMap(pivot=middle, width=width / _SHARPER),
        ColumnMap(pivot=values[0], width=values[step] - values[0]),
        ColumnMap(pivot=values[-1], width=values[-1] - values[-1 - step]),
    ]
    if values[0] >= 0 or values[-1] <= 0:  # the logarithm itself, which many laws are smooth in
        maps.append(ColumnMap(width=float(distinct[distinct != 0].abs().min()) / _SHARPER))
    return maps


def _targets(labels: Tensor) -> Tensor:
    """`(rows, outputs)` of unit spread."""
    targets = (labels if labels.dim() > 1 else F.one_hot(labels)).double()
    spread = targets.std(0, correction=0)
    return (targets - targets.mean(0)) / spread.where(spread > 0, 1)


def choose_maps(
    candidates: dict[int, list[ColumnMap]], x: Tensor, labels: Tensor | None, weights: Tensor | None
) -> dict[int, ColumnMap]:
    """Each column's preferred map, unless a polynomial in another clearly predicts better.

    If there are rows to spare, backfitting takes the other columns' effects out of the labels, so
    that small gains show too.
    """
    chosen = {column: maps[0] for column, maps in candidates.items()}
    if labels is None or not candidates or len(x) < _LEAST_ROWS:
        return chosen
    roots = x.new_ones(len(x), 1) if weights is None else weights.sqrt()[:, None]
    residuals = _targets(labels) * roots

    def bases(column: int, maps: list[ColumnMap]) -> Tensor:
        return _polynomials(torch.stack([read(x[:, column]) for read in maps]), roots)

    def choose(column: int, targets: Tensor) -> Tensor:
        trials = bases(column, candidates[column])
        best = _best_trial(_held_out_errors(trials, targets))
        chosen[column] = candidates[column][best]
        return trials[best].clone()

    if x.shape[1] * _ROWS_PER_COLUMN > len(x):
        for column in candidates:
            choose(column, residuals)
        return chosen
    fitted = [bases(column, [chosen.get(column, ColumnMap())])[0] for column in range(x.shape[1])]
    effects = residuals.new_zeros(x.shape[1], _DEGREE + 1, residuals.shape[1])
    for is_choosing in (False, False, True, False, True):
        for column in range(x.shape[1]):
            residuals = residuals + fitted[column] @ effects[column]
            if is_choosing and column in candidates:
                fitted[column] = choose(column, residuals)
            effects[column] = fitted[column].T @ residuals
            residuals = residuals - fitted[column] @ effects[column]
    return chosen


def _polynomials(values: Tensor, roots: Tensor) -> Tensor:
    """`(trials, rows) -> (trials, rows, terms)`: orthonormal polynomials in weighted rows.

    Terms that the values cannot resolve are zero.
    """
    centred = values - values.mean(1, keepdim=True)
    centred = F.normalize(centred, torch.inf, 1, torch.finfo(values.dtype).tiny)
    powers = [roots.T.expand_as(values)]
    for _ in range(_DEGREE):
        powers.append(powers[-1] * centred)
    terms = torch.stack(powers, 1)
    squares, vectors = torch.linalg.eigh(terms @ terms.mT)
    factors = squares.rsqrt().where(squares > _RESOLUTION**2 * squares[:, -1:], 0)
    return ((vectors * factors[:, None]).mT @ terms).mT


def _held_out_errors(bases: Tensor, targets: Tensor) -> Tensor:
    """`(trials, rows)`: the size of each row's error in a least-squares fit to the other rows."""
    errors = (targets - bases @ (bases.mT @ targets)).square().sum(2).sqrt()
    return errors / (1 - bases.square().sum(2)).clamp(min=_LEAST_SPARE)


def _best_trial(errors: Tensor) -> int:
    """Of `(trials, rows)` errors, the lowest that is clearly below the first trial's, else 0."""
    # One wild error would add so much variance that the map which avoids it seemed no better.
    errors = errors.clamp(max=_WILD_ERROR)
    gains = errors[0] - errors
    clear = gains.mean(1) > _SIGNIFICANT * gains.std(1) / math.sqrt(errors.shape[1])
    clear &= gains.mean(1) > _LEAST_GAIN * errors[0].mean()
    return int(gains.mean(1).where(clear, 0).argmax())
