"""The rewriting that gives a formula one form, without numbers that make up for each other."""

import itertools
import math
from collections.abc import Collection, Iterator

import numpy as np

from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.evaluation import numpy_function
from kan_kernels.symbolic.expressions import Call, Factor, Sum, Term
from kan_kernels.symbolic.sizes import Powers, common_factors, exact_powers, powers_size, times

_ODD = {"sin", "tan", "tanh", "sinh", "asin", "atan", "atanh", "sign"}
_EVEN = {"cos", "cosh", "Abs"}
LARGEST_LOG = 200  # of a number that moves between a power and its coefficient, against overflow


def tidy(formula: Sum, positive: Collection[int] = ()) -> Sum:
    """The same function, wherever the columns `positive` are positive.

    Like terms and factors are merged and sorted. Scales, signs and quarter turns move out of
    functions and powers, and plain factors move into the sum that they multiply.
    """
    try:
        return _Tidier(positive).sum(formula)
    except (OverflowError, ValueError):  # from a number that is not finite
        return formula


def scaled(part: Sum, scale: float, free: bool = False) -> Sum:
    return Sum(tuple(Term(t.coefficient * scale, t.factors, t.free or free) for t in part.terms))


def led_by(part: Sum, lead: int, scale: float) -> Sum:
    """The sum over `scale`, which is ± its term `lead`'s coefficient. That becomes an exact ±1."""
    terms = [Term(t.coefficient / scale, t.factors, i != lead) for i, t in enumerate(part.terms)]
    return Sum(tuple(terms))


def monomial(powers: Powers) -> tuple[Factor, ...]:
    return tuple(Factor(column, float(exponent)) for column, exponent in sorted(powers.items()))


def with_completed_squares(formula: Sum) -> Sum:
    """With each `a·u² + b·u·v + c·v²` as `a·(u + b/(2a)·v)² + d·v²`, for products u and v."""

    def inside(term: Term) -> Term:
        factors = (f if f.inner is None else f.around(_completed(f.inner)) for f in term.factors)
        return term._replace(factors=tuple(factors))

    return _completed(ex.map_terms(formula, inside))


def _completed(part: Sum) -> Sum:
    plain = {t.factors: t for t in part.terms if t.factors == monomial(exact_powers(t))}
    options = []
    for first, second in itertools.permutations(plain.values(), 2):
        ratio = times(exact_powers(second), exact_powers(first), -1)  # (v / u)²
        root = {column: exponent / 2 for column, exponent in ratio.items()}
        middle = plain.get(monomial(times(exact_powers(first), root)))
        if middle and first.coefficient and not any(exponent % 1 for exponent in root.values()):
            shift = middle.coefficient / first.coefficient / 2
            left = second.coefficient - first.coefficient * shift**2
            below = {column: -exponent for column, exponent in root.items() if exponent < 0}
            u, v = Term(1.0, monomial(below)), Term(shift, monomial(times(below, root)), True)
            outside = monomial(times(exact_powers(first), below, -2))
            square = Term(first.coefficient, (*outside, Factor(Sum((u, v)), 2.0)), True)
            rest = [term for term in part.terms if term not in (first, second, middle)]
            new = Sum((*rest, square, Term(left, second.factors, True)))
            options.append((abs(left) / (abs(second.coefficient) or 1), -len(first.factors), new))
    return _completed(min(options, key=lambda option: option[:2])[2]) if options else part


