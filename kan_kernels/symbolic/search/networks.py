"""Formulas read off small KANs: fit, prune, refine, and match each edge to a function."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kan_kernels.data.datasets import Split
from kan_kernels.layers.stack import KANStack
from kan_kernels.symbolic import tree as trees
from kan_kernels.symbolic.edges import edge_points, spline_edges
from kan_kernels.symbolic.reading import read_network
from kan_kernels.symbolic.search.curves import read_curve
from kan_kernels.symbolic.search.pool import Pool
from kan_kernels.symbolic.tree import Tree, free, mul, substitute, variable
from kan_kernels.workflow.fitting import fit, suits_marquardt
from kan_kernels.workflow.grids import refine
from kan_kernels.workflow.importance import importance
from kan_kernels.workflow.pruning import prune

_MOST_EDGES = 14  # to read


class Shape(NamedTuple):
    hidden: tuple[Any, ...]  # the levels after the inputs
    lamb: float = 0.0
    restarts: int | None = None
    separable: bool = False  # one product, of one factor for each input


ADDITIVE = Shape((1,))
SEPARABLE = Shape(([0, 1],), restarts=3, separable=True)
NESTED = Shape((1, 1), restarts=6)
PRODUCT = Shape(([0, 1],), 1e-4, 6)
TWO_NESTED = Shape((3, 1), 1e-3)
SUM_AND_PRODUCT = Shape(([1, 1], 1), 1e-3)
DEEP = Shape((4, 2, 1), 1e-3)


def unit_of(values: torch.Tensor) -> float:
    """A power of ten that brings the values near 1, unless they are near enough."""
    size = float(values.abs().median()) or float(values.abs().max())
    return 1.0 if 0.02 < size < 50 or not size else 10.0 ** round(math.log10(size))


class Trained(NamedTuple):
    model: KANStack
    error: float  # on held-out rows, as a share of the labels' spread


class Networks:
    """Trains networks of several shapes, and remembers the best on held-out rows."""

    def __init__(
        self,
        make: Callable[..., KANStack],
        train: Split,
        held_out: Split,
        x_units: list[float],
        y_unit: float,
    ) -> None:
        self.make, self.train, self.held_out = make, train, held_out
        self.x_units, self.y_unit = x_units, y_unit  # what the search divides the data by
        self.spread = float(train.y.std(correction=0)) or 1.0
        self.best: Trained | None = None

    def grow(self, shape: Shape, tick: Callable[[], None]) -> Trained | None:
        columns = self.train.x.shape[1]
        model = self.make([columns, *shape.hidden], 5, mult_arity=columns if shape.separable else 2)
        if shape.separable:
            model.blocks[0].mask.copy_(torch.eye(columns, dtype=torch.bool))
        if shape is not ADDITIVE and not suits_marquardt(model, len(self.train.x)):
            return None
        trained = self._fit(model, tick, lamb=shape.lamb, restarts=shape.restarts, steps=40)
        if self.best and trained.error > max(0.03, 3 * self.best.error):
            return trained
        if float(importance(model).features.max()) > 1e-3:
            model = prune(model, verbose=False)
        return self._fit(refine(model, 12), tick, steps=20)

    def finest(self, tick: Callable[[], None]) -> Trained:
        """The best network, on finer grids for as long as those help."""
        assert self.best is not None
        while True:
            before = self.best
            grid = 2 * before.model.blocks[0].splines.grid_size
            finer = refine(before.model, grid)
            if grid > 100 or not suits_marquardt(finer, len(self.train.x)):
                return before
            if self._fit(finer, tick, steps=10).error > 0.8 * before.error:
                return self.best

    def _fit(self, model: KANStack, tick: Callable[[], None], **options: Any) -> Trained:
        fit(model, self.train.x, self.train.y, callback=tick, progress=False, **options)
        misses = model.activations(self.held_out.x)[-1] - self.held_out.y
        trained = Trained(model, math.sqrt(misses.square().mean()) / self.spread)
        if self.best is None or trained.error < self.best.error:
            self.best = trained
        return trained


def read_formula(pool: Pool, networks: Networks, trained: Trained, effort: int) -> float:
    """Offer the network's formula, and return its error."""
    model = trained.model
    if model.sample is None or len(spline_edges(model)) > _MOST_EDGES:
        return math.inf
    x, scores = model.sample.x, importance(model).edges

    def read_spline(edge: tuple[int, int, int], source: Tree) -> Tree:
        inputs, outputs = (values.numpy() for values in edge_points(model, edge, x))
        if edge[0] > 0 and len(used := trees.columns(source)) == 1:
            # Two curves in a row can be bent against each other at will, so read them as one.
            source = variable(*used)
            inputs = x[:, source.label].numpy()
        score = max(float(scores[edge[0]][edge[1:]]), 1e-6)
        goal = min(0.05, max(2e-4, trained.error) / score)  # as close as the spline can be trusted
        unit = unit_of(torch.from_numpy(inputs))
        curve = read_curve(inputs / unit, outputs, pool.rules, goal, effort)
        return substitute(curve.tree, [mul(free(1 / unit), source)])

    columns = [mul(free(unit), variable(column)) for column, unit in enumerate(networks.x_units)]
    tree = read_network(model, read_spline)[0]
    return pool.offer(mul(free(1 / networks.y_unit), substitute(tree, columns)), steps=40)
