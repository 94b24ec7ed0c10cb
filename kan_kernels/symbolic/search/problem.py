"""One output's data, and what is known about its noise."""

import functools

import numpy as np

from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic.search.frames import far_origins
from kan_kernels.symbolic.search.noise import MisfitTest, Weighting, precision_of, weighting_from
from kan_kernels.symbolic.search.pool import Entry, Pool
from kan_kernels.symbolic.search.rules import Rules

# A law's error falls off a cliff once it is complete. A series gains a factor of some tens with
# each term, so its last term is never this much better than every shorter formula.
_CLIFF = 300.0


class Problem:
    """Rows in random order. `x` is `(columns, rows)`, and is measured from `origins`."""

    def __init__(self, x: Array, y: Array, sigma: Array | None, rules: Rules) -> None:
        self.origins, self.precision = far_origins(x), precision_of(x, y)
        self.x, self.y, self.rules = x - self.origins[:, None], y, rules
        self.weighting = Weighting("additive", np.ones(len(y)))
        self.noise: float | None = None  # the variance of the weighted noise, from error bars
        if sigma is not None:
            self.weighting = weighting_from("given", sigma)
            self.noise = float(sigma[0] * self.weighting.weights[0]) ** 2

    @functools.cached_property
    def misfit(self) -> MisfitTest:
        return MisfitTest(self.x)

    def stands_out(self, entry: Entry, pool: Pool) -> bool:
        """Whether every shorter formula of the pool is far worse."""
        error = max(entry.error, pool.cost.floor)
        shorter = (each for each in pool.front if each.length < entry.length)
        return all(each.error > _CLIFF**2 * error for each in shorter)
