"""Formulas `g(P / Q)`, for short sums of terms P and Q.

With `t = g⁻¹(y)` and Q scaled to contain 1, `t = P - t·(Q - 1)` is linear in every coefficient.
A beam search adds one term at a time.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kan_kernels.symbolic.search.pool import Pool
from kan_kernels.symbolic.search.terms import Terms, exponent_sets, monomial
from kan_kernels.symbolic.tree import (
    Array,
    Tree,
    add,
    call,
    exact,
    free,
    mul,
    power,
    size,
    skeleton_size,
    variable,
)

_ROWS = 96
_BEAM = 24
_CHILDREN = 10
_LONGEST_SUM = 16


class Outer(NamedTuple):
    inverse: Callable[[Array], Array]
    build: Callable[[Tree, float], Tree]  # of the ratio, and the labels' usual sign

    def inside(self, y: Array) -> Array | None:
        """The values that the ratio must take, unless they are undefined, huge or constant."""
        with np.errstate(all="ignore"):
            t = self.inverse(y)
        return t if (np.abs(t) < 1e50).all() and np.ptp(t) else None


PLAIN = Outer(lambda y: y, lambda t, _: t)
ROOT = Outer(np.square, lambda t, sign: mul(free(sign), power(t, 0.5)))
EXPONENTIAL = Outer(lambda y: np.log(np.abs(y)), lambda t, sign: mul(free(sign), call("exp", t)))
RARER = (
    Outer(np.exp, lambda t, _: call("log", t)),
    Outer(np.sin, lambda t, _: call("asin", t)),
    Outer(np.tan, lambda t, _: call("atan", t)),
    Outer(np.arctanh, lambda t, _: call("tanh", t)),
    Outer(lambda y: np.log(1 / y - 1), lambda t, _: power(add(exact(1), call("exp", t)), -1)),
    Outer(lambda y: np.log(1 / y + 1), lambda t, _: power(add(exact(-1), call("exp", t)), -1)),
)


def power_law(pool: Pool) -> None:
    """A product of powers with any exponents, from a linear fit of the logarithms."""
    x, y = pool.target
    columns = [column for column, row in enumerate(x) if (row != 0).all() and np.ptp(row) > 0]
    rows = y != 0
    if not columns or rows.sum() <= len(columns):
        return
    logs = np.vstack([np.log(np.abs(x[columns][:, rows])), np.ones(rows.sum())])
    *exponents, scale = np.linalg.lstsq(logs.T, np.log(np.abs(y[rows])), rcond=None)[0]
    factors = [
        power(variable(column), free(exponent) if x[column].min() > 0 else round(exponent))
        for column, exponent in zip(columns, exponents, strict=True)
    ]
    pool.offer(mul(free(np.sign(np.median(y)) * math.exp(min(scale, 300))), *factors))


def search_ratios(pool: Pool, terms: Terms, outer: Outer, divide: bool, depth: int) -> None:
    t = outer.inside(pool.target.y[:_ROWS])
    if t is None or not pool.rules.allows(outer.build(free(0), 1)):
        return
    relative = outer in (PLAIN, ROOT)
    found = sorted(_beam(pool, terms, t, divide, depth, relative), key=lambda option: option[0])
    exact_one = [ratio for cost, ratio in found[:1] if cost < -6.5]
    # A long ratio that is not exact is an approximation, which a short one leads to as well.
    short = [ratio for _, ratio in found if skeleton_size(ratio) <= 16]
    for ratio in dict.fromkeys([*exact_one, *short[:2], *sorted(short, key=size)[:2]]):
        _offer(pool, outer, ratio)


def search_long_sums(pool: Pool, terms: Terms, outer: Outer) -> None:
    """On exact data, adding far too many terms catches the right ones, and the rest drop out."""
    if (t := outer.inside(pool.target.y)) is None:
        return
    remainders, residual = terms.values.copy(), t.copy()
    chosen: list[int] = []
    while len(chosen) < min(len(t) // 2, len(remainders)) and residual.std() > 1e-12 * t.std():
        lengths = np.square(remainders).sum(1)
        gains = np.square(remainders @ residual) / (lengths + 1e-20) * (lengths > 1e-18)
        chosen.append(int(np.argmax(gains / 10 ** (0.05 * terms.sizes))))
        direction = remainders[chosen[-1]] / math.sqrt(lengths[chosen[-1]] + 1e-300)
        remainders -= np.outer(remainders @ direction, direction)
        residual -= (residual @ direction) * direction
    coefficients = np.linalg.lstsq(terms.values[chosen].T, t, rcond=None)[0]
    kept = np.abs(coefficients) > 1e-5 * t.std()
    if residual.std() < 1e-6 * t.std() and 0 < kept.sum() <= min(_LONGEST_SUM, len(t) // 8):
        total = _ratio(terms, np.array(chosen)[kept], coefficients[kept])
        _offer(pool, outer, total)


def search_rational(pool: Pool, outer: Outer) -> None:
    """On exact data, a ratio of polynomials is the one null vector of `P - t·Q`, at its degree."""
    x, y = pool.target
    if (t := outer.inside(y)) is None:
        return
    every = exponent_sets(x, range(1, 7), len(t) // 2)
    for degree in range(1, 7):
        exponents = [each for each in every if sum(p for _, p in each) <= degree]
        if len(exponents) == len(every) and len(x) > 1:
            return
        terms = Terms(list(map(monomial, exponents)), x)
        columns = np.vstack([terms.values, -terms.values * t / t.std()])
        _, strengths, axes = np.linalg.svd(columns.T / np.hypot(1, t / t.std())[:, None], False)
        if len(strengths) == len(columns) and strengths[-1] < 1e-4 * strengths[-2]:
            (used,) = np.nonzero(np.abs(axes[-1]) > 1e-5)
            if len(used) <= _LONGEST_SUM:
                above, below = _sides(terms, used, axes[-1][used])
                _offer(pool, outer, mul(free(t.std()), add(*above), power(add(*below), -1)))
            return


def _offer(pool: Pool, outer: Outer, inside: Tree) -> None:
    y = pool.target.y
    if outer is ROOT and y.min() < 0 < y.max():
        for tree in _signed_roots(pool, inside):
            pool.offer(tree)
    else:
        pool.offer(outer.build(inside, float(np.sign(np.median(y)))))


def _signed_roots(pool: Pool, square: Tree) -> Iterator[Tree]:
    """Labels of both signs are a root only with a variable's sign outside it."""
    x, y = pool.target
    for column, row in enumerate(x):
        agreement = np.mean(np.sign(row) * np.sign(y))
        if abs(agreement) > 0.95:
            inside = pool.rewriter.through_sympy(mul(square, power(variable(column), -2)))
            yield mul(free(np.sign(agreement)), variable(column), power(inside, 0.5))


