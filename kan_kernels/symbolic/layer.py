"""One layer of a network while its edges become symbolic."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kan_kernels.data.sampling import bounded_rows
from kan_kernels.layers.library import SymbolicFunction
from kan_kernels.layers.stack import KANStack, UndefinedEdge, check_defined
from kan_kernels.symbolic.curves import Curve, Range, fit_curves
from kan_kernels.workflow.marquardt.problem import working_copy

Edge = tuple[int, int]  # its source and its target

_EDGES_AT_ONCE = 16  # their curves share each call of torch, and still fit in the cache
_FLAT = 1e-7  # an edge that varies by less than this share of its sum is float32's rounding
_LEAST_SIZE = 1e-6  # of a sum's gain: the size that a sum of zeros counts as having
_TIE = 0.05  # of a score: closer ones count as equal, and the library's order decides
_ROWS_IN_A_BIN, _MOST_BINS = 15, 64  # of the test for what a spline has missed
_MISSED = 0.2  # the share of the model's error that an edge must be able to remove
_NOISE_SHARE = 0.9  # of the best curve's misfit to the labels, which is put down to other causes
# Inputs that lie so many spreads from 0 leave float32 too few digits, if they cause this error.
_FAR_SHIFT, _VISIBLE_ERROR = 1e4, 1e-3


class _PartialResiduals(NamedTuple):
    """What to add to an edge to meet the labels, if the rest of the model stays as it is."""

    values: Tensor  # (rows,)
    weights: Tensor  # (rows,): the square of the edge's influence on the outputs
    share: float  # of the model's squared error, which a finer curve on this edge could remove


class SymbolicLayer:
    """Ranks functions for a layer's edges, and fixes each edge at most once.

    The layer's inputs and sums on the rows x are kept, so that an edge costs only a pass through
    the later layers.
    """

    @torch.no_grad()
    def __init__(self, stack: KANStack, level: int, x: Tensor) -> None:
        self.stack, self.level, self.x = stack, level, x
        self.inputs = stack.activations(x)[level]
        self.original, *self.later = working_copy(stack.blocks[level:])
        self._set_sums(self.original.sums(self.inputs.double()))
        kept, self.labels = stack.sample, None
        if kept and kept.y is not None and not kept.classes and torch.equal(kept.x.to(x), x):
            self.labels = kept.y.to(self.sums).reshape(len(x), -1)

    def spline_edges(self) -> list[Edge]:
        """Where one spline misses much, the others have bent to make up for it, so it is first."""

        def missed(edge: Edge) -> float:
            residuals = self._partial_residuals(*edge)
            return residuals.share if residuals else 0

        edges = [(source, target) for source, target in self.original.mask.nonzero().tolist()]
        return sorted(edges, key=missed, reverse=True)

    def ranked(
        self,
        edges: list[Edge],
        functions: list[SymbolicFunction],
        a_range: Range,
        b_range: Range,
        weight_simple: float,
    ) -> Iterator[list[Curve]]:
        """Each edge's curves, the best first. They allow for the edges fixed in the meantime."""
        if not 0 <= weight_simple < 1:
            raise ValueError(f"weight_simple must be at least 0 and below 1, got {weight_simple!r}")
        simplicity = weight_simple / (1 - weight_simple) / 4  # 1 at the default
        fit = functools.partial(fit_curves, functions=functions, a_range=a_range, b_range=b_range)
        for start in range(0, len(edges), _EDGES_AT_ONCE):
            batch = edges[start : start + _EDGES_AT_ONCE]
            x, y = torch.stack([self._points(*edge) for edge in batch], 1)
            for edge, own in zip(batch, fit(x, y), strict=True):
                curves, noise = self._closer_to_labels(*edge, fit) or (own, 0.0)
                if not curves:
                    names = ", ".join(function.name for function in functions)
                    raise UndefinedEdge(
                        f"none of {names} is defined on all the inputs of edge {self.level, *edge}"
                    )
                scores = np.array([curve.score(simplicity, noise) for curve in curves])
                yield [curves[n] for n in ((scores - scores.min()) // _TIE).argsort(kind="stable")]

    def _points(self, source: int, target: int) -> Tensor:
        """`(2, rows)`: the edge's inputs and its values, on a bounded number of rows."""
        inputs, values = self.inputs[:, source].double(), self._edge(source, target)
        if not values.isfinite().all():
            raise UndefinedEdge(
                f"edge {self.level, source, target} is NaN or infinite on some of this data"
            )
        size = self.sums[:, target].std(correction=0) + values.abs().max()
        size += _LEAST_SIZE * self.original.gain[target].abs()
        if values.std(correction=0) <= _FLAT * size:  # what a penalty or rounding has left
            values = values.mean().expand_as(values)
        return torch.stack([inputs, values])[:, bounded_rows(inputs[:, None])]

    def _closer_to_labels(
        self, source: int, target: int, fit: Callable[..., list[list[Curve]]]
    ) -> tuple[list[Curve], float] | None:
        """Curves through the partial residuals and their noise, if one clearly beats the spline."""
        if (residuals := self._partial_residuals(source, target)) is None:
            return None
        wanted, weights = self._edge(source, target) + residuals.values, residuals.weights
        (curves,) = fit(self.inputs[None, :, source], wanted[None], weights=weights[None])
        least = min((curve.misfit for curve in curves), default=math.inf)
        total = (wanted - wanted @ weights / weights.sum()).square() @ weights
        gain = residuals.values.square() @ weights - least * total
        return (curves, _NOISE_SHARE * least) if gain > _MISSED * self._error() else None

    @torch.no_grad()
    def fix(self, source: int, target: int, function: SymbolicFunction, affine: Tensor) -> None:
        """All or nothing: this edge, and every symbolic one after it, must stay defined."""
        block, inputs = self.stack.blocks[self.level], self.inputs[:, source]
        values = _curve(function, affine.to(block.splines.coefficients), inputs)
        if self.stack.dtype == torch.float32:
            self._check_precision(source, target, function, affine, values)
        sums = self.sums.clone()
        sums[:, target] += values - self._edge(source, target)
        edges, old_affine, mask = block.symbolic.edges, block.symbolic.affine, block.mask.clone()
        block.set_edge(source, target, (function, affine))
        try:
            if not sums.isfinite().all() or any(each.symbolic.edges for each in self.later):
                check_defined(self.stack, self.x)
        except BaseException:
            block.symbolic.edges, block.symbolic.affine = edges, old_affine
            block.mask.copy_(mask)
            raise
        self._set_sums(sums)

    def _check_precision(
        self, source: int, target: int, function: SymbolicFunction, affine: Tensor, values: Tensor
    ) -> None:
        """The four numbers are in the data's units, where an offset can use up their digits."""
        inputs = self.inputs[:, source].double()
        wanted = _curve(function, affine, inputs)
        is_shifted = inputs.abs().min() > _FAR_SHIFT * inputs.std(correction=0)
        error = (values - wanted).abs().mean()
        if is_shifted and error > _VISIBLE_ERROR * wanted.std(correction=0) > 0:
            raise ValueError(
                f"float32 cannot hold {function.name} on edge {(self.level, source, target)}, "
                "whose inputs vary little for their size: use model.double()"
            )

    def _edge(self, source: int, target: int) -> Tensor:
        return self.original.edge_values(source, self.inputs[:, source])[:, target]

    def _set_sums(self, sums: Tensor) -> None:
        self.sums = sums
        self._known_outputs: dict[int | None, Tensor] = {}

    @torch.no_grad()
    def _outputs(self, nudged: int | None = None) -> Tensor:
        """The network's `(rows, outputs)`, as it is or with one sum raised by its `_nudge`."""
        if nudged not in self._known_outputs:
            sums = self.sums.clone()
            if nudged is not None:
                sums[:, nudged] += self._nudge(nudged)
            values = self.original.nodes(sums)
            for block in self.later:
                values = block(values)
            self._known_outputs[nudged] = values
        return self._known_outputs[nudged]

    def _nudge(self, target: int) -> Tensor:
        return _FLAT * self.sums[:, target].abs().max()

    def _error(self) -> Tensor:
        assert self.labels is not None
        return (self.labels - self._outputs()).square().sum()

    def _partial_residuals(self, source: int, target: int) -> _PartialResiduals | None:
        """None unless the rows have labels, and the spline is too coarse to follow them."""
        if self.labels is None:
            return None
        influence = (self._outputs(target) - self._outputs()) / self._nudge(target)
        weights = influence.square().sum(1)
        pulls = (influence * (self.labels - self._outputs())).sum(1)
        bins = min(len(pulls) // _ROWS_IN_A_BIN, _MOST_BINS)
        places = self.inputs[:, source].argsort().argsort() * bins // len(pulls)
        removable = places.bincount(pulls).square() / places.bincount(weights)
        if not (share := float(removable.nansum() / self._error())) > _MISSED:
            return None
        weights = weights + _FLAT * weights.mean()
        return _PartialResiduals(pulls / weights, weights, share)


def _curve(function: SymbolicFunction, affine: Tensor, x: Tensor) -> Tensor:
    a, b, c, d = affine.to(x.device)[:, None]
    return c * function.apply(a * x + b) + d
