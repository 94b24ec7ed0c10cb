"""The formulas found so far for one set of points, and what every source of them shares."""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from kan_kernels.layers.library import SymbolicFunction
from kan_kernels.symbolic import tree as trees
from kan_kernels.symbolic.algebra import Rewriter, applied, template
from kan_kernels.symbolic.curves import fit_curves
from kan_kernels.symbolic.polish import Fit, Target, polish
from kan_kernels.symbolic.snapping import snap
from kan_kernels.symbolic.tree import Array, Tree

EXACT = 1e-12  # of the labels' spread
_SIZE_COST = 0.08  # in decades of the error: about what a term that only approximates buys


class OutOfTime(Exception):
    pass


class Rules:
    """The functions that formulas may use, and the clock."""

    def __init__(self, functions: list[SymbolicFunction], deadline: float) -> None:
        self.functions, self.deadline = functions, deadline
        parts = (part for function in functions for _, part in trees.walk(template(function)))
        self.calls = {part.label for part in parts if part.kind == "call"}
        if self.calls & {"sin", "cos"}:
            self.calls |= {"sin", "cos"}
        self.on_tick: Callable[[], None] = lambda: None

    def allows(self, tree: Tree) -> bool:
        return all(part.label in self.calls for _, part in trees.walk(tree) if part.kind == "call")

    def tick(self) -> None:
        self.on_tick()
        if time.monotonic() > self.deadline:
            raise OutOfTime


class Entry(NamedTuple):
    tree: Tree
    error: float  # root mean square, as a share of the labels' spread
    size: float
    skeleton: float
    simplified: bool = False


class Pool:
    """`goal` is the error below which nothing can be told apart."""

    def __init__(self, target: Target, rules: Rules, goal: float = EXACT) -> None:
        self.target, self.rules, self.goal = target, rules, goal
        self.rewriter = Rewriter(target.x, assume_positive=True)
        self.entries: dict[str, Entry] = {}
        self.expanded: dict[str, float] = {}
        self.reread_at = math.inf
        self.challenged: set[str] = set()
        self.turns = 0
        self.offer(trees.free(target.y.mean()))

    def cost(self, entry: Entry) -> float:
        return math.log10(max(entry.error, self.goal)) + _SIZE_COST * entry.size

    @property
    def best(self) -> Entry:
        return min(self.entries.values(), key=self.cost)

    @property
    def is_solved(self) -> bool:
        # Against a loose goal, a long formula may well be an approximation.
        best = self.best
        return best.error <= self.goal and (self.goal < 1e-9 or best.skeleton <= 6)

    def offer(self, tree: Tree, steps: int = 15) -> float:
        """Fit the tree's constants, keep it, and return its error."""
        if not self.rules.allows(tree) or len(trees.constants(tree)) > len(self.target.y) / 2:
            return math.inf
        entry = self._entry(polish(tree, self.target, steps, least_gain=0.02))
        if entry.error == math.inf:
            return math.inf
        # Simplifying is slow, so only a leap forward or a rival as short gets it at once.
        best = self.best if self.entries else entry
        is_rival = entry.error < 1.02 * best.error and entry.skeleton <= best.skeleton < 12
        if is_rival or entry.error < max(self.goal, 0.02 * best.error):
            entry = self.simplify(entry)
        self.keep(entry)
        return entry.error

    def keep(self, entry: Entry) -> None:
        key = trees.outline(entry.tree)
        if key not in self.entries or entry.error <= self.entries[key].error * 1.001:
            self.entries[key] = entry

    def simplify(self, entry: Entry) -> Entry:
        """Finish the fit, and drop the terms that do little."""
        floor = (self.goal * self.target.spread) ** 2
        fit = polish(self.rewriter.tidy(entry.tree), self.target, 30, least_gain=0.01)
        limit = max(1.1 * fit.error, floor)
        fit = snap(fit, self.target, lambda _: limit, self.rewriter, only_shape=True)
        return self._entry(fit)._replace(simplified=True)

    def _entry(self, fit: Fit) -> Entry:
        return Entry(
            fit.tree,
            math.sqrt(fit.error) / self.target.spread,
            trees.size(fit.tree),
            trees.skeleton_size(fit.tree),
        )

    def curves(
        self, argument: Tree, y: Array, count: int, weights: Array | None = None
    ) -> list[Tree]:
        """The library's best matches to y, as functions of the argument."""
        as_tensor = functools.partial(torch.tensor, dtype=torch.float64, device="cpu")
        x = trees.evaluate(argument, self.target.x)
        if not (np.isfinite(x).all() and np.isfinite(y).all()):
            return []
        twins = {"cos": "sin", "arccos": "arcsin", "sigmoid": "tanh"}
        names = {function.name for function in self.rules.functions}
        functions = [f for f in self.rules.functions if twins.get(f.name) not in names]
        curves = fit_curves(
            as_tensor(x), as_tensor(y), functions, None if weights is None else as_tensor(weights)
        )
        best = sorted(curves, key=lambda curve: curve.score())[:count]
        return [applied(curve.function, curve.affine, argument) for curve in best]
