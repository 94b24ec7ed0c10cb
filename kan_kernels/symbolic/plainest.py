"""The most readable of the equal ways to write a fitted formula."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import sympy
from sympy.polys.polyerrors import BasePolynomialError
from sympy.simplify.fu import TR8

from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.algebra import led_by, scaled, tidy, with_completed_squares
from kan_kernels.symbolic.conversion import Unreadable, from_sympy, to_sympy
from kan_kernels.symbolic.evaluation import Points, evaluate
from kan_kernels.symbolic.expressions import Call, Factor, Sum, Term
from kan_kernels.symbolic.polish import Fit, Linearisation, Target, polish, spectrum
from kan_kernels.symbolic.sizes import size
from kan_kernels.symbolic.snapping import MAX_CONSTANTS, Snapper

_LARGEST_REWRITTEN = 70  # the size beyond which no form is readable, and SymPy is slow
_LARGEST_FACTORED = 25  # operations; factoring takes exponential time
_MOST_EXPANDED_SUMS, _MOST_EXPANDED_DEGREE = 6, 9  # more can multiply out to hundreds of terms
_MOST_LEADS = 4  # terms of one sum that get a turn at having the coefficient 1
_DECIMAL = 2.0  # the size of a decimal, besides its digits, so that any nice number is shorter
_DIGIT = 0.5  # so that 3 beats 1.0986
_MINUS = 0.2  # only decides between a - b and -(b - a)
_LABEL_SLACK = 1.06  # how much worse on the labels a snapped network may be: 3% in the RMSE
_NETWORK_ROUNDING = 32  # times the dtype's precision: what a few layers of arithmetic collect


def plainest(fit: Fit, snapper: Snapper, with_sympy: bool = True) -> Fit:
    """Snap the numbers in each of several forms, and keep the form that is shortest to read."""
    fit = snapper.shape(fit._replace(formula=tidy(fit.formula, snapper.positive)))
    best = _best_scaling(fit, snapper)
    if not with_sympy or size(best.formula) > _LARGEST_REWRITTEN:
        return best
    limit, seen = best.error + snapper.allowance(best), {ex.outline(fit.formula)}
    changes = (
        _expanded,
        _apart,
        _factored,
        _logarithms_apart,
        _roots_taken,
        _without_squared_waves,
    )
    forms = (_rewritten(best.formula, change, snapper) for change in changes)
    for new in itertools.chain([with_completed_squares(fit.formula)], forms):
        new = tidy(ex.with_free_coefficients(new), snapper.positive)
        if ex.outline(new) not in seen and size(new) < 2 * size(fit.formula):
            seen.add(ex.outline(new))
            other = _best_scaling(snapper.shape(polish(new, snapper.target, 5)), snapper)
            if other.error <= limit and _length(other) < _length(best):
                best = other
    formula = _rewritten(best.formula, _collected, snapper)
    error = snapper.target.error(formula)
    return Fit(formula, error) if error <= limit else best


def _length(fit: Fit) -> float:
    total = size(fit.formula)
    for _, part in ex.sums(fit.formula):
        for term in part.terms:
            total += _MINUS * (term.coefficient < 0)
            decimals = [f.exponent for f in term.factors if f.free] + [term.coefficient] * term.free
            digits = (f"{abs(value):.14e}".partition("e")[0].rstrip("0") for value in decimals)
            total += sum(_DECIMAL + _DIGIT * len(text) for text in digits)
    return total


def _best_scaling(fit: Fit, snapper: Snapper) -> Fit:
    """Which numbers look nice depends on where each sum's scale sits. Try one sum at a time."""

    def snapped(formula: Sum) -> Fit:
        return snapper.shortened(snapper.numbers(Fit(formula, snapper.target.error(formula))))

    formula, best = fit.formula, snapped(fit.formula)
    if size(formula) > _LARGEST_REWRITTEN:
        return best
    limit = best.error + snapper.allowance(best)
    # From the inside out, as a change leaves the paths to the sums around it as they are.
    for path, _ in reversed(list(ex.sums(formula))):
        part = dict(ex.sums(formula))[path]
        for candidate in [ex.replace(formula, path, new) for new in _scalings(part)]:
            other = snapped(candidate)
            if other.error <= limit and _length(other) < _length(best) - 1e-9:
                formula, best = candidate, other
    return best


