"""Whether a formula is the answer, and which of several is the best."""

import math
from typing import NamedTuple

import numpy as np

from kan_kernels.symbolic import tree as trees
from kan_kernels.symbolic.algebra import Rewriter, loosened
from kan_kernels.symbolic.polish import Target, polish
from kan_kernels.symbolic.search.pool import EXACT, Pool
from kan_kernels.symbolic.snapping import effective_noise, plainest, significance
from kan_kernels.symbolic.tree import Tree

_NEIGHBOUR_ROWS = 1500
_FINALISTS = 6


class Verdict(NamedTuple):
    tree: Tree
    size: float
    error: float  # on held-out rows, as a share of the labels' spread
    leaves_only_noise: bool


class Judge:
    def __init__(self, train: Target, held_out: Target) -> None:
        self.train, self.held_out = train, held_out
        self.rewriter = Rewriter(np.hstack([train.x, held_out.x]), assume_positive=True)
        rounding = (8 * np.finfo(float).eps) ** 2 * float(np.square(train.y).mean())
        self.exact = max(EXACT, 10 * math.sqrt(rounding) / train.spread)
        both = Target(np.hstack([held_out.x, train.x]), np.hstack([held_out.y, train.y]))
        self.distinct = both.rows(
            np.sort(np.unique(both.x, axis=1, return_index=True)[1])[:_NEIGHBOUR_ROWS]
        )
        x = self.distinct.x
        x = (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-300)
        distances = np.square(x).sum(0) - 2 * x.T @ x
        np.fill_diagonal(distances, math.inf)
        count = min(4, x.shape[1] - 1)
        self.neighbours = np.argpartition(distances, count, axis=1)[:, :count]
        self._verdicts: dict[Tree, Verdict] = {}

    def is_noise(self, tree: Tree) -> bool:
        """Whether the errors of neighbouring rows are unrelated. Signs make that robust."""
        signs = np.sign(self.distinct.y - trees.evaluate(tree, self.distinct.x))
        if not self.neighbours.size:
            return False
        agreement = np.mean(signs[:, None] * signs[self.neighbours]) - np.mean(signs) ** 2
        return bool(agreement < 4.5 / math.sqrt(self.neighbours.size))

    def verdict(self, tree: Tree) -> Verdict:
        """Refit on all the training rows, simplify, and measure on the others."""
        if tree not in self._verdicts:
            self._verdicts[tree] = self.measure(self._plainest(tree, self.train, self.rewriter))
        return self._verdicts[tree]

    def measure(self, tree: Tree) -> Verdict:
        error = math.sqrt(self.held_out.error(tree)) / self.train.spread
        if self.train.error(tree) == math.inf:
            error = math.inf
        settled = error <= self.exact or (error < math.inf and self.is_noise(tree))
        return Verdict(tree, trees.size(tree), error, settled)

    def ranking(self, pool: Pool, count: int = _FINALISTS) -> list[Verdict]:
        """The pool's most promising formulas, the best first."""
        front, lowest = [], math.inf
        for entry in sorted(pool.entries.values(), key=lambda entry: (entry.size, entry.error)):
            if entry.error < 0.97 * lowest and lowest > pool.goal:
                front.append(entry)
                lowest = entry.error
        chosen = sorted(front, key=pool.cost)[:count]
        return sorted((self.verdict(entry.tree) for entry in chosen), key=self.cost)

    def cost(self, verdict: Verdict) -> float:
        """An information criterion: twice the held-out negative log-likelihood, plus the size."""
        rows = min(len(self.held_out.y), 300)
        return 2 * rows * math.log(max(verdict.error, self.exact)) + 2 * verdict.size

    def in_units(self, verdict: Verdict, x_units: list[float], y_unit: float) -> Tree:
        """The formula for `y · y_unit` in `x · x_units`."""
        if y_unit == 1 and set(x_units) == {1}:
            return verdict.tree
        columns = [trees.mul(trees.free(1 / u), trees.variable(i)) for i, u in enumerate(x_units)]
        tree = trees.mul(trees.free(y_unit), trees.substitute(loosened(verdict.tree), columns))
        target = Target(self.train.x * np.array(x_units)[:, None], self.train.y * y_unit)
        rewriter = Rewriter(target.x, assume_positive=True)
        return self._plainest(rewriter.tidy(tree), target, rewriter)

    def _plainest(self, tree: Tree, target: Target, rewriter: Rewriter) -> Tree:
        fit = polish(tree, target, 30)
        if fit.error == math.inf:
            return tree
        floor = (0.1 * self.exact * target.spread) ** 2
        allowed = significance(target, floor, effective_noise(fit.tree, target))
        return plainest(fit, target, allowed, rewriter).tree
