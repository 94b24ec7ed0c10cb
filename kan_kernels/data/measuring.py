"""Choose each column's units, so that skewed, stray, sparse and constant values do no harm."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.data.sampling import bounded_rows
from kan_kernels.data.units import Units, Warp

_ROWS = 4096  # tell a column's shape well enough
_REACH = 3.0  # no training value is scaled to more than this many units from the centre
_SPARSE = 0.75  # the share of rows with one value from which a column's range is a matter of luck
_MARGIN = 0.25  # of a sparse or compressed column's range: how far beyond it the limits lie
_STRAY_GAP = 3.0  # times the range of all nearer values: the gap that marks values as strays
# A column's skew is its range over that of the densest half of its distinct values: about 2 if it
# is uniform, 6 if normal and 12 if exponential.
_SKEWED = 20.0  # from here the labels may call for compression
_VERY_SKEWED = 100.0  # and from here they must speak against it
_LEAST_VALUES = 20  # distinct ones, to tell a heavy tail from a few levels
_SIGNIFICANT = 2.0  # standard errors by which a map must beat the preferred one
_LEAST_GAIN = 0.1  # and the share of the error that it must save
_RESOLUTION = 1e-4  # a polynomial could magnify finer detail than this, but training would not
_DEGREE = 4  # of the trial polynomials, which bend about as much as a coarse spline
_MOST_BACKFITTED = 200  # columns; wider tables leave their ordinary columns in the labels
_LEAST_SPARE = 1e-3  # bounds the held-out error of a row that alone fixes part of a polynomial


class _Map(NamedTuple):
    """`clamp(t, low, high)` of a column, for t = x or `asinh((x - pivot) / width)`."""

    low: float = -math.inf
    high: float = math.inf
    pivot: float = 0.0
    width: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        values = x if self.width is None else ((x - self.pivot) / self.width).asinh()
        return values.clamp(self.low, self.high)


def measure_units(
    x: Tensor, labels: Tensor | None = None, weights: Tensor | None = None, compress: bool = True
) -> Units:
    """Float64 units on the CPU that bring `(rows, columns)` values to about -3 to 3.

    Args:
        labels: `(rows, outputs)` values or `(rows,)` class numbers. They decide between the maps
            that would suit a skewed column.
        weights: how much each row counts in that decision.
        compress: whether heavy tails may be compressed, and stray values clamped.
    """
    rows, ends = _sample(x)
    sample = x[rows].double().cpu()
    constant = _is_constant(sample, ends, x.dtype)
    ordered = sample.T.contiguous().sort().values
    sparse = (ordered == ordered[:, len(sample) // 2, None]).double().mean(1) >= _SPARSE
    maps = [_Map()] * x.shape[1]
    if compress:
        candidates = {
            column: found
            for column in (~constant).nonzero()[:, 0].tolist()
            if len(found := _candidates(_distinct(ordered[column], ends[:, column]))) > 1
        }
        targets = None if labels is None else _targets(labels[rows].cpu())
        chosen = _choose(
            candidates, sample, targets, None if weights is None else weights[rows].cpu()
        )
        maps = [chosen.get(column, plain) for column, plain in enumerate(maps)]
    return _standardise(maps, sample, ends, sparse, constant)


def widen_units(units: Units, x: Tensor) -> Units:
    """The same map within its limits, which move out to take in all of x but stray values."""
    assert units.warp is not None
    shift, scale = (field.double().cpu() for field in units[:2])
    warp = Warp(*(field.cpu() for field in units.warp))
    rows, ends = _sample(x)
    sample = x[rows].double().cpu()
    # A column that was constant has had no scale so far.
    still_constant = _is_constant(
        sample, torch.stack([ends[0].minimum(shift), ends[1].maximum(shift)]), x.dtype
    )
    was_constant = warp.low == warp.high
    scale = ((ends - shift).abs().amax(0) / _REACH).where(was_constant & ~still_constant, scale)
    values, ends = (warp.compress((each - shift) / scale) for each in (sample, ends))
    low, high = warp.low.clone(), warp.high.clone()
    beyond = ((ends[0] < low) | (ends[1] > high)) & ~(was_constant & still_constant)
    for column in beyond.nonzero()[:, 0].tolist():
        distinct = _distinct(values[:, column].sort().values, ends[:, column])
        first, last = _bulk(distinct)
        # Rows that a limit has always held back stay there, unless they are the bulk by now.
        low[column] = min(float(low[column]), first)
        high[column] = max(float(high[column]), last)
    return Units(shift, scale, warp._replace(low=low, high=high))


def _sample(x: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of some rows, and `(2, columns)`: the least and greatest values of all."""
    return bounded_rows(x, _ROWS), torch.stack(x.aminmax(dim=0)).double().cpu()


