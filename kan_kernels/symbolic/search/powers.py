"""Products of powers of the columns: as first guesses, and as groups inside a formula."""

import math
from collections.abc import Collection

import numpy as np

from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.evaluation import Points, evaluate
from kan_kernels.symbolic.expressions import Factor, Sum
from kan_kernels.symbolic.polish import Target

SOURCE = "power law"
_MARGIN = 0.1  # of the labels' range: how far beyond them an offset is first put
_ROWS = 200  # to take the median of a derivative over
_NUDGE = 1.001
_LARGEST_EXPONENT = 10
_MINOR = 0.2  # an exponent below this share of a group's largest is no part of the group
_NEARLY_WHOLE = 0.3


def power_laws(target: Target) -> tuple[list[Sum], Sum | None]:
    """Starts without and with an offset; and, for labels of both signs, the law of their sizes."""
    low, high = target.y.min(), target.y.max()
    offsets = (0.0, low - _MARGIN * (high - low), high + _MARGIN * (high - low))
    laws = [law for offset in offsets if (law := _power_law(target, offset)) is not None]
    if not (low < 0 < high and (sizes := _power_law(target, 0.0))):
        return laws, None
    factors = [Factor(f.base, float(round(f.exponent))) for f in sizes.terms[0].factors]
    whole = ex.product(*(factor for factor in factors if factor.exponent))
    return laws, ex.mul(ex.number(_MARGIN * target.y.std()), whole)


def _power_law(target: Target, offset: float) -> Sum | None:
    """`offset` plus a product of powers, from a linear fit of the logarithms."""
    x, y = target.x, target.y - offset
    columns = [column for column, row in enumerate(x) if np.ptp(row) > 0]
    rows = (y != 0) & (x[columns] != 0).all(0)
    if not columns or rows.sum() <= len(columns):
        return None
    logs = np.vstack([np.log(np.abs(x[columns][:, rows])), np.ones(rows.sum())])
    *exponents, scale = np.linalg.lstsq(logs.T, np.log(np.abs(y[rows])), rcond=None)[0].tolist()
    factors = [
        Factor(column, exponent, True) if x[column].min() >= 0 else Factor(column, round(exponent))
        for column, exponent in zip(columns, exponents, strict=True)
    ]
    law = ex.mul(ex.number(np.copysign(np.exp(scale), np.median(y))), ex.product(*factors))
    return ex.add(law, ex.number(offset)) if offset else law


def typical_powers(
    formula: Sum, target: Target, columns: Collection[int], tolerance: float = math.inf
) -> Sum:
    """The powers of these columns that the formula is about proportional to.

    A column is left out if its exponent, the derivative in logarithms, varies beyond `tolerance`.
    """
    x, factors = target.x[:, :_ROWS], []
    values = evaluate(formula, Points(x))
    for column in sorted(columns):
        moved = x * np.where(np.arange(len(x)) == column, _NUDGE, 1)[:, None]
        exponents = np.log(evaluate(formula, Points(moved)) / values) / math.log(_NUDGE)
        exponents = np.nan_to_num(exponents).clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        step = 0.5 if target.x[column].min() > 0 else 1.0
        near = round(float(np.median(exponents)) / step) * step
        if near and np.quantile(np.abs(exponents - near), 0.75) < tolerance:
            factors.append(Factor(column, near))
    return ex.product(*factors)


def whole_powers(argument: Sum) -> Sum | None:
    """The power of a product that has small whole exponents, the first of them positive."""
    factors = argument.terms[0].factors if len(argument.terms) == 1 else ()
    largest = max((abs(factor.exponent) for factor in factors), default=0)
    if not 0 < largest < math.inf:
        return None
    factors = tuple(factor for factor in factors if abs(factor.exponent) > _MINOR * largest)
    for top in (1, 2, 3):
        exponents = [
            f.exponent * top / math.copysign(largest, factors[0].exponent) for f in factors
        ]
        if all(abs(each - round(each)) < _NEARLY_WHOLE and round(each) for each in exponents):
            pairs = zip(factors, exponents, strict=True)
            return ex.product(*(Factor(f.base, float(round(each))) for f, each in pairs))
    return None
