"""The shapes that a table's columns have: constant, sparse, skewed, or with stray values."""

from typing import NamedTuple

import torch
from torch import Tensor

_SKEWED = 6.0  # `skew` is about 2 for uniform values, 5 for normal and 7 to 12 for exponential ones
# The relative errors that a short calculation leaves in each precision.
SINGLE_ROUNDING = 8 * torch.finfo(torch.float32).eps
_DOUBLE_ROUNDING = 1024 * torch.finfo(torch.float64).eps
_RESIDUE_DIGITS = 6  # binary ones: rounding errors are small multiples of one power of two
_SPARSE = 0.75  # the share of rows with one value from which a column's range is a matter of luck
_LEAST_CROWD = 10  # rows; a sparse column's few near-zeros are not worth resolving
_STRAY_GAP = 3.0  # times the range of all nearer values: the gap that marks values as strays
_MOST_STRAYS = 0.05  # of the rows on each side, beside those that share one code such as 9999


class Columns(NamedTuple):
    """What a sample tells about each column, in float64 on the CPU."""

    sample: Tensor  # (rows, columns)
    ordered: Tensor  # (columns, rows), each sorted
    ends: Tensor  # (2, columns): the least and greatest values of all rows
    rounding: Tensor  # the relative error that a short calculation may have left in the values
    constant: Tensor  # up to that error
    sparse: Tensor

    @classmethod
    def of(cls, x: Tensor, rows: Tensor) -> "Columns":
        sample, ends = x[rows].double().cpu(), torch.stack(x.aminmax(dim=0)).double().cpu()
        span, size, eps = ends[1] - ends[0], ends.abs().amax(0), torch.finfo(x.dtype).eps
        # Values that float32 can hold were probably computed in it, whatever their dtype is now.
        is_single = (sample.float() == sample).all(0)
        rounding = (
            size.new_tensor(SINGLE_ROUNDING).where(is_single, _DOUBLE_ROUNDING).clamp(min=eps)
        )
        are_counts = (sample == sample.round()).all(0) & (size < 2 / eps)
        rounding = rounding.where(~are_counts, 0)
        # What is left of `a - a` has only a few binary digits, where tiny measurements have many.
        steps = sample / (size.log2().floor() - _RESIDUE_DIGITS).exp2()
        is_residue = (size < SINGLE_ROUNDING) & (steps == steps.round()).all(0)
        ordered = sample.T.contiguous().sort().values
        median = ordered[:, len(sample) // 2]
        usual = (sample - median).abs() <= rounding * median.abs()
        sparse = usual.double().mean(0) >= _SPARSE
        return cls(sample, ordered, ends, rounding, is_residue | (span <= rounding * size), sparse)

    def distinct(self, column: int) -> Tensor:
        """The column's values in order, without those that repeat one up to rounding."""
        values = torch.cat([self.ends[:1, column], self.ordered[column], self.ends[1:, column]])
        tolerance = self.rounding[column] * values.abs()
        apart = values.diff(prepend=values[:1] - torch.inf) > tolerance
        # A long run of close values is real variation, so it keeps one at every few tolerances.
        starts = torch.arange(len(values), device=values.device).where(apart, 0).cummax(0).values
        steps = ((values - values[starts]) / (2 * tolerance[starts])).nan_to_num(0).floor()
        return values[apart | (steps.diff(prepend=steps[:1]) > 0)]

    def is_crowded(self, column: int) -> bool:
        """Whether many values lie in a small part of the column's range, where they would blur."""
        distinct, values = self.distinct(column), self.ordered[column]
        if len(distinct) < 3 or skew(distinct) < _SKEWED:
            return False
        first, last = densest_half(distinct)
        unusual = values[values != values[len(values) // 2]]
        crowd = ((unusual >= distinct[first]) & (unusual <= distinct[last])).sum()
        return not self.sparse[column] or int(crowd) >= _LEAST_CROWD


def densest_half(distinct: Tensor) -> tuple[int, int]:
    """The first and last index of the shortest run that holds half of the sorted values."""
    count = max(1, len(distinct) // 2)
    first = int((distinct[count:] - distinct[:-count]).argmin())
    return first, first + count


def skew(distinct: Tensor) -> float:
    """The range of the sorted values, over that of their densest half."""
    first, last = densest_half(distinct)
    return float((distinct[-1] - distinct[0]) / (distinct[last] - distinct[first]))


def bulk(distinct: Tensor, ordered: Tensor) -> tuple[float, float]:
    """The range of a column without its strays: few values that a wide gap parts from the rest.

    Both arguments are sorted, and `ordered` has a value for each row.
    """
    return -_bulk_end(-distinct.flip(0), -ordered.flip(0)), _bulk_end(distinct, ordered)


def _bulk_end(distinct: Tensor, ordered: Tensor) -> float:
    first, last = densest_half(distinct)
    nearer = distinct[last:-1]
    for end in nearer[distinct[last + 1 :] - nearer > _STRAY_GAP * (nearer - distinct[first])]:
        counts = ordered[ordered > end].unique_consecutive(return_counts=True)[1]
        if len(counts) < 2 or counts.sum() - counts.max() <= _MOST_STRAYS * len(ordered):
            return float(end)
    return float(distinct[-1])