class _Tidier:
    def __init__(self, positive: Collection[int]) -> None:
        self.positive = positive

    def sum(self, part: Sum) -> Sum:
        return _collected([new for term in part.terms for new in self.term(term)])

    def term(self, term: Term) -> list[Term]:
        if term.coefficient == 0 and not term.free:
            return []
        pieces = [Term(term.coefficient, (), term.free)]
        for factor in term.factors:
            if factor.exponent or factor.free:
                if (inner := factor.inner) is None:
                    pieces.append(Term(1.0, (factor,)))
                else:
                    pieces.append(self.factor(factor, self.sum(inner)))
        if any(piece.coefficient == 0 and not piece.free for piece in pieces):
            return []
        return list(self.distributed(self.with_cheapest_brackets(_multiplied(pieces))))

    def factor(self, factor: Factor, inner: Sum) -> Term:
        """A function or a power of a tidy sum, as a coefficient and factors."""
        function, exponent = factor.function, factor.exponent
        if inner.is_number:
            value = np.array(sum(term.coefficient for term in inner.terms), float)
            with np.errstate(all="ignore"):
                value = value if function is None else numpy_function(function).apply(value)
                return Term(float(value**exponent), (), any(term.free for term in inner.terms))
        if function is None:
            return self.power(factor, inner)
        if function == "exp":
            return _exponential(scaled(inner, exponent, factor.free))
        if factor.free or exponent % 1:  # a sign could not leave the power
            return Term(1.0, (factor.around(inner),))
        sign = 1.0
        if inner.terms[0].coefficient < 0 and (function in _ODD or function in _EVEN):
            inner, sign = scaled(inner, -1), -1.0 if function in _ODD else 1.0
        if function in ("sin", "cos"):
            flip, function, inner = _smallest_phase(function, inner)
            sign *= flip
        return Term(sign**exponent, (Factor(Call(function, inner), exponent),))

    def power(self, factor: Factor, inner: Sum) -> Term:
        exponent, is_whole = factor.exponent, not factor.free and factor.exponent % 1 == 0
        if not is_whole and len(inner.terms) == 1 and inner.terms[0].coefficient < 0:
            inner = _with_sign_inside(inner.terms[0])
        lead = max(range(len(inner.terms)), key=lambda index: abs(inner.terms[index].coefficient))
        first = inner.terms[lead]
        scale = first.coefficient if is_whole else abs(first.coefficient)
        if not scale or not abs(exponent * math.log(abs(scale))) < LARGEST_LOG:
            return Term(1.0, (factor.around(inner),))
        if len(inner.terms) == 1 and (is_whole or self.takes_power(first, factor.free)):
            factors = (
                Factor(f.base, f.exponent * exponent, f.free or factor.free) for f in first.factors
            )
            return Term(scale**exponent, tuple(factors), first.free)
        if not all(term.free for term in inner.terms):
            return Term(1.0, (factor.around(inner),))
        return Term(scale**exponent, (factor.around(led_by(inner, lead, scale)),), True)

    def takes_power(self, term: Term, free: bool) -> bool:
        """Whether a power of the term is the product of its factors' powers."""
        unsure = [f for f in term.factors if f.base not in self.positive and f.function != "exp"]
        # A free power of a column is computed through its logarithm.
        return (
            term.coefficient > 0
            and len(unsure) <= (not free)
            and all(f.exponent % 2 for f in unsure)
        )

    def with_cheapest_brackets(self, term: Term) -> Term:
        """Move powers of columns between the term and its sums, to whichever side is shorter."""
        for factor in term.factors:
            inner, exponent = factor.base, factor.exponent
            if not isinstance(inner, Sum) or factor.free or len(inner.terms) < 2:
                continue
            products, outer = list(map(exact_powers, inner.terms)), exact_powers(term)
            loose = {f.base for each in inner.terms for f in each.factors if f.free}
            movable = {c for each in products for c in each if c in self.positive} - loose
            sizes = [
                (
                    powers_size(times(outer, common, exponent))
                    + sum(powers_size(times(each, common, -1)) for each in products),
                    sorted(times(outer, common, exponent).items()),  # decides ties in one way
                    common,
                )
                for common in common_factors(products, movable)
            ]
            if common := min(sizes, key=lambda option: option[:2])[2]:
                divisor = Term(1.0, monomial(times({}, common, -1)))
                inside = _collected([_multiplied([each, divisor]) for each in inner.terms])
                others = tuple(f for f in term.factors if f is not factor)
                moved = (*monomial(times({}, common, exponent)), factor.around(inside))
                term = _multiplied([Term(term.coefficient, others + moved, term.free)])
        return term

    def distributed(self, term: Term) -> Iterator[Term]:
        """The term multiplied out, if it has one sum and that adds no free number."""
        compound = [f for f in term.factors if f.free or not isinstance(f.base, int)]
        inner = compound[0].base if len(compound) == 1 else None
        if (
            not isinstance(inner, Sum)
            or compound[0] != Factor(inner)
            or (term.free and sum(not each.free for each in inner.terms) > 1)
        ):
            yield term
            return
        rest = tuple(f for f in term.factors if f is not compound[0])
        for each in inner.terms:
            yield _multiplied([Term(term.coefficient, rest, term.free), each])


