"""Formulas read off small KANs: fit, prune, refine, and match each edge to a function."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from kan_kernels.data.datasets import Split
from kan_kernels.layers.stack import KANStack
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.conversion import applied
from kan_kernels.symbolic.curves import fit_curves
from kan_kernels.symbolic.edges import spline_edges
from kan_kernels.symbolic.expressions import Sum
from kan_kernels.symbolic.reading import read_network
from kan_kernels.symbolic.search.rules import OutOfTime, Rules
from kan_kernels.workflow.fitting import fit, suits_marquardt
from kan_kernels.workflow.grids import refine
from kan_kernels.workflow.importance import importance
from kan_kernels.workflow.pruning import prune

SOURCE = "KAN"
_ROWS = 800  # some for each weight of the largest shape
_HELD_OUT = 0.25  # of the rows, to compare networks on
_FIRST_GRID, _SECOND_GRID, _FINEST_GRID = 5, 12, 100
_FIRST_STEPS, _LATER_STEPS = 40, 15  # from a random start, and from a coarser grid's fit
_PROMISING = 0.03  # a coarse network with a larger relative error has the wrong shape
_WORTH_REFINING = 0.8  # the share of the error that a finer grid must get below
_MOST_EDGES = 14  # to read


class Shape(NamedTuple):
    hidden: tuple[int, ...]  # the widths after the inputs
    lamb: float = 0.0
    restarts: int | None = None


ADDITIVE = Shape((1,))
# What the local search is slow to reach: functions of sums of functions, the smallest first.
SHAPES = (ADDITIVE, Shape((1, 1), restarts=6), Shape((3, 1), 1e-3), Shape((4, 2, 1), 1e-3))


class Trained(NamedTuple):
    model: KANStack
    error: float  # on held-out rows, as a share of the labels' spread


class Networks:
    """Trains networks of several shapes, and remembers the best on held-out rows."""

    def __init__(self, make: Callable[..., KANStack], data: Split, rules: Rules) -> None:
        cut = math.ceil(_HELD_OUT * len(data.x))
        self.train, self.held_out = (
            data.rows(slice(-cut)).rows(slice(_ROWS)),
            data.rows(slice(-cut, None)),
        )
        self.make, self.rules, self.spread = make, rules, float(data.y.std(correction=0)) or 1.0
        self.best: Trained | None = None

    def grow(self, shape: Shape) -> Trained | None:
        """None if the shape has too many weights for the rows."""
        model = self.make([self.train.x.shape[1], *shape.hidden], _FIRST_GRID)
        if shape is not ADDITIVE and not suits_marquardt(model, len(self.train.x)):
            return None
        trained = self._fit(model, _FIRST_STEPS, shape.lamb, shape.restarts)
        if self.best and trained.error > max(_PROMISING, 3 * self.best.error):
            return trained
        if float(importance(model).features.max()) > 1e-3:  # or nothing would be left
            model = prune(model, verbose=False)
        return self._fit(refine(model, _SECOND_GRID), _LATER_STEPS)

    def fallback(self) -> Trained:
        """The best network, on finer grids for as long as those help and time allows."""
        if self.best is None:
            self.rules.usable_share = math.inf  # there must be a model, and this one is quick
            self.grow(ADDITIVE)
            self.rules.usable_share = 1.0
        with contextlib.suppress(OutOfTime):
            while (before := self.best) is not None:
                grid = 2 * before.model.blocks[0].splines.grid_size
                finer = refine(before.model, grid)
                if grid > _FINEST_GRID or not suits_marquardt(finer, len(self.train.x)):
                    break
                if self._fit(finer, _LATER_STEPS).error > _WORTH_REFINING * before.error:
                    break
        assert self.best is not None
        return self.best

    def _fit(
        self, model: KANStack, steps: int, lamb: float = 0.0, restarts: int | None = None
    ) -> Trained:
        x, y, tick = self.train.x, self.train.y, self.rules.tick
        fit(model, x, y, steps=steps, lamb=lamb, restarts=restarts, callback=tick, progress=False)
        misses = model.activations(self.held_out.x)[-1] - self.held_out.y
        trained = Trained(model, math.sqrt(misses.square().mean()) / self.spread)
        if self.best is None or trained.error < self.best.error:
            self.best = trained
        return trained

    def formula_of(self, shape: Shape) -> Sum | None:
        """Train this shape, and if it fits, give each edge its best function of the library."""
        trained = self.grow(shape)
        if trained is None or trained.error > _PROMISING:
            return None
        model = trained.model
        if len(spline_edges(model)) > _MOST_EDGES:
            return None

        nodes = model.activations(self.train.x)

        def read_spline(edge: tuple[int, int, int], source: Sum) -> Sum:
            level, i, j = edge
            inputs = nodes[level][:, i]
            outputs = model.blocks[level].edge_values(i, inputs)[:, j]
            if level > 0 and len(used := ex.columns(source)) == 1:
                # Two curves in a row can be bent against each other at will, so read them as one.
                (column,) = used
                source, inputs = ex.variable(column), self.train.x[:, column]
            (curves,) = fit_curves(inputs[None], outputs[None], self.rules.functions)
            if not curves:
                return ex.number(float(outputs.mean()))
            curve = min(curves, key=lambda each: each.score())
            return applied(curve.function, curve.affine.tolist(), source)

        with torch.no_grad():
            return read_network(model, read_spline)[0]
