"""The axis that suits a column's values."""

from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from kan_kernels.plots.canvas import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_DISCRETE_VALUES = 5  # between so few, a curve would show what no row has tested
_BULK = (0.1, 0.9)  # the quantiles between which the bulk of the distinct values lies
_CRAMPED = 0.28  # of the axis; a normal sample's bulk takes about 0.4, and an exponential's 0.3
_WORTHWHILE = 1.5  # how much more room a bent axis must give the bulk


class Axis(NamedTuple):
    """From `low` to `high`. "asinh" is linear within `width` of 0, and logarithmic beyond."""

    low: float
    high: float
    scale: Literal["linear", "log", "asinh"] = "linear"
    width: float = 1.0

    def position(self, values: Array) -> Array:
        """Where values lie along the axis, in units of no meaning."""
        if self.scale == "linear":
            return values
        return np.log(values) if self.scale == "log" else np.arcsinh(values / self.width)

    def spread(self, count: int) -> Array:
        """Values that look evenly spaced."""
        if self.scale == "asinh":
            first, last = self.position(np.array([self.low, self.high]))
            positions = np.linspace(first, last, count)
            return (self.width * np.sinh(positions)).clip(self.low, self.high)
        return (np.geomspace if self.scale == "log" else np.linspace)(self.low, self.high, count)

    def apply(self, axes: "Axes") -> None:
        """Give the horizontal axis this scale, with plain numbers at its ticks."""
        from matplotlib import ticker

        if self.scale == "linear":
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
            return
        options = {"linear_width": self.width} if self.scale == "asinh" else {}
        axes.set_xscale(self.scale, **options)
        axes.xaxis.set_major_locator(ticker.FixedLocator(self._ticks()))
        axes.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: short(value, 1)))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())

    def _ticks(self) -> list[float]:
        """Round numbers, the roundest first, wherever they keep a sixth of the axis apart."""
        top = np.ceil(np.log10(max(-self.low, self.high)))
        bottom = np.floor(np.log10(self.low if self.scale == "log" else self.width))
        powers = 10.0 ** np.arange(bottom, top + 1)
        sizes = np.concatenate([[0], powers, 5 * powers, 2 * powers])
        room = np.ptp(self.position(np.array([self.low, self.high]))) / 6
        ticks: list[float] = []
        for value in np.stack([sizes, -sizes], 1).ravel():
            if self.low <= value <= self.high:
                gaps = np.abs(self.position(np.array(ticks)) - self.position(value))
                ticks += [float(value)] * bool((gaps >= room).all())
        return sorted(ticks)


def axis_for(values: Array) -> Axis:
    """Linear, unless a long tail would crowd most of these finite values into a corner."""
    distinct = np.unique(values)
    linear = Axis(float(distinct[0]), float(distinct[-1]))
    if is_discrete(distinct):
        return linear
    if linear.low > 0:
        bent = linear._replace(scale="log")
    else:
        width = np.quantile(np.abs(distinct[distinct != 0]), _BULK[0])
        bent = linear._replace(scale="asinh", width=float(width))

    def bulk_share(axis: Axis) -> float:
        positions = axis.position(distinct)
        return float(np.ptp(np.quantile(positions, _BULK)) / (np.ptp(positions) or 1))

    plain = bulk_share(linear)
    return bent if plain < _CRAMPED and bulk_share(bent) > _WORTHWHILE * plain else linear


def is_discrete(distinct: Array) -> bool:
    """Whether a column with these distinct values is better drawn as points than as a curve."""
    return len(distinct) <= _MOST_DISCRETE_VALUES


def scale_labels(low: float, high: float) -> tuple[str, str]:
    """The two ends of a range, with enough digits to tell them apart."""
    span = high - low
    if not span > 1e-12 * abs(high):
        return f"{low:.3g}", ""
    digits = 2 + max(0, int(np.log10(max(abs(low), abs(high)) / span) + 0.7))
    first, last = ("0" if abs(end) < 0.005 * span else short(end, digits) for end in (low, high))
    return first, last


def short(value: float, digits: int) -> str:
    """A number to so many significant digits, in few characters."""
    rounded = float(f"{value:.{digits}g}")
    plain = f"{rounded:.{max(digits, 5)}g}"
    return plain.replace("e+0", "e").replace("e-0", "e-").replace("e+", "e").replace("-", "−")