def _scalings(part: Sum) -> Iterator[Sum]:
    """Equal sums, with a scale moved into or out of a bracket or a logarithm."""
    for index, term in enumerate(part.terms):
        for place, factor in enumerate(term.factors):
            if factor.inner is None or not term.free:
                continue
            others = term.factors[:place], term.factors[place + 1 :]
            for scale, inner in _rescaled(factor, factor.inner, term.coefficient):
                factors = (*others[0], factor.around(inner), *others[1])
                if factor.function == "log":
                    if len(term.factors) == 1 and factor.exponent == 1:
                        new = ex.replace(part, (index,), Sum((term._replace(factors=factors),)))
                        yield _plus(new, term.coefficient * math.log(scale))
                else:
                    coefficient = term.coefficient * scale**factor.exponent
                    yield ex.replace(part, (index,), Sum((Term(coefficient, factors, True),)))
            if term.factors == (Factor(Call("log", factor.inner)),) and not part.terms[-1].factors:
                with contextlib.suppress(OverflowError, ZeroDivisionError):
                    scale = math.exp(part.terms[-1].coefficient / term.coefficient)
                    factors = (factor.around(scaled(factor.inner, scale, True)),)
                    new = Sum((term._replace(factors=factors),))
                    yield ex.replace(Sum(part.terms[:-1]), (index,), new)
    if len(part.terms) > 1 and all(term.free and term.coefficient for term in part.terms):
        for lead, term in enumerate(part.terms[:_MOST_LEADS]):
            yield ex.mul(ex.number(term.coefficient), led_by(part, lead, term.coefficient))


def _rescaled(factor: Factor, inner: Sum, coefficient: float) -> Iterator[tuple[float, Sum]]:
    """Scales that can leave the factor, each with the sum that then stays inside."""
    if factor.function not in (None, "log", "Abs") or not all(t.coefficient for t in inner.terms):
        return
    with np.errstate(all="ignore"):
        for lead, term in enumerate(inner.terms[:_MOST_LEADS]):
            is_whole = factor.function is None and not factor.free and factor.exponent % 1 == 0
            scale = term.coefficient if is_whole else abs(term.coefficient)
            if 0 < abs(np.float64(scale) ** factor.exponent) < math.inf:
                yield scale, led_by(inner, lead, scale)
        scale = float(np.float64(abs(coefficient)) ** (-1 / np.float64(factor.exponent)))
    if factor.function != "log" and 0 < scale < math.inf:  # leaves the coefficient at ±1
        yield scale, scaled(inner, 1 / scale, True)


def _plus(part: Sum, constant: float) -> Sum:
    rest = tuple(term for term in part.terms if term.factors)
    constant += sum(term.coefficient for term in part.terms if not term.factors)
    return ex.add(Sum(rest), ex.number(constant))


def snap_to_labels(formula: Sum, outputs: Target, labels: Array | None, precision: float) -> Sum:
    """The plainest form of a network's `outputs` that does about as well on the labels."""
    outputs = Target(outputs.x, outputs.y, rounding=_NETWORK_ROUNDING * precision)
    fit = Fit(formula, outputs.error(formula))
    if labels is None:
        return plainest(fit, Snapper(outputs, noise=0)).formula
    known = Target(outputs.x, labels)
    noise = _effective_noise(formula, known)
    for caution in (1, 0.1, 1e-3):
        plain = plainest(fit, Snapper(outputs, noise=caution * noise)).formula
        if known.error(plain) <= _LABEL_SLACK * known.error(formula) + 4 * outputs.floor:
            return plain
    return formula


def _effective_noise(formula: Sum, target: Target) -> float:
    """The residuals' variance at the rows that decide the constants, if it is larger there."""
    error = target.error(formula)
    if not 0 < ex.count_constants(formula) <= MAX_CONSTANTS or error == math.inf:
        return error
    linearisation = Linearisation(formula, target)
    leverage = np.square(spectrum(linearisation.jacobian)[0]).sum(0).clip(1e-12, 0.8)
    left_out = np.square(linearisation.misses / (1 - leverage))
    return max(error, float(np.average(left_out, weights=leverage)))