def _distinct(ordered: Tensor, ends: Tensor) -> Tensor:
    return torch.cat([ends[:1], ordered, ends[1:]]).unique_consecutive()


def _is_constant(sample: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """Which columns vary by no more than the rounding of a short calculation could explain."""
    span, size = ends[1] - ends[0], ends.abs().amax(0)
    single, double = (torch.finfo(each).eps for each in (torch.float32, torch.float64))
    # Values that float32 can hold were probably computed in it, whatever their dtype is now.
    rounding = size * torch.where((sample.float() == sample).all(0), 8 * single, 1024 * double)
    rounding = rounding.maximum(size * torch.finfo(dtype).eps)
    counts = (sample == sample.round()).all(0) & (size < 1 / torch.finfo(dtype).eps)
    # What is left of `a - a` has only a few binary digits, where tiny measurements have many.
    steps = sample / (size.log2().floor() - 6).exp2()
    residue = (size < 8 * single) & (steps == steps.round()).all(0)
    return (span == 0) | residue | ((span <= rounding) & ~counts)


def _densest_half(distinct: Tensor) -> tuple[int, int]:
    """The first and last index of the shortest run that holds half of the sorted values."""
    count = max(1, len(distinct) // 2)
    first = int((distinct[count:] - distinct[:-count]).argmin())
    return first, first + count


def _skew(distinct: Tensor) -> float:
    first, last = _densest_half(distinct)
    return float((distinct[-1] - distinct[0]) / (distinct[last] - distinct[first]))


def _bulk(distinct: Tensor) -> tuple[float, float]:
    """The range of the sorted values that no wide gap parts from the densest half."""
    if len(distinct) < 3:
        return float(distinct[0]), float(distinct[-1])
    first, last = _densest_half(distinct)
    gaps, places = distinct.diff(), torch.arange(len(distinct) - 1)
    above = (places >= last) & (gaps > _STRAY_GAP * (distinct[:-1] - distinct[first]))
    below = (places < first) & (gaps > _STRAY_GAP * (distinct[last] - distinct[1:]))
    low = distinct[1:][below][-1] if below.any() else distinct[0]
    high = distinct[:-1][above][0] if above.any() else distinct[-1]
    return float(low), float(high)


def _fenced(free: _Map, distinct: Tensor) -> _Map:
    """The map with strays held one bulk's width away, where a spline can still tell them apart."""
    values = free(distinct).unique_consecutive()
    low, high = _bulk(values)
    width = high - low
    return free._replace(
        low=low - width if values[0] < low else -math.inf,
        high=high + width if values[-1] > high else math.inf,
    )


def _candidates(distinct: Tensor) -> list[_Map]:
    """The maps that may suit a column with these sorted values, the preferred one first."""
    if len(distinct) < 3 or (skew := _skew(distinct)) < _SKEWED:
        return [_Map()]
    maps = [_Map()]
    if len(distinct) >= _LEAST_VALUES:
        first, last = _densest_half(distinct)
        low, high, step = float(distinct[0]), float(distinct[-1]), 1 + len(distinct) // 100
        maps += [
            _Map(
                pivot=float(distinct[(first + last) // 2]),
                width=float(distinct[last] - distinct[first]),
            ),
            _Map(pivot=low, width=float(distinct[step]) - low),
            _Map(pivot=high, width=high - float(distinct[-1 - step])),
        ]
        if low >= 0 or high <= 0:  # the logarithm, which many laws are smooth in
            maps.append(_Map(width=float(distinct.abs()[distinct != 0].min()) / 4))
    plain, *compressing = (_fenced(each, distinct) for each in maps)

    def unevenness(candidate: _Map) -> float:
        return _skew(candidate(distinct).unique_consecutive())

    compressing.sort(key=unevenness)
    if unevenness(plain) < _SKEWED:  # strays were the only trouble
        ranked = [plain, _Map(), *compressing]
    elif skew < _VERY_SKEWED:
        ranked = [_Map(), *compressing]
    else:
        ranked = [*compressing, plain, _Map()]
    return list(dict.fromkeys(ranked))


def _targets(labels: Tensor) -> Tensor:
    """`(rows, outputs)` of unit spread."""
    targets = (labels if labels.dim() > 1 else torch.nn.functional.one_hot(labels)).double()
    spread = targets.std(0, correction=0)
    return (targets - targets.mean(0)) / spread.where(spread > 0, 1)


def _choose(
    candidates: dict[int, list[_Map]], x: Tensor, targets: Tensor | None, weights: Tensor | None
) -> dict[int, _Map]:
    """Each column's preferred map, unless a polynomial in another clearly predicts better.

    Backfitting takes the other columns' effects out of the labels, so that small gains show.
    """
    chosen = {column: maps[0] for column, maps in candidates.items()}
    if targets is None or not candidates or len(x) < _LEAST_VALUES:
        return chosen
    roots = x.new_ones(len(x), 1) if weights is None else weights.sqrt()[:, None]
    columns = range(x.shape[1]) if x.shape[1] <= _MOST_BACKFITTED else list(candidates)
    bases = {column: _basis(chosen.get(column, _Map())(x[:, column]), roots) for column in columns}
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
    powers = roots * centred[:, None] ** torch.arange(_DEGREE + 1)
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


def _standardise(
    maps: list[_Map], sample: Tensor, ends: Tensor, sparse: Tensor, constant: Tensor
) -> Units:
    """Centre and scale what the maps give, and set the limits."""
    sample, ends = sample.clone(), ends.clone()
    for column, read in enumerate(maps):
        if read != _Map():
            sample[:, column], ends[:, column] = read(sample[:, column]), read(ends[:, column])
    low, high, pivot, width = sample.new_tensor([(*each[:3], each.width or 0) for each in maps]).T
    compressed = width > 0
    centre = sample.mean(0)
    spread = sample.std(0, correction=0).maximum((ends - centre).abs().amax(0) / _REACH)
    centre, spread = (
        ends.mean(0).where(constant, centre),
        spread.where(~constant, centre.abs().clamp(min=1)),
    )
    # A centre that float32 can hold spares such a model its float64 units.
    rounded = centre.float().double()
    centre = rounded.where(((rounded - centre).abs() < 0.01 * spread) & ~constant, centre)

    limited, margin = sparse | compressed, _MARGIN * (ends[1] - ends[0])
    low = (low.maximum(ends[0] - margin).where(limited, low) - centre) / spread
    high = (high.minimum(ends[1] + margin).where(limited, high) - centre) / spread
    low, high = low.where(~constant, 0), high.where(~constant, 0)
    if not (low.isfinite() | high.isfinite()).any():
        return Units(centre, spread)
    warp = Warp(
        compressed,
        (1 / spread).where(compressed, 1),
        (-centre / spread).where(compressed, 0),
        low,
        high,
    )
    return Units(pivot.where(compressed, centre), width.where(compressed, spread), warp)
