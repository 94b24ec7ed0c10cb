"""The places in a formula where it can change, in the linear model around its constants."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np

from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.evaluation import evaluate
from kan_kernels.symbolic.expressions import Factor, Path, Sum, Term
from kan_kernels.symbolic.polish import Linearisation, Target, spectrum
from kan_kernels.symbolic.search.shapes import Cost

# How a curve g enters: as β·g, as α + β·g, or as a free power of g.
Mode = Literal["scaled", "affine", "power"]

_REMOVALS = 2  # terms to try without; one more for functions and brackets
_BRACKET_EXPONENTS = (1.0, -1.0, 0.5, -0.5, 2.0, -2.0)
_PROMISE = 1e-7  # the least share of the error that a linear model may promise to leave
_CAUTION = 0.05  # the share of a new term to start from, if all of it would leave a domain


class Site:
    """A place where a curve can be added, or can multiply or replace what is there.

    The weighted output should change from `present` to `wanted`, and a curve g makes it
    `reach · g`. `rows` are those of the Jacobian whose constants survive the change.
    """

    def __init__(
        self,
        around: "Neighbourhood",
        reach: Array,
        present: Array | None,
        rows: list[int],
        put: Callable[[Sum, Sum], Sum],
    ) -> None:
        self.around, self.reach, self.present, self.rows, self.put = (
            around,
            reach,
            present,
            rows,
            put,
        )
        self.wanted = around.misses if present is None else around.misses + present

    @property
    def is_usable(self) -> bool:
        effect = self.reach if self.present is None else self.present
        return bool(0 < effect @ effect < math.inf and self.reach @ self.reach < math.inf)

    @functools.cached_property
    def refit(self) -> tuple[Array, Array, Array]:
        """The axes that refitting reaches, their inverse, and each constant's effect on scale."""
        if self.present is None:
            return self.around.axes, self.around.inverse, np.zeros(len(self.rows))
        directions = self.around.jacobian[self.rows]
        shares = directions @ self.present / (self.present @ self.present)
        rest = directions - shares[:, None] * self.present
        is_scale = np.square(rest).sum(1) < 1e-20 * np.square(directions).sum(1)
        return *spectrum(np.where(is_scale[:, None], 0, rest)), shares

    @functools.cached_property
    def logarithmic(self) -> tuple[Array, Array] | None:
        """The reach and the wanted values for the logarithm of g, if what is there has one."""
        if self.present is None:
            return None
        there = self.present / self.reach
        if not (there.min() > 0 or there.max() < 0):
            return None
        # Where the site multiplies the whole formula, this is exact however large the misses are.
        ratios = self.wanted / self.present
        is_whole = np.allclose(self.present, self.around.output) and ratios.min() > 0
        change = self.present * np.log(ratios) if is_whole else self.around.misses
        return self.present, change + self.present * np.log(np.abs(there))

    def filled(self, curve: Sum, mode: Mode) -> Sum | None:
        """The formula with the curve in place, and constants from the linear model."""
        around, (axes, inverse, shares) = self.around, self.refit
        values, reach, wanted = evaluate(curve, around.target.points), self.reach, self.wanted
        if mode == "power":
            assert self.logarithmic is not None
            curve = curve if values[0] > 0 else ex.mul(ex.number(-1), curve)
            values, (reach, wanted) = np.log(np.abs(values)), self.logarithmic
        design = np.array([reach * values] if mode == "scaled" else [reach * values, reach])
        if not np.isfinite(design).all():
            return None
        own_axes, own_inverse = spectrum(design - (design @ axes.T) @ axes)
        weights = own_inverse @ (own_axes @ wanted)
        moves = inverse @ (axes @ (wanted - weights @ design))
        if mode == "power":
            scale = np.exp(weights[1]) * np.sign(self.reach @ reach)
            new = ex.mul(ex.number(scale), ex.power(curve, weights[0], free=True))
        else:
            new = ex.add(ex.mul(ex.number(weights[0]), curve), *map(ex.number, weights[1:]))
        # The other constants' moves can overshoot, so the start without them is tried too.
        options = []
        for share in (1.0, 0.0):
            parameters = around.program.start.copy()
            parameters[self.rows] += share * moves
            formula = ex.with_constants(around.formula, around.program.constants(parameters))
            options.append(
                self.put(formula, ex.mul(ex.number(float(np.exp(-share * shares @ moves))), new))
            )
        if self.present is None:
            options.append(self.put(around.formula, ex.mul(ex.number(_CAUTION), new)))
        return min(options, key=around.target.error)


