"""Ways to even out a skewed column or one with strays, and the labels' choice among them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.data.columns import SKEWED, Columns, bulk, densest_half, skew

_VERY_SKEWED = 100.0  # below this the labels must call for compression, and above it against
_SHARPER = 6  # from so many widths on, asinh is a logarithm to within a percent
_LEAST_ROWS = 20  # for the labels to say anything about a map
_SIGNIFICANT = 2.0  # standard errors by which a map must beat the preferred one
_LEAST_GAIN = 0.1  # and the share of the error that it must save
_DEGREE = 4  # of the trial polynomials, which bend about as much as a coarse spline
_RESOLUTION = 1e-4  # a polynomial could magnify finer detail than this, but training would not
_MOST_BACKFITTED = 200  # columns; wider tables leave their ordinary columns in the labels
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
    if unevenness(plain) < SKEWED:  # strays were the only trouble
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
        maps.append(ColumnMap(width=min(abs(value) for value in values if value) / _SHARPER))
    return maps


def _targets(labels: Tensor) -> Tensor:
    """`(rows, outputs)` of unit spread."""
    targets = (labels if labels.dim() > 1 else torch.nn.functional.one_hot(labels)).double()
    spread = targets.std(0, correction=0)
    return (targets - targets.mean(0)) / spread.where(spread > 0, 1)


def choose_maps(
    candidates: dict[int, list[ColumnMap]], x: Tensor, labels: Tensor | None, weights: Tensor | None
) -> dict[int, ColumnMap]:
    """Each column's preferred map, unless a polynomial in another clearly predicts better.

    Backfitting takes the other columns' effects out of the labels, so that small gains show.
    """
    chosen = {column: maps[0] for column, maps in candidates.items()}
    if labels is None or not candidates or len(x) < _LEAST_ROWS:
        return chosen
    targets = _targets(labels)
    roots = x.new_ones(len(x), 1) if weights is None else weights.sqrt()[:, None]
    columns = range(x.shape[1]) if x.shape[1] <= _MOST_BACKFITTED else list(candidates)
    bases = {
        column: _basis(chosen.get(column, ColumnMap())(x[:, column]), roots) for column in columns
    }
    effects = {
        column: basis.new_zeros(basis.shape[1], targets.shape[1]) for column, basis in bases.items()
    }
    residuals = targets * roots
    for is_choosing in (False, False, True, False, True):
        for column in columns:
            residuals = residuals + bases[column] @ effects[column]
            if is_choosing and column in candidates:
                trials = [_basis(each(x[:, column]), roots) for each in candidates[column]]
                best = _best_trial(torch.stack([_held_out_errors(t, residuals) for t in trials]))
                chosen[column], bases[column] = candidates[column][best], trials[best]
            effects[column] = bases[column].T @ residuals
            residuals = residuals - bases[column] @ effects[column]
    return chosen


def _basis(values: Tensor, roots: Tensor) -> Tensor:
    """Orthonormal columns that span the polynomials in these values, under the rows' weights."""
    centred = values - values.mean()
    centred = centred / centred.abs().max().clamp(min=torch.finfo(values.dtype).tiny)
    powers = roots * centred[:, None] ** torch.arange(_DEGREE + 1, device=values.device)
    vectors, sizes, _ = torch.linalg.svd(powers, full_matrices=False)
    return vectors[:, sizes > _RESOLUTION * sizes[0]]


def _held_out_errors(basis: Tensor, targets: Tensor) -> Tensor:
    """The size of each row's error in a least-squares fit to the other rows."""
    errors = (targets - basis @ (basis.T @ targets)).norm(dim=1)
    return errors / (1 - basis.square().sum(1)).clamp(min=_LEAST_SPARE)


def _best_trial(errors: Tensor) -> int:
    """Of `(trials, rows)` errors, the lowest that is clearly below the first trial's, else 0."""
    gains = errors[0] - errors
    clear = gains.mean(1) > _SIGNIFICANT * gains.std(1) / math.sqrt(errors.shape[1])
    clear &= gains.mean(1) > _LEAST_GAIN * errors[0].mean()
    return int(gains.mean(1).where(clear, 0).argmax())
