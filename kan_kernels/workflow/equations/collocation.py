"""Which points a solve trains on, and which it holds out."""

import torch
from torch import Tensor

from kan_kernels.workflow.equations.terms import Batch, Term

_HELD_OUT_ROWS = 2000  # for an equation; a layer of 1% of the domain still gets twenty
# So many fixed points can spare some. A condition's or a measurement's are fewer, and each matters.
_LEAST_EQUATION_ROWS, _LEAST_CONDITION_ROWS = 20, 64
_MOST_END_POINTS = 2  # of an interval; a term on so few fixed points is a condition
_CONDITION_SHARE = 0.25  # of an equation's rows: a boundary has one dimension less
_LEAST_ROWS = 32  # for any term that draws its points
_RECHECK_DRAWS = 5  # times the held-out points, which may have missed a thin layer
_CANDIDATES = 2  # fresh points that are tried, for each one in the batch
_KEPT_SHARE = 0.7  # of a batch, so that points can gather over many draws
_EVEN_SHARE = 0.5  # against the mean residual: each candidate's chance whatever its own residual


class Collocation:
    """One term's points. `is_equation` tells whether no other term has higher derivatives."""

    def __init__(self, term: Term, is_equation: bool, generator: torch.Generator) -> None:
        self.term, self.generator = term, generator
        self.share = 1.0 if is_equation else _CONDITION_SHARE
        self.pool: Batch | None = None  # the fixed points that may be trained on
        self.held_out: Batch | None
        if term.fixed is None:
            self.held_out = term.draw(int(self.share * _HELD_OUT_ROWS))
        else:
            least = _LEAST_EQUATION_ROWS if is_equation else _LEAST_CONDITION_ROWS
            self.pool, self.held_out = term.split(least, generator)
        self.batch = self.pool or term.draw(_LEAST_ROWS)

    @property
    def judged(self) -> Batch:
        """The held-out points, or the training points of a term that cannot spare any."""
        return self.held_out or self.batch

    @property
    def may_be_measurements(self) -> bool:
        return self.share < 1 and self.pool is not None and self.pool.size > _MOST_END_POINTS

    def fresh_residuals(self) -> Tensor:
        """At many more points than are held out, if the term can draw them."""
        if self.pool is not None:
            return self._residuals(self.judged)
        return self._residuals(self.term.draw(_RECHECK_DRAWS * self.judged.size))

    def resample(self, count: int, weights: Tensor, leverages: Tensor | None) -> None:
        """Choose `count` points: old ones that the fit relies on, and new ones that it misses.

        `weights` balances the components, and `leverages` has one entry for each old point.
        """
        count = max(count, _LEAST_ROWS)
        if self.pool is not None:
            self.batch = self.pool
            if count < self.pool.size:
                chosen = self._choose(self._priorities(self.pool, weights), count)
                self.batch = self.pool.subset(chosen, is_fixed=True)
            return
        kept = self.batch.points[:0]
        if leverages is not None:
            number = min(self.batch.size, int(_KEPT_SHARE * count))
            kept = self.batch.points[self._choose(leverages.square(), number)]
        fresh = self.term.draw(_CANDIDATES * count)
        chosen = self._choose(self._priorities(fresh, weights), count - len(kept))
        self.batch = Batch(torch.cat([kept, fresh.points[chosen]]))

    def _residuals(self, batch: Batch) -> Tensor:
        """Drawn points go in parts, since the graph of a derivative takes much memory."""
        parts = [batch] if self.pool else map(Batch, batch.points.split(_HELD_OUT_ROWS))
        return torch.cat([self.term(part).detach() for part in parts])

    def _priorities(self, batch: Batch, weights: Tensor) -> Tensor:
        sizes = (self._residuals(batch) * weights).norm(dim=1)
        return sizes + _EVEN_SHARE * sizes.nan_to_num(0, 0).mean()

    def _choose(self, priorities: Tensor, count: int) -> Tensor:
        """Draw without replacement, by a race of exponential clocks. NaN comes last."""
        clocks = torch.empty(len(priorities), device="cpu").exponential_(generator=self.generator)
        return (priorities.nan_to_num(-1, -1) / clocks.to(priorities)).topk(count).indices
