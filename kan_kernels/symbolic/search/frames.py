"""The origins and units in which a search sees the data."""

import math
from typing import NamedTuple

import numpy as np

from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.expressions import Sum

# A column that lies this many half-ranges from zero, like years or latitudes, has powers that
# are all nearly parallel. It is always measured from an origin near its values.
FAR = 100
_MARGIN = 0.25  # of a column's range, between a new origin and its least value


class Frame(NamedTuple):
    """The search fits `y / y_unit` as a function of `(x - origins) / units`."""

    origins: Array
    units: Array
    y_unit: float

    def inputs(self, x: Array) -> Array:
        return (x - self.origins[:, None]) / self.units[:, None]

    def restored(self, formula: Sum) -> Sum:
        """The formula for y as a function of x."""
        variables = [
            ex.mul(ex.number(1 / unit), shifted(column, origin, free=True))
            for column, (origin, unit) in enumerate(zip(self.origins, self.units, strict=True))
        ]
        return ex.mul(ex.number(self.y_unit), ex.substitute(formula, variables))

    def adopted(self, formula: Sum) -> Sum:
        """The reverse of `restored`."""
        variables = [
            ex.mul(ex.number(unit), shifted(column, -origin / unit, free=True))
            for column, (origin, unit) in enumerate(zip(self.origins, self.units, strict=True))
        ]
        return ex.mul(ex.number(1 / self.y_unit), ex.substitute(formula, variables))


def shifted(column: int, origin: float, free: bool) -> Sum:
    plain = ex.variable(column)
    return ex.add(plain, ex.number(-origin, free)) if origin else plain


def frame_at(origins: Array, x: Array, y: Array) -> Frame:
    """With each column's typical size as its unit, so that a change of units changes nothing."""
    return Frame(origins, np.array(list(map(_typical, x - origins[:, None]))), _typical(y))


def _typical(values: Array) -> float:
    sizes = np.abs(values[values != 0])
    return float(np.exp(np.log(sizes).mean())) if len(sizes) else 1.0


def origins_below(x: Array) -> Array:
    """For each column, a point a little below its values, which moves along with any offset."""
    return x.min(1) - _MARGIN * np.ptp(x, axis=1)


def far_origins(x: Array) -> Array:
    """A round number below each column that lies far from zero, and 0 for the others."""
    origins = np.zeros(len(x))
    for column, (values, below) in enumerate(zip(x, origins_below(x), strict=True)):
        reach = np.ptp(values) / 2
        if 0 < FAR * reach < np.abs(values).min():
            digits = -math.floor(math.log10(reach))
            origins[column] = round(math.floor(below * 10.0**digits) / 10.0**digits, digits)
    return origins