def _rewritten(formula: Sum, change: Callable[[sympy.Expr], sympy.Expr], snapper: Snapper) -> Sum:
    symbols = [
        sympy.Symbol(f"v{column:03}", **({"positive": True} if column in snapper.positive else {}))
        for column in range(len(snapper.target.x))
    ]
    try:
        new = from_sympy(change(to_sympy(formula, symbols)), symbols)
    except (Unreadable, OverflowError, BasePolynomialError, NotImplementedError):
        return formula
    return _without_abs(new, snapper.target.points) if change is _roots_taken else new


def _roots_taken(expression: sympy.Expr) -> sympy.Expr:
    """With the perfect squares moved out of every root."""

    def taken(root: sympy.Pow) -> sympy.Expr:
        constant, factors = sympy.factor_list(sympy.numer(sympy.together(root.base)))
        outside = sympy.Mul(*(base ** (count // 2) for base, count in factors))
        inside = constant * sympy.Mul(*(base ** (count % 2) for base, count in factors))
        inside /= sympy.denom(sympy.together(root.base))
        return root if outside == 1 else sympy.Abs(outside) ** (2 * root.exp) * inside**root.exp

    def is_root(part: sympy.Expr) -> bool:
        is_half = part.is_Pow and part.exp.is_Rational and part.exp.q == 2
        return bool(is_half and part.base.is_rational_function() and not part.base.has(sympy.Float))

    return expression.replace(is_root, taken)


def _without_abs(formula: Sum, points: Points) -> Sum:
    """|u| is ±u where u keeps its sign."""

    def plain(factor: Factor) -> Factor:
        if factor.function != "Abs" or factor.inner is None:
            return factor
        signs = np.unique(np.sign(evaluate(factor.inner, points)))
        return factor._replace(base=scaled(factor.inner, signs[0])) if len(signs) == 1 else factor

    return ex.map_terms(formula, lambda term: term._replace(factors=(*map(plain, term.factors),)))


def _expanded(expression: sympy.Expr) -> sympy.Expr:
    """Multiplied out, unless that would give very many terms."""
    sums = [part for part in sympy.preorder_traversal(expression) if part.is_Add]
    powers = [abs(p.exp) for p in expression.atoms(sympy.Pow) if p.base.is_Add and p.exp.is_number]
    if len(sums) > _MOST_EXPANDED_SUMS or math.prod(powers) > _MOST_EXPANDED_DEGREE:
        return expression
    return sympy.expand(expression, power_exp=False, power_base=False)


def _apart(expression: sympy.Expr) -> sympy.Expr:
    """Each ratio of polynomials in one variable as a polynomial plus a proper fraction."""

    def is_ratio(part: sympy.Expr) -> bool:
        is_rational = part.is_Mul and len(part.free_symbols) == 1 and part.is_rational_function()
        return bool(is_rational and sympy.denom(part).has(sympy.Add))

    def divided(ratio: sympy.Expr) -> sympy.Expr:
        above, below = ratio.as_numer_denom()
        whole, remainder = sympy.div(above, below, *ratio.free_symbols)
        return whole + remainder / below

    return expression.replace(is_ratio, divided)


def _factored(expression: sympy.Expr) -> sympy.Expr:
    expression = sympy.together(expression, deep=True)
    if expression.has(sympy.Float) or sympy.count_ops(expression) > _LARGEST_FACTORED:
        return expression
    return sympy.factor(expression, deep=True)


def _logarithms_apart(expression: sympy.Expr) -> sympy.Expr:
    return (
        sympy.expand_log(_factored(expression), force=True)
        if expression.has(sympy.log)
        else expression
    )


def _without_squared_waves(expression: sympy.Expr) -> sympy.Expr:
    waves = (part.base.func in (sympy.sin, sympy.cos) for part in expression.atoms(sympy.Pow))
    return TR8(expression) if any(waves) else expression


def _collected(expression: sympy.Expr) -> sympy.Expr:
    """The form with the fewest operations, among those that leave the numbers as they are."""
    forms = [expression, sympy.factor_terms(expression), sympy.logcombine(expression)]
    forms = [form for form in forms if form.count(sympy.exp) <= expression.count(sympy.exp)]
    decimals = {abs(value) for value in expression.atoms(sympy.Float)}
    same = (form for form in forms if {abs(v) for v in form.atoms(sympy.Float)} <= decimals)
    return min(same, key=sympy.count_ops)