def _beam(
    pool: Pool, terms: Terms, t: Array, divide: bool, depth: int, relative: bool
) -> Iterator[tuple[float, Tree]]:
    """The best ratio of each length, and its cost."""
    count, values = len(terms.trees), terms.values[:, : len(t)]
    typical = np.median(np.abs(t)) + 1e-3 * t.std()
    weights = 1 / np.hypot(t * relative, typical)  # small t counts too
    goal = t * weights
    columns = np.vstack([values * weights, values * goal] if divide else [values * weights])
    squares = np.square(columns).sum(1)
    sizes = np.tile(terms.sizes, 1 + divide)
    banned = np.zeros(len(columns), bool)
    banned[count:] = np.ptp(values, axis=1)[: len(columns) - count] == 0  # t = t says nothing
    handicap = 10 ** (0.03 * sizes)
    beam: list[tuple[int, ...]] = [()]
    for length in range(1, min(depth, len(t) // 4) + 1):
        pool.rules.tick()
        bases = np.linalg.qr(columns[np.array(beam, int)].transpose(0, 2, 1))[0]
        residuals = goal - (bases @ (goal @ bases)[..., None])[..., 0]
        overlaps = bases.transpose(0, 2, 1).reshape(-1, len(t)) @ columns.T
        lengths = squares - np.square(overlaps).reshape(len(beam), -1, len(columns)).sum(1)
        gains = np.square(residuals @ columns.T) / np.maximum(lengths, 1e-11 * squares + 1e-300)
        totals = np.square(residuals).sum(1, keepdims=True)
        left = np.maximum(totals - gains, 1e-13 * totals) * handicap
        left[:, banned] = math.inf
        # Numerator and denominator terms are ranked apart, as the latter always seem to fit well.
        width = _CHILDREN * (4 if length == 1 else 1)
        picks = [
            start
            + np.argpartition(left[:, start : start + count], min(width, count - 1))[:, :width]
            for start in range(0, len(columns), count)
        ]
        grown = {
            tuple(sorted({*old, int(new)}))
            for old, row in zip(beam, np.hstack(picks), strict=True)
            for new in row
        }
        chosen = np.array(sorted(each for each in grown if len(each) == length))
        if not len(chosen):
            return
        systems = columns[chosen]
        matrices = systems @ systems.transpose(0, 2, 1)
        matrices += 1e-15 * np.eye(length) * matrices + 1e-300 * np.eye(length)
        coefficients = np.linalg.solve(matrices, (systems @ goal)[..., None])[..., 0]
        below = 1 - ((coefficients * (chosen >= count))[:, None] @ values[chosen % count])[:, 0]
        with np.errstate(all="ignore"):
            misses = (goal - (coefficients[:, None] @ systems)[:, 0]) / below
            errors = np.sqrt(np.square(misses).mean(1))
            costs = np.nan_to_num(np.log10(errors + 1e-10), nan=9) + 0.015 * sizes[chosen].sum(1)
        order = np.argsort(costs, kind="stable")[: _BEAM * (2 if length == 1 else 1)]
        beam = [tuple(each) for each in chosen[order].tolist()]
        ratio = _ratio(terms, chosen[order[0]], coefficients[order[0]])
        error = errors[order[0]]
        yield float(np.log10(error + 1e-10)) + (0.01 if error < 1e-7 else 0.1) * size(ratio), ratio
        if error < max(1e-7, pool.goal):
            return


def _ratio(terms: Terms, chosen: Array, coefficients: Array) -> Tree:
    """From the coefficients of `t = P - t·(Q - 1)`."""
    above, below = _sides(terms, chosen, coefficients * np.where(chosen < len(terms.trees), 1, -1))
    return mul(add(*above), power(add(exact(1), *below), -1)) if below else add(*above)


def _sides(
    terms: Terms, chosen: NDArray[Any], coefficients: Array
) -> tuple[list[Tree], list[Tree]]:
    """The numerator's terms and the denominator's, whose indices go on from the numerator's."""
    sides: tuple[list[Tree], list[Tree]] = ([], [])
    for index, coefficient in zip(map(int, chosen), coefficients, strict=True):
        side, term = divmod(index, len(terms.trees))
        sides[side].append(mul(free(coefficient / terms.scales[term]), terms.trees[term]))
    return sides