def _with_sign_inside(term: Term) -> Sum:
    """The term with its sign flipped, and that of one bracket too, if it has an odd one."""
    for factor in term.factors:
        if isinstance(factor.base, Sum) and factor.exponent % 2 == 1 and not factor.free:
            flipped = factor.around(scaled(factor.base, -1))
            factors = tuple(flipped if each is factor else each for each in term.factors)
            return Sum((Term(-term.coefficient, factors, term.free),))
    return Sum((term,))


def _multiplied(pieces: list[Term]) -> Term:
    coefficient, free = 1.0, False
    factors: dict[int | Call | Sum, Factor] = {}
    exponentials: list[Term] = []
    for piece in pieces:
        coefficient, free = coefficient * piece.coefficient, free or piece.free
        for factor in piece.factors:
            base = factor.base
            if isinstance(base, Call) and base.function == "exp":
                exponentials += scaled(base.argument, factor.exponent, factor.free).terms
            elif (old := factors.get(base)) is None:
                factors[base] = factor
            else:
                factors[base] = Factor(
                    base, old.exponent + factor.exponent, old.free or factor.free
                )
    kept = [factor for factor in factors.values() if factor.exponent or factor.free]
    if exponentials and (argument := _collected(exponentials)).terms:
        kept.append(Factor(Call("exp", argument)))
    return Term(coefficient, tuple(sorted(kept, key=ex.factor_outline)), free)


def _collected(terms: list[Term]) -> Sum:
    """Like terms merged, and sorted with the constant last."""
    merged: dict[tuple[Factor, ...], Term] = {}
    for term in terms:
        if (old := merged.get(term.factors)) is not None:
            term = Term(old.coefficient + term.coefficient, term.factors, old.free or term.free)
        merged[term.factors] = term
    kept = [term for term in merged.values() if term.coefficient or term.free]
    return Sum(tuple(sorted(kept, key=ex.term_outline, reverse=True) if kept[1:] else kept))


def _exponential(argument: Sum) -> Term:
    """exp(argument), with its constant as a coefficient and its logarithms as powers."""
    coefficient, free, factors, rest = 1.0, False, [], []
    for term in argument.terms:
        only = term.factors[0] if len(term.factors) == 1 else None
        if not term.factors and term.free and abs(term.coefficient) < LARGEST_LOG:
            coefficient, free = math.exp(term.coefficient), True
        elif (
            only and isinstance(only.base, Call) and only == Factor(Call("log", only.base.argument))
        ):
            factors.append(Factor(only.base.argument, term.coefficient, term.free))
        else:
            rest.append(term)
    if rest:
        factors.append(Factor(Call("exp", Sum(tuple(rest)))))
    return Term(coefficient, tuple(factors), free)


def _smallest_phase(name: str, argument: Sum) -> tuple[float, str, Sum]:
    """The same wave as a sign, sin or cos, and an argument whose phase is within π/4 of 0."""
    *rest, phase = argument.terms
    turns = 0 if phase.factors else round(phase.coefficient / (math.pi / 2))
    if not turns:
        return 1.0, name, argument
    left = Term(phase.coefficient - turns * math.pi / 2, (), phase.free)
    turns += name == "cos"
    return -1.0 if turns % 4 > 1 else 1.0, "cos" if turns % 2 else "sin", _collected([*rest, left])
