"""How long a formula is: roughly the nats that it takes to pick it from all formulas.

A formula has to earn its size in log-likelihood. The prices are set so that the best of the
thousands of terms that a search tries on pure noise does not.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from kan_kernels.layers.library import SymbolicFunction
from kan_kernels.symbolic.expressions import Factor, Sum, Term, all_factors
from kan_kernels.symbolic.numbers import rank_of

Powers = dict[int, float]  # a product of columns, as each one's exponent

_VARIABLE = 2.0  # one of a handful of columns
_BRACKET = 1.0  # each term of a sum after its first, and each sum used as a factor
_EXACT_NUMBER = 0.8  # other than ±1, besides its rank
_FREE_NUMBER = 0.5  # only its place; its digits depend on the data, and are priced there
_COMMON_EXPONENTS = {1: 0.0, -1: 0.3, 2: 0.8, -2: 1.0, 0.5: 1.2, -0.5: 1.3}
_WHOLE_EXPONENT = 2.0
_FREE_EXPONENT = 2.5  # laws have fitted exponents less often than fitted coefficients
_COMMON_FUNCTIONS = {"exp": 2.5, "sin": 3.0, "cos": 3.0, "log": 3.0}
_OTHER_FUNCTION = 4.5
_NESTING = 3.0  # of a function of a function: few laws have one, and they can imitate anything


def size(formula: Sum) -> float:
    """A product of columns that the terms share counts once, as if it were factored out."""
    total = _BRACKET * max(len(formula.terms) - 1, 0)
    for term in formula.terms:
        total += _FREE_NUMBER if term.free else _exact_size(term.coefficient)
        total += sum(_factor_size(f) for f in term.factors if f.free or not isinstance(f.base, int))
    products = list(map(exact_powers, formula.terms))
    if len(products) == 1:
        return total + powers_size(products[0])
    used = {column for each in products for column in each}
    return total + min(
        powers_size(common) + sum(powers_size(times(each, common, -1)) for each in products)
        for common in common_factors(products, used)
    )


def _factor_size(factor: Factor) -> float:
    total = _FREE_EXPONENT if factor.free else _exponent_size(factor.exponent)
    if (inner := factor.inner) is None:
        return total + _VARIABLE
    function = factor.function
    if isinstance(function, SymbolicFunction):
        return total + size(inner) + 1 + function.complexity
    own = _BRACKET if function is None else _COMMON_FUNCTIONS.get(function, _OTHER_FUNCTION)
    is_nested = function is not None and any(f.function is not None for f in all_factors(inner))
    return total + size(inner) + own + _NESTING * is_nested


def _exponent_size(exponent: float) -> float:
    return _COMMON_EXPONENTS.get(
        exponent, _WHOLE_EXPONENT + (exponent % 1 != 0) + max(abs(exponent) - 4, 0) / 3
    )


def _exact_size(value: float) -> float:
    whole = max(abs(value), 1 / abs(value or 1))
    return _EXACT_NUMBER * (whole != 1) + math.log(
        min(rank_of(value), 2 * whole - 1 if whole % 1 == 0 else math.inf)
    )


def exact_powers(term: Term) -> Powers:
    return {f.base: f.exponent for f in term.factors if isinstance(f.base, int) and not f.free}


def powers_size(powers: Powers) -> float:
    return sum(_VARIABLE + _exponent_size(exponent) for exponent in powers.values())


def times(first: Powers, second: Powers, exponent: float = 1) -> Powers:
    """`first · second^exponent`."""
    result = dict(first)
    for column, own in second.items():
        if total := result.pop(column, 0) + own * exponent:
            result[column] = total
    return result


def common_factors(products: Sequence[Powers], columns: Collection[int]) -> Iterable[Powers]:
    """Products of these columns that may be worth taking out of a sum of the `products`."""
    spans = {c: sorted(each.get(c, 0) for each in products) for c in columns}
    yield {c: min(span, key=abs) for c, span in spans.items() if span[0] * span[-1] > 0}
    yield {c: span[0] for c, span in spans.items() if span[0]}
    for each in products[:3]:  # a long sum gains little from more, at a quadratic cost
        yield {c: exponent for c, exponent in each.items() if c in columns}
