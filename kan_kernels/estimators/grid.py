"""Knots at each input's quantiles, and the shapes that curves on them are made of.

A curve is straight between knots, so it never leaves the range of its values at them. That is why
neither skew nor a stray value can make it swing.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from kan_kernels.estimators.columns import Array

_INTERVALS = 24  # of a curve, unless the table is very long or very wide
_MOST_INTERVALS = 64
_LEAST_INTERVALS = 4
_INTERVALS_IN_ALL = 800  # over all inputs; a step's cost grows with it
_ROUNDING = 1e-13  # an input that varies by less than this share of its size is constant
_LEAST_SPREAD = 0.1  # of the range, so that a nearly constant input does not become a huge one
_MARGIN = 0.02  # of the range: the width of the end intervals, whose slope goes on outside
_WAVE_DECAY = 0.75  # wave m has the size m ** -0.75, so smooth curves come first
_SCORE_SIZE = 0.7  # gives the normal score the spread of the first wave


class Grid:
    """Every input has the same number of knots; those that it does not need lie in its margin.

    Attributes:
        shift, scale: `(inputs,)`. Knots are in units of `(x - shift) / scale`.
        knots: `(inputs, knots)`, from the lower margin to the upper.
        curved: the inputs with more than two values, apart from indicators.
        straight: the other inputs that vary.
        counts: `(curved,)`: how many knots, from the second on, lie on the data.
        columns: `(inputs,)`: the table's column that each input comes from.
    """

    def __init__(self, x: Array, is_indicator: NDArray[np.bool_], columns: NDArray[np.intp]):
        low, high = x.min(0), x.max(0)
        varies = high - low > _ROUNDING * np.maximum(np.abs(low), np.abs(high))
        has_middle = ((low < x) & (x < high)).any(0)
        is_curved = varies & has_middle & ~is_indicator
        self.curved, self.straight = np.flatnonzero(is_curved), np.flatnonzero(varies & ~is_curved)
        self.columns = columns

        self.shift, span = np.median(x, axis=0), np.where(varies, high - low, 1)
        spread = np.maximum(((x - self.shift) / span).std(0), _LEAST_SPREAD)
        self.scale = span * np.where(is_curved, spread, 0.5)
        values = self.normalise(x)
        self.mean = values.mean(0)
        self.low = values.min(0) - 0.5 * ~varies
        self.high = values.max(0) + 0.5 * ~varies

        wanted = np.clip(np.sqrt(len(x)) // 2, _INTERVALS, _MOST_INTERVALS)
        affordable = max(_LEAST_INTERVALS, _INTERVALS_IN_ALL // max(1, len(self.curved)))
        self.intervals = int(min(wanted, affordable)) if len(self.curved) else 1
        margin = _MARGIN * (self.high - self.low)
        self.knots = np.linspace(self.low - margin, self.high + margin, self.intervals + 3, axis=1)
        self._ranks = np.zeros((len(self.curved), self.intervals + 3))
        self.counts = np.zeros(len(self.curved), np.intp)
        for place, index in enumerate(self.curved):
            knots, ranks = _quantiles(values[:, index], self.intervals)
            spare = self.intervals + 2 - len(knots)
            beyond = knots[-1] + margin[index] * np.arange(1, spare + 1) / spare
            self.knots[index, 1:] = np.concatenate([knots, beyond])
            self._ranks[place] = np.pad(ranks, (1, spare), "edge")
            self.counts[place] = len(knots)

    def normalise(self, x: Array) -> Array:
        return (x - self.shift) / self.scale

    def lines(self, x: Array) -> Array:
        """`(rows, inputs)`: each input, centred and scaled."""
        return self.normalise(x) - self.mean

    @property
    def lines_at_knots(self) -> Array:
        return self.knots - self.mean[:, None]

    def positions(self, x: Array) -> Array:
        """`(rows, curved)`: each value's place among its knots, as a fractional index."""
        values, indices = self.normalise(x), np.arange(self.knots.shape[1])
        positions = np.empty((len(x), len(self.curved)))
        for place, index in enumerate(self.curved):
            positions[:, place] = np.interp(values[:, index], self.knots[index], indices)
        return positions

    def waves(self, count: int) -> Array:
        """`(curved, knots, count)`: functions of each input's rank, flat beyond the data.

        The first is the rank's normal score, which is the logarithm of a log-normal input. The
        others are cosines.
        """
        orders = np.arange(count)
        waves = np.cos(np.pi * self._ranks[..., None] * orders) * orders.clip(min=1) ** -_WAVE_DECAY
        waves[..., :1] = _SCORE_SIZE * ndtri(self._ranks[..., None])
        return waves * (orders < self.counts[:, None])[:, None]


def interpolate(shapes: Array, positions: Array) -> Array:
    """`(curved, knots, count)` shapes at `(rows, curved)` positions: `(rows, curved, count)`."""
    below = np.minimum(positions.astype(np.intp), shapes.shape[1] - 2)
    share, inputs = (positions - below)[..., None], np.arange(len(shapes))
    return shapes[inputs, below] * (1 - share) + shapes[inputs, below + 1] * share


def _quantiles(values: Array, intervals: int) -> tuple[Array, Array]:
    """At most `intervals + 1` of the distinct values, and their ranks between 0 and 1."""
    distinct, counts = np.unique(values, return_counts=True)
    masses = np.sqrt(counts)  # a very common value, such as 0, must leave knots for the others
    ranks = masses.cumsum() - masses / 2
    ranks /= masses.sum()
    if len(distinct) <= intervals + 1:
        return distinct, ranks
    even = np.linspace(0, 1, intervals + 1)
    wanted = (even + np.sin(np.pi / 2 * even) ** 2) / 2  # closer in the tails, where values spread
    wanted = ranks[0] + wanted * (ranks[-1] - ranks[0])
    chosen = np.unique(np.interp(wanted, ranks, np.arange(len(ranks))).round().astype(np.intp))
    return distinct[chosen], ranks[chosen]
