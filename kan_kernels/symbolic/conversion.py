"""Formulas to SymPy and back, and the library's functions as formulas."""

import functools
import math
from collections.abc import Collection, Sequence

import sympy

from kan_kernels.layers.library import BUILT_IN_NAMES, SymbolicFunction
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.algebra import LARGEST_LOG
from kan_kernels.symbolic.evaluation import FUNCTIONS
from kan_kernels.symbolic.expressions import Call, Sum, Term
from kan_kernels.symbolic.numbers import exact_form

_MOST_SIMPLIFIED_CONSTANTS = 500  # in a longer formula, SymPy's vain attempts would take minutes


class Unreadable(ValueError):
    """SymPy made something that a formula cannot hold, such as a complex number."""


def to_sympy(
    formula: Sum, symbols: Sequence[sympy.Expr], final: bool = False, whole: Collection[Sum] = ()
) -> sympy.Expr:
    """The user's own functions stay opaque, so that they can be read back, unless it is `final`.

    The brackets in `whole` are not multiplied out, as SymPy would do to `a·(x - b)`.
    """
    held: dict[sympy.Dummy, sympy.Expr] = {}  # each stands in for a sum that SymPy must not touch
    is_long = ex.count_constants(formula) > _MOST_SIMPLIFIED_CONSTANTS

    def inside(part: Sum, is_held: bool = False) -> sympy.Expr:
        if not (is_held or is_long):
            return of_sum(part)
        held[dummy := sympy.Dummy()] = of_sum(part)
        return dummy

    @functools.cache  # a hidden node's terms recur in every edge that leaves it
    def of_base(base: int | Call | Sum) -> sympy.Expr:
        if isinstance(base, int):
            return symbols[base]
        if isinstance(base, Sum):
            return inside(base, base in whole)
        function, argument = base
        if not isinstance(function, str):
            return (function.write if final else _opaque(function))(inside(argument))
        constant = sum(term.coefficient for term in argument.terms if not term.factors)
        # SymPy would turn that constant into a factor, which overflows float64.
        overflows = function == "exp" and abs(constant) >= LARGEST_LOG
        return getattr(sympy, function)(inside(argument, overflows))

    def of_term(term: Term) -> sympy.Expr:
        coefficient = _number(term.coefficient, term.free)
        rest = sympy.Mul(*(of_base(f.base) ** _number(f.exponent, f.free) for f in term.factors))
        if rest.is_Add and coefficient.is_Float:  # SymPy would write the number once for each term
            return sympy.Mul(coefficient, rest, evaluate=False)
        return coefficient * rest

    def of_sum(part: Sum) -> sympy.Expr:
        return sympy.Add(*map(of_term, part.terms))

    expression = of_sum(formula)
    if not held:
        return expression
    with sympy.evaluate(False):
        for dummy, part in held.items():  # the inner sums come first
            held[dummy] = part.xreplace(held)
        return expression.xreplace(held)


def _number(value: float, free: bool) -> sympy.Expr:
    return sympy.Float(value) if free or not math.isfinite(value) else exact_form(value)


@functools.lru_cache(maxsize=256)
def _opaque(function: SymbolicFunction) -> sympy.FunctionClass:
    return sympy.Function(f"f{id(function)}", source=function)


def from_sympy(expression: sympy.Expr, symbols: Sequence[sympy.Expr]) -> Sum:
    """Decimals become free numbers, and all other numbers exact ones."""
    if expression.is_Symbol:
        return ex.variable(symbols.index(expression))
    if expression.is_number:
        if not (expression.is_extended_real and math.isfinite(expression)):
            raise Unreadable(str(expression))
        return ex.number(float(expression), expression.has(sympy.Float))
    parts = [from_sympy(part, symbols) for part in expression.args]
    if expression.is_Add or expression.is_Mul:
        return (ex.add if expression.is_Add else ex.mul)(*parts)
    if expression.is_Pow:
        base, exponent = parts
        if exponent.is_number:
            return ex.power(base, exponent.terms[0].coefficient, exponent.terms[0].free)
        return ex.call("exp", ex.mul(exponent, ex.call("log", base)))
    name = expression.func.__name__
    if name not in FUNCTIONS and not hasattr(expression, "source"):
        raise Unreadable(name)
    return ex.call(getattr(expression, "source", name), parts[0])


@functools.lru_cache(maxsize=256)
def template(function: SymbolicFunction) -> Sum:
    """The function of column 0."""
    if function.name in BUILT_IN_NAMES and function.is_registered:
        symbol = sympy.Dummy()
        return from_sympy(function.write(symbol), [symbol])
    return ex.call(function, ex.variable(0))


def applied(function: SymbolicFunction, affine: Sequence[float], argument: Sum) -> Sum:
    """`c·f(a·argument + b) + d`."""
    a, b, c, d = affine
    if function.name == "0" or (c == 0 and function.domain == "real"):
        return ex.number(d)
    return ex.line(c, ex.substitute(template(function), [ex.line(a, argument, b)]), d)
