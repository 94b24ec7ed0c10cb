"""Stocks of simple terms, with their values on the data."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from kan_kernels.symbolic import tree as trees
from kan_kernels.symbolic.search.pool import Rules
from kan_kernels.symbolic.tree import Array, Tree, call, exact, mul, power, variable

Exponents = tuple[tuple[int, float], ...]  # (column, exponent) pairs


class Terms:
    """Those of the trees that are finite on x. `values` has rows of unit mean square."""

    def __init__(self, candidates: Sequence[Tree], x: Array) -> None:
        values = np.array([trees.evaluate(tree, x) for tree in candidates])
        with np.errstate(all="ignore"):
            squares = np.square(values)
            scales = np.sqrt(squares.mean(1))
            # A term that one row dominates would only fit that row.
            usable = (scales > 1e-100) & (squares.max(1) < 0.95 * squares.sum(1))
        self.trees = [tree for tree, kept in zip(candidates, usable, strict=True) if kept]
        self.scales = scales[usable]
        self.values: Array = values[usable] / self.scales[:, None]
        self.sizes = np.array([trees.size(tree) for tree in self.trees])


def monomial(exponents: Exponents) -> Tree:
    return mul(*(power(variable(column), exponent) for column, exponent in exponents))


def exponent_sets(x: Array, powers: Sequence[float], most: int) -> list[Exponents]:
    """Up to `most` products of powers of the columns, the simplest first."""
    choices = [
        [p for p in powers if (p % 1 == 0 or row.min() >= 0) and (p > 0 or (row != 0).all())]
        if row.max() > row.min()
        else []
        for row in x
    ]

    def cost(exponent: float) -> int:
        return int(abs(exponent)) if exponent % 1 == 0 else 2

    def costing(total: int, first: int) -> Iterator[Exponents]:
        if total == 0:
            yield ()
            return
        for column in range(first, len(x)):
            for exponent in choices[column]:
                if cost(exponent) <= total:
                    for rest in costing(total - cost(exponent), column + 1):
                        yield ((column, exponent), *rest)

    every = itertools.chain.from_iterable(costing(total, 0) for total in range(9))
    return list(itertools.islice(every, most))


def algebraic_terms(x: Array, rules: Rules, with_functions: bool) -> Terms:
    """Monomials; or fewer of those, and their products with a plain function of one variable."""
    if not with_functions:
        powers = (1, -1, 2, -2, 3, -3, 4, *((5, 6, -4) if len(x) < 3 else ()))
        return Terms(list(map(monomial, exponent_sets(x, powers, 1500))), x)
    plain = list(map(monomial, exponent_sets(x, (1, -1, 2, -2, 0.5, -0.5, 3), 700)))
    factors = []
    for column in map(variable, range(len(x))):
        factors += [call(name, column) for name in ("sin", "cos", "exp", "log")]
        factors += [call("exp", mul(exact(-1), column)), power(call("sin", column), 2)]
        factors += [call("exp", mul(exact(-1), power(column, 2)))]
        factors += [call(name, mul(trees.free(np.pi), column)) for name in ("sin", "cos")]
    factors = list(filter(rules.allows, factors))
    products = (mul(term, factor) for term in plain for factor in factors)
    pairs = itertools.starmap(mul, itertools.combinations(factors, 2))
    angles = [
        call(name, angle)
        for first, second in itertools.islice(itertools.combinations(range(len(x)), 2), 10)
        for angle in _pairings(variable(first), variable(second))[:3]
        for name in ("sin", "cos")
    ]
    waves = (mul(term, angle) for term in plain for angle in filter(rules.allows, angles))
    parts = zip((products, pairs, waves), (3600, 700, 1800), strict=True)
    return Terms(
        [*plain, *(term for part, most in parts for term in itertools.islice(part, most))], x
    )


def _pairings(first: Tree, second: Tree) -> list[Tree]:
    sums = [trees.add(first, second), trees.add(first, mul(exact(-1), second))]
    return [mul(first, second), *sums, mul(first, power(second, -1)), mul(second, power(first, -1))]


def small_stocks(x: Array, rules: Rules) -> Iterator[Terms]:
    """Polynomials; then low powers of either sign, with each variable's plain functions."""
    yield Terms(list(map(monomial, exponent_sets(x, range(1, 9), 200))), x)
    names = ("log", "sin", "cos", "exp")
    calls = (call(name, variable(column)) for column in range(len(x)) for name in names)
    plain = map(monomial, exponent_sets(x, (1, -1, 2, -2), 330))
    yield Terms([*plain, *filter(rules.allows, calls)], x)


def shaped_terms(x: Array, rules: Rules) -> Terms:
    """Monomials, and waves, decays and bumps at several scales. Their constants are free."""
    candidates = list(map(monomial, exponent_sets(x, (1, -1, 2, -2, 0.5, 3, 4), 400)))
    columns = [variable(column) for column, row in enumerate(x) if row.max() > row.min()]
    arguments = [*columns, *(power(column, 2) for column in columns)]
    for first, second in itertools.islice(itertools.combinations(columns, 2), 10):
        arguments += _pairings(first, second)
    if len(columns) == 1:
        arguments += [power(columns[0], exponent) for exponent in (-1, 0.5, 3)]
        arguments += [call(name, columns[0]) for name in ("log", "exp", "sin", "cos")]
    for index, argument in enumerate(arguments[:60]):
        values = trees.evaluate(argument, x)
        if np.isfinite(values).all() and values.max() > values.min():
            candidates += _shapes(argument, values, detailed=index < len(columns))
    return Terms(list(filter(rules.allows, candidates)), x)


def _shapes(argument: Tree, values: Array, detailed: bool) -> Iterator[Tree]:
    low, high = values.min(), values.max()
    centre, reach = (high + low) / 2, (high - low) / 2

    def scaled(factor: float, origin: float = centre) -> Tree:
        return trees.line(factor / reach, argument, -origin * factor / reach)

    for turn in np.arange(1.2, 26 if detailed else 13, 0.9 if detailed else 1.2):
        yield from (call(name, scaled(turn)) for name in ("sin", "cos"))
    for rate in (-4, -1.5, 1.5, 4):
        yield call("exp", mul(trees.free(rate / reach), argument))
    yield call("log", argument)
    yield call("log", scaled(1, low - 0.3 * reach))
    yield power(scaled(1, low - 0.3 * reach), -1)
    if detailed:
        for origin, rate in itertools.product(np.linspace(low, high, 7), (2, 6)):
            yield call("exp", mul(exact(-1), power(scaled(rate, origin), 2)))
            yield call("tanh", scaled(rate, origin))
            yield power(trees.add(exact(1), power(scaled(rate, origin), 2)), -1)
        yield from (call("Abs", scaled(1, origin)) for origin in np.linspace(low, high, 9)[1:-1])
