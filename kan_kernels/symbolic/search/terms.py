"""Stocks of simple terms, with their values on the data."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.evaluation import Points, evaluate
from kan_kernels.symbolic.expressions import Factor, Sum
from kan_kernels.symbolic.search.rules import Rules
from kan_kernels.symbolic.sizes import size

Product = tuple[Factor, ...]

_HIGHEST_DEGREE = 8  # of a stock's products; their number runs out first with several columns
_MOST_PAIRS = 36  # of columns to take differences of: every pair among nine
_ANGLE_PAIRS = 10  # of columns to take waves of: every pair among five
_ALIKE = 10  # columns whose spreads are within this factor may well share a unit
# How many terms of each kind a stock takes, the simplest first. Time grows in proportion, and at
# these counts a beam search takes about as long as a turn of the local search.
_POWERS, _PLAIN, _WITH_FUNCTION, _WITH_ANGLE = 1500, 700, 3600, 2000
_CORRECTIONS, _FEW, _FEW_PRODUCTS, _LOGARITHMS = 900, 300, 250, 50
_POLYNOMIAL, _SHORT_SUM = 200, 330  # a long sum must catch the right ones within half the rows
_DOMINANT = 0.95  # a term with this share of its squares in one row would only fit that row


class Terms:
    """Those of the products that are finite at the points. `values` has unit mean squares."""

    def __init__(self, products: Iterable[Product], points: Points) -> None:
        products = list(dict.fromkeys(products))
        factors = list(dict.fromkeys(factor for each in products for factor in each))
        places = {factor: index + 1 for index, factor in enumerate(factors)}  # 0 pads the rows
        index = np.zeros((len(products), max(map(len, products), default=0) or 1), int)
        for row, each in zip(index, products, strict=True):
            row[: len(each)] = [places[factor] for factor in each]
        alone = [ex.product(), *map(ex.product, factors)]
        table = np.array([evaluate(each, points) for each in alone])
        with np.errstate(all="ignore"):
            values = table[index[:, 0]]
            for column in index.T[1:]:
                values *= table[column]
            squares = np.einsum("ij,ij->i", values, values)
            largest = np.maximum(values.max(1, initial=0), -values.min(1, initial=0))
            usable = (squares > 1e-200) & (largest**2 < _DOMINANT * squares) & (squares < 1e200)
        self.products = [each for each, kept in zip(products, usable, strict=True) if kept]
        self.scales = np.sqrt(squares[usable] / table.shape[1])
        self.values: Array = values[usable] / self.scales[:, None]
        self.sizes = np.array(list(map(size, alone)))[index[usable]].sum(1)

    def __len__(self) -> int:
        return len(self.products)

    def term(self, index: int, coefficient: float = 1.0) -> Sum:
        """The formula of `coefficient · values[index]`."""
        return ex.mul(
            ex.number(coefficient / self.scales[index]), ex.product(*self.products[index])
        )


class Stocks:
    """Makes stocks of the `columns`. Their `units` give terms like sin(x) and x - y a meaning."""

    def __init__(self, points: Points, columns: Sequence[int], units: Array, rules: Rules) -> None:
        self.points, self.units, self.rules = points, units, rules
        self.columns = [column for column in columns if np.ptp(points.x[column])]

    def monomials(self, powers: Sequence[float], most: int) -> list[Product]:
        """Up to `most` products of powers of the columns, the simplest first."""
        choices = [
            [
                (Factor(column, float(p)), int(abs(p)) if p % 1 == 0 else 2)
                for p in powers
                if (p % 1 == 0 or row.min() >= 0) and (p > 0 or row.all())
            ]
            for column in self.columns
            for row in [self.points.x[column]]
        ]

        def of_degree(total: int, first: int) -> Iterator[Product]:
            if total == 0:
                yield ()
                return
            for place in range(first, len(choices)):
                for factor, degree in choices[place]:
                    if degree <= total:
                        yield from (
                            (factor, *rest) for rest in of_degree(total - degree, place + 1)
                        )

        every = (each for total in range(_HIGHEST_DEGREE + 1) for each in of_degree(total, 0))
        return list(itertools.islice(every, most))

    def in_units(self, column: int, scale: float = 1.0) -> Sum:
        return ex.mul(ex.number(scale * self.units[column], False), ex.variable(column))

    def calls(self, names: Sequence[str], arguments: Iterable[Sum]) -> list[Product]:
        names = [name for name in names if name in self.rules.calls]
        return [ex.call(name, each).terms[0].factors for each in arguments for name in names]

    def pairs(self) -> list[tuple[int, int]]:
        return list(itertools.islice(itertools.combinations(self.columns, 2), _MOST_PAIRS))

    def differences(self, sign: float = -1.0) -> list[Sum]:
        """Of each pair in their own units if those are alike, and else in their spreads."""
        found = []
        for first, second in self.pairs():
            ratio = self.points.x[first].std() / self.points.x[second].std()
            in_units = self.units[second] / self.units[first]
            weight = in_units if 1 / _ALIKE < in_units / ratio < _ALIKE else ratio
            other = ex.mul(ex.number(sign * weight, False), ex.variable(second))
            found.append(ex.add(ex.variable(first), other))
        return found

    def gaps(self) -> list[Product]:
        return [(Factor(each, 2.0),) for each in self.differences()]

    def powers(self) -> Terms:
        exponents = (1, -1, 2, -2, 3, -3, 4, *((5, 6, -4) if len(self.columns) < 3 else ()))
        return Terms(self.monomials(exponents, _POWERS), self.points)

    def polynomial(self, degree: int = _HIGHEST_DEGREE, most: int = _POLYNOMIAL) -> Terms:
        every = self.monomials(range(1, degree + 1), most)
        return Terms((p for p in every if sum(f.exponent for f in p) <= degree), self.points)

    def plain_functions(self) -> list[Product]:
        return self.calls(("log", "sin", "cos", "exp"), map(self.in_units, self.columns))

    def short_sums(self) -> Terms:
        """Few enough terms for a sum of them all: low powers, and each column's functions."""
        return Terms(
            [*self.monomials((1, -1, 2, -2), _SHORT_SUM), *self.plain_functions()], self.points
        )

    def with_functions(self) -> Terms:
        """Monomials, and their products with a function of one column or a wave of two."""
        plain = self.monomials((1, -1, 2, -2, 0.5, -0.5, 3), _PLAIN)
        columns = list(map(self.in_units, self.columns))
        singles = self.plain_functions()
        singles += [(wave._replace(exponent=2.0),) for (wave,) in self.calls(["sin"], columns)]
        singles += self.calls(["exp"], (self.in_units(column, -1) for column in self.columns))
        singles += self.calls(("sin", "cos"), (self.in_units(c, np.pi) for c in self.columns))
        squares = [ex.power(column, 2) for column in columns[: 2 * (len(columns) < 3)]]
        singles += self.calls(("sin", "cos", "exp"), squares)
        angles = [
            angle
            for first, second in itertools.islice(itertools.combinations(columns, 2), _ANGLE_PAIRS)
            for angle in (
                ex.mul(first, second),
                ex.mul(ex.number(2, False), first, second),
                ex.add(first, second),
                ex.add(first, ex.mul(ex.number(-1, False), second)),
            )
        ]
        return Terms(
            [
                *plain,
                *_products(plain, self.gaps(), _FEW),
                *_products(plain, singles, _WITH_FUNCTION),
                *itertools.islice((a + b for a, b in itertools.combinations(singles, 2)), _PLAIN),
                *_products(plain, self.calls(("sin", "cos"), angles), _WITH_ANGLE),
            ],
            self.points,
        )

    def corrections(self) -> Terms:
        """What the local search adds to a sum, or multiplies by: monomials and squared gaps."""
        logarithms = self.calls(["log"], map(self.in_units, self.columns))
        return Terms(
            [
                *self.monomials((1, -1, 2, -2, 0.5, 3, 4), _CORRECTIONS),
                *_products(
                    self.monomials((2, -2), 2 * len(self.columns) + 1), self.gaps(), _FEW_PRODUCTS
                ),
                *_products(self.monomials((1,), len(self.columns) + 1), logarithms, _LOGARITHMS),
            ],
            self.points,
        )

    def arguments(self) -> Terms:
        """What the local search tries functions of: monomials, differences and sums."""
        differences = [(Factor(each),) for each in self.differences()]
        singles = self.monomials((1, -1), 2 * len(self.columns) + 1)
        return Terms(
            [
                *self.monomials((1, -1, 2), _FEW)[1:],
                *((Factor(each),) for each in self.differences(1.0)),
                *_products(singles, differences, _FEW_PRODUCTS),
            ],
            self.points,
        )


def _products(first: Sequence[Product], second: Sequence[Product], most: int) -> Iterator[Product]:
    return itertools.islice((a + b for a in first for b in second), most)
