"""Formulas as sums of products of powers, in small immutable records.

SymPy takes milliseconds to build an expression, and a search builds tens of thousands. A number
here is either *free*, so that a fit may move it, or exact.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kan_kernels.layers.library import SymbolicFunction
from kan_kernels.optim.least_squares import Array

# A term's index, then a factor's, and so on inwards. An even length leads to a sum.
Path = tuple[int, ...]


class Call(NamedTuple):
    function: str | SymbolicFunction  # SymPy's name for it, or a function that the user added
    argument: "Sum"


class Factor(NamedTuple):
    base: "int | Call | Sum"  # an integer is a column of the data
    exponent: float = 1.0
    free: bool = False

    @property
    def inner(self) -> "Sum | None":
        """The sum that is raised to the power, or that the function is applied to."""
        base = self.base
        return None if isinstance(base, int) else base.argument if isinstance(base, Call) else base

    @property
    def function(self) -> str | SymbolicFunction | None:
        return self.base.function if isinstance(self.base, Call) else None

    def around(self, inner: "Sum") -> "Factor":
        """The same function and power of another sum."""
        base = Call(self.base.function, inner) if isinstance(self.base, Call) else inner
        return Factor(base, self.exponent, self.free)


class Term(NamedTuple):
    coefficient: float
    factors: tuple[Factor, ...] = ()
    free: bool = False


class Sum(NamedTuple):
    terms: tuple[Term, ...]

    @property
    def is_number(self) -> bool:
        return not any(term.factors for term in self.terms)


def number(value: float, free: bool = True) -> Sum:
    return Sum((Term(float(value), (), free),))


def product(*factors: Factor) -> Sum:
    return Sum((Term(1.0, factors),))


def variable(column: int) -> Sum:
    return product(Factor(column))


def add(*parts: Sum) -> Sum:
    return Sum(tuple(term for part in parts for term in part.terms))


def mul(*parts: Sum) -> Sum:
    coefficient, free = 1.0, False
    factors: tuple[Factor, ...] = ()
    for part in parts:
        term = part.terms[0] if len(part.terms) == 1 else Term(1.0, (Factor(part),))
        coefficient, free = coefficient * term.coefficient, free or term.free
        factors += term.factors
    return Sum((Term(coefficient, factors, free),))


def power(base: Sum, exponent: float, free: bool = False) -> Sum:
    factors = base.terms[0].factors if base.terms else ()
    if factors and base == product(Factor(factors[0].base)):
        return product(Factor(factors[0].base, float(exponent), free))
    return product(Factor(base, float(exponent), free))


def call(function: str | SymbolicFunction, argument: Sum) -> Sum:
    return product(Factor(Call(function, argument)))


def line(slope: float, part: Sum, intercept: float) -> Sum:
    """`slope · part + intercept`, with both numbers free."""
    return add(mul(number(slope), part), number(intercept))


def sums(formula: Sum, path: Path = ()) -> Iterator[tuple[Path, Sum]]:
    """The formula and every sum inside it."""
    yield path, formula
    for i, term in enumerate(formula.terms):
        for j, factor in enumerate(term.factors):
            if (inner := factor.inner) is not None:
                yield from sums(inner, (*path, i, j))


def all_factors(formula: Sum) -> Iterator[Factor]:
    return (factor for _, part in sums(formula) for term in part.terms for factor in term.factors)


def columns(formula: Sum) -> frozenset[int]:
    return frozenset(f.base for f in all_factors(formula) if isinstance(f.base, int))


def replace(formula: Sum, path: Path, new: Sum) -> Sum:
    """With `new` in place of the sum or the term that the path leads to."""
    if not path:
        return new
    index, terms = path[0], new.terms
    if len(path) > 1:
        term = formula.terms[index]
        factors = list(term.factors)
        inner = factors[path[1]].inner
        assert inner is not None
        factors[path[1]] = factors[path[1]].around(replace(inner, path[2:], new))
        terms = (Term(term.coefficient, tuple(factors), term.free),)
    return Sum(formula.terms[:index] + terms + formula.terms[index + 1 :])


def map_terms(formula: Sum, change: Callable[[Term], Term]) -> Sum:
    """Apply `change` to every term, from the inside out."""
    terms = []
    for coefficient, factors, free in formula.terms:
        factors = tuple(
            factor if (inner := factor.inner) is None else factor.around(map_terms(inner, change))
            for factor in factors
        )
        terms.append(change(Term(coefficient, factors, free)))
    return Sum(tuple(terms))


def substitute(formula: Sum, variables: Sequence[Sum]) -> Sum:
    def substituted(term: Term) -> Term:
        factors = (
            f.around(variables[f.base]) if isinstance(f.base, int) else f for f in term.factors
        )
        return Term(term.coefficient, tuple(factors), term.free)

    return map_terms(formula, substituted)


def with_free_coefficients(formula: Sum) -> Sum:
    return map_terms(formula, lambda term: Term(term.coefficient, term.factors, True))


def without_constant(part: Sum) -> Sum:
    return Sum(tuple(term for term in part.terms if term.factors))


def argument_of(factor: Factor) -> Sum:
    """What a factor is a function of, without any constant that is added to it."""
    assert factor.inner is not None
    terms = factor.inner.terms
    if factor.function is None and len(terms) == 2:  # a bracket depends on its terms' ratio
        return mul(Sum(terms[:1]), power(Sum(terms[1:]), -1))
    return without_constant(factor.inner)


def count_constants(formula: Sum) -> int:
    """How many free numbers it has."""
    count = 0
    for term in formula.terms:
        count += term.free
        for factor in term.factors:
            count += factor.free
            if (inner := factor.inner) is not None:
                count += count_constants(inner)
    return count


def with_constants(formula: Sum, values: Array, exact: Collection[int] = ()) -> Sum:
    """With new values for the free numbers, of which those at the indices `exact` become exact.

    The order is that of reading: a term's coefficient, then each factor's exponent and inside.
    """
    stream = (
        (value, index not in exact) for index, value in enumerate(np.asarray(values).tolist())
    )

    def filled(part: Sum) -> Sum:
        terms = []
        for coefficient, old_factors, free in part.terms:
            if free:
                coefficient, free = next(stream)
            factors = []
            for factor in old_factors:
                if factor.free:
                    factor = Factor(factor.base, *next(stream))
                inner = factor.inner
                factors.append(factor if inner is None else factor.around(filled(inner)))
            terms.append(Term(coefficient, tuple(factors), free))
        return Sum(tuple(terms))

    return filled(formula)


def outline(formula: Sum) -> str:
    """Equal for formulas that differ only in their coefficients, or slightly in free exponents."""
    return "+".join(map(term_outline, formula.terms))


def term_outline(term: Term) -> str:
    return "*".join(map(factor_outline, term.factors))


def factor_outline(factor: Factor) -> str:
    exponent = f"~{2 * factor.exponent + 0.0:.0f}" if factor.free else f"^{factor.exponent:g}"
    if (inner := factor.inner) is None:
        return f"#{factor.base}{exponent}"
    return f"{function_name(factor)}({outline(inner)}){exponent}"


def function_name(factor: Factor) -> str:
    function = factor.function
    return function.name if isinstance(function, SymbolicFunction) else function or ""