class Neighbourhood:
    """One formula, linearised, and its sites."""

    def __init__(self, formula: Sum, target: Target) -> None:
        self.formula, self.target = formula, target
        linearisation = Linearisation(formula, target)
        self.program, self.jacobian = linearisation.program, linearisation.jacobian
        self.misses, (self.axes, self.inverse) = linearisation.misses, spectrum(self.jacobian)
        self.residuals = self.misses - (self.axes @ self.misses) @ self.axes
        self.output = target.y * target.weights - self.misses
        self.total = float(self.residuals @ self.residuals)

    def cost(self, ranking: Cost) -> Cost:
        """The ranking of mean squares, for the sums of squares that the linear model predicts."""
        rows, promise = len(self.misses), _PROMISE * float(self.misses @ self.misses)
        return Cost(ranking.price, ranking.noise * rows, ranking.floor * rows + promise)

    def rows_without(self, term: Path | None = None, factor: Path | None = None) -> list[int]:
        return [
            index
            for index, slot in enumerate(self.program.slots)
            if slot.path != term and (factor is None or slot.path[: len(factor)] != factor)
        ]

    def sites(self) -> Iterator[Site]:
        """Each sum can gain a term, and each term or whole formula a factor."""
        for path, node in self.program.sums.items():
            yield Site(self, node.influence, None, self.rows_without(), _changing(path, ex.add))
            if not path and len(node.terms) > 1:
                present = node.influence * node.value
                yield Site(self, present, present, self.rows_without(), _changing(path, ex.mul))
        for path, term in self.program.terms.items():
            if term.term.factors or len(path) > 1 or self.formula.is_number:
                present = term.influence * term.value
                yield Site(self, present, present, self.rows_without(path), _changing(path, ex.mul))

    def swaps(self) -> Iterator[tuple[Site, Sum]]:
        """Each function or power, and the whole formula, with the argument for a new function."""
        if not self.formula.is_number:
            root = self.program.root
            whole = Site(self, root.influence, root.influence * root.value, [], lambda _, new: new)
            yield whole, ex.without_constant(self.formula)
        for path, term in self.program.terms.items():
            for node in term.inners:

                def swap(old: Sum, new: Sum, place: int = node.path[-1]) -> Sum:
                    coefficient, factors, free = old.terms[0]
                    rest = Term(coefficient, factors[:place] + factors[place + 1 :], free)
                    return ex.mul(Sum((rest,)), new)

                rows, present = self.rows_without(path, node.path), node.influence * node.value
                site = Site(self, node.influence, present, rows, _changing(path, swap))
                yield site, ex.argument_of(node.factor)

    def other_exponents(self) -> Iterator[Sum]:
        """With another power of each bracket of two terms, and the same slope to first order.

        Under noise these fit alike, and the one whose constants are plainest is the likeliest.
        """
        for path, node in self.program.sums.items():
            parent = (
                self.program.terms[path[:-1]].term.factors[path[-1]] if path else Factor(node.part)
            )
            if len(node.terms) != 2 or parent.function is not None:
                continue
            small, large = sorted(node.terms, key=lambda term: np.abs(term.value).mean())
            lead = Sum((large.term,))
            ratio = ex.mul(Sum((small.term,)), ex.power(lead, -1))
            for exponent in {*_BRACKET_EXPONENTS} - {parent.exponent}:
                bracket = ex.add(ex.number(1), ex.mul(ex.number(parent.exponent / exponent), ratio))
                yield ex.replace(
                    self.formula, path, ex.mul(lead, ex.power(bracket, exponent / parent.exponent))
                )

    def removals(self) -> Iterator[Sum]:
        """Without the terms that matter least, and without each function or bracket."""
        weakest = sorted(
            (self.loss_without(term.influence * term.value, self.rows_without(None, path)), path)
            for path, term in self.program.terms.items()
            if len(self.program.sums[path[:-1]].terms) > 1
        )
        for _, path in weakest[:_REMOVALS]:
            yield ex.replace(self.formula, path, Sum(()))
        nodes = [(path, node) for path, term in self.program.terms.items() for node in term.inners]
        options = []
        for path, node in nodes:
            # Its best constant, and the best straight line of what is inside it.
            term, inner = self.program.terms[path].term, node.inner
            rest = Sum(
                (term._replace(factors=tuple(f for f in term.factors if f is not node.factor)),)
            )
            design = node.influence * np.array(
                [np.ones(len(self.misses)), inner.value + 0 * self.misses]
            )
            for count in (1, 2) if node.is_power or node.function else (1,):
                axes, inverse = spectrum(design[:count])
                weights = inverse @ (axes @ (wanted := node.influence * node.value))
                new = (
                    ex.line(weights[1], inner.part, weights[0])
                    if count > 1
                    else ex.number(weights[0])
                )
                loss = self.loss_without(
                    wanted - weights @ design[:count], self.rows_without(None, node.path)
                )
                options.append((loss, path, ex.mul(rest, new)))
        for _, path, new in sorted(options, key=lambda option: option[0])[: _REMOVALS + 1]:
            yield ex.replace(self.formula, path, new)

    def loss_without(self, effect: Array, rows: list[int]) -> float:
        axes = spectrum(self.jacobian[rows])[0]
        return float(effect @ effect - np.square(axes @ effect).sum())


def _changing(path: Path, change: Callable[[Sum, Sum], Sum]) -> Callable[[Sum, Sum], Sum]:
    def put(formula: Sum, new: Sum) -> Sum:
        part = dict(ex.sums(formula))[path[: len(path) // 2 * 2]]
        old = Sum((part.terms[path[-1]],)) if len(path) % 2 else part
        return ex.replace(formula, path, change(old, new))

    return put
