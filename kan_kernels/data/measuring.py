"""Choose each column's units, so that skewed, stray, sparse and constant values do no harm."""

from torch import Tensor

from kan_kernels.data.columns import SINGLE_ROUNDING, Columns, bulk
from kan_kernels.data.maps import ColumnMap, candidate_maps, choose_maps
from kan_kernels.data.sampling import bounded_rows
from kan_kernels.data.units import Units, Warp

_ROWS = 4096  # tell a column's shape well enough
_FEWEST_ROWS = 1024  # have to do in a wide table, so that measuring stays quick beside training
_MOST_VALUES = 1 << 20
_REACH = 3.0  # no training value is scaled to more than this many units from the centre
_MARGIN = 0.25  # of a sparse or compressed column's range: how far beyond it the limits lie
_CENTRING = 0.01  # of the spread: how far the centre may move for float32 to hold it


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
    rows = _sample(x)
    columns = Columns.of(x, rows)
    maps = [ColumnMap()] * x.shape[1]
    if compress:
        candidates = {
            column: found
            for column in (~columns.constant).nonzero()[:, 0].tolist()
            if len(found := candidate_maps(columns, column)) > 1
        }
        labels = None if labels is None else labels[rows].cpu()
        weights = None if weights is None else weights[rows].cpu()
        for column, chosen in choose_maps(candidates, columns.sample, labels, weights).items():
            maps[column] = chosen
    return _standardise(maps, columns)


def widen_units(units: Units, x: Tensor) -> Units:
    """The same map within its limits, which move out to take in all of x but stray values."""
    assert units.warp is not None
    shift, scale = units.shift.double().cpu(), units.scale.double().cpu()
    warp = Warp(*(field.cpu() for field in units.warp))
    columns = Columns.of(x, _sample(x))
    # A column that was constant gets its first scale when it takes another value.
    was_constant, reach = warp.low == warp.high, (columns.ends - shift).abs().amax(0)
    stays_constant = was_constant & columns.constant & (reach <= SINGLE_ROUNDING * scale)
    scale = (reach / _REACH).where(was_constant & ~stays_constant, scale)

    def unlimited(values: Tensor) -> Tensor:
        return warp.compress((values - shift) / scale)

    first, last = unlimited(columns.ends)
    beyond = ((first < warp.low) | (last > warp.high)) & ~stays_constant
    bulks = columns.ends.clone()
    for column in (beyond & ~warp.compressed).nonzero()[:, 0].tolist():
        if columns.is_crowded(column):
            bulks[:, column] = bulks.new_tensor(
                bulk(columns.distinct(column), columns.ordered[column])
            )
    first, last = unlimited(bulks)
    low = warp.low.minimum(first).where(beyond, warp.low)
    high = warp.high.maximum(last).where(beyond, warp.high)
    return Units(shift, scale, warp._replace(low=low, high=high))


def _sample(x: Tensor) -> Tensor:
    return bounded_rows(x, max(_FEWEST_ROWS, min(_ROWS, _MOST_VALUES // x.shape[1])))


def _standardise(maps: list[ColumnMap], columns: Columns) -> Units:
    """Centre and scale what the maps give, and set the limits."""
    sample, ends, constant = columns.sample.clone(), columns.ends.clone(), columns.constant
    for column, read in enumerate(maps):
        if read != ColumnMap():
            sample[:, column], ends[:, column] = read(sample[:, column]), read(ends[:, column])
    low, high, pivot, width = sample.new_tensor([(*each[:3], each.width or 0) for each in maps]).T
    compressed = width > 0
    centre = sample.mean(0)
    reach = (ends - centre).abs().amax(0)  # dividing by it first keeps the squares finite
    spread = reach * ((sample - centre) / reach).square().mean(0).sqrt().clamp(min=1 / _REACH)
    centre, spread = (
        ends.mean(0).where(constant, centre),
        spread.where(~constant, centre.abs().clamp(min=1)),
    )
    # A centre that float32 can hold spares such a model its float64 units.
    rounded = centre.float().double()
    centre = rounded.where(((rounded - centre).abs() < _CENTRING * spread) & ~constant, centre)

    limited, margin = columns.sparse | compressed, _MARGIN * (ends[1] - ends[0])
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
