"""The numbers that laws tend to contain, such as 1/2, π and 1/√(2π), from the plainest up."""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import sympy

from kan_kernels.optim.least_squares import Array

_DENOMINATORS = (1, 2, 3, 4, 6, 8, 16, 32)  # no fifths or tenths: those read better as decimals
_LARGEST_NUMERATOR = 12
_LARGEST_PRODUCT = 32  # of a numerator and its denominator
_PRODUCT_DENOMINATOR = 1024  # enough for what a few exact numbers multiply to
_SAME = 1e-14  # the relative rounding error that such a product can collect


class Unit(NamedTuple):
    form: sympy.Expr
    value: float
    rarity: float  # multiplies the rank of each fraction of this unit


@functools.cache
def _units() -> list[Unit]:
    pi, root = sympy.pi, sympy.sqrt
    forms = [(sympy.S.One, 1), (pi, 2.5), (1 / pi, 8), (root(2), 12), (root(3), 20), (pi**2, 25)]
    forms += [(1 / root(2 * pi), 25), (1 / pi**2, 40), (root(pi), 40), (1 / root(pi), 40)]
    forms += [(root(2 * pi), 40), (sympy.E, 40), (sympy.log(2), 60), (1 / pi**3, 100)]
    return [Unit(form, float(form), rarity) for form, rarity in forms]


@functools.cache
def nice_numbers() -> Array:
    """Positive numbers, in the order of their plainness."""
    ranked = sorted(
        (unit.rarity * top * bottom, top / bottom * unit.value)
        for unit in _units()
        for top in range(1, _LARGEST_NUMERATOR + 1)
        for bottom in _DENOMINATORS
        if math.gcd(top, bottom) == 1 and top * bottom <= _LARGEST_PRODUCT
    )
    return np.array([value for _, value in ranked])


@functools.lru_cache(maxsize=1024)
def rank_of(value: float) -> int:
    """The place of its size among the nice numbers, from 1; other numbers come after them."""
    matches = np.flatnonzero(np.abs(nice_numbers() - abs(value)) <= _SAME * abs(value))
    return int(matches[0]) + 1 if len(matches) else len(nice_numbers()) + 1


@functools.lru_cache(maxsize=1024)
def exact_form(value: float) -> sympy.Expr:
    """The value as a whole number or a fraction of a unit, if it is one, and else as a decimal."""
    if value % 1 == 0:
        return sympy.Integer(int(value))
    for unit in _units():
        fraction = Fraction(value / unit.value).limit_denominator(_PRODUCT_DENOMINATOR)
        is_decimal = unit.value == 1 and fraction.denominator % 5 == 0
        is_short = abs(fraction.numerator) <= _PRODUCT_DENOMINATOR and not is_decimal
        if is_short and abs(fraction * unit.value - value) <= _SAME * abs(value):
            return sympy.Rational(fraction.numerator, fraction.denominator) * unit.form
    return sympy.Float(value)
