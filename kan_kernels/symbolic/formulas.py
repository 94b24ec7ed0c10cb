"""The formula of a network whose edges are all symbolic."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from kan_kernels.data.datasets import Data
from kan_kernels.data.sampling import bounded_rows
from kan_kernels.data.tables import Table, as_tensor
from kan_kernels.layers.stack import KANStack, check_defined
from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.edges import spline_edges
from kan_kernels.symbolic.evaluation import evaluate
from kan_kernels.symbolic.polish import Target
from kan_kernels.workflow.data import points_for
from kan_kernels.workflow.marquardt.problem import working_copy

if TYPE_CHECKING:
    from sympy import Expr

_MAX_TERMS = 100_000  # SymPy needs minutes to build a longer formula


class Formulas(tuple[list["Expr"], list["Expr"]]):
    """`(formulas, variables)`, and how good the formulas are on the rows that guided them."""

    deviation: float  # the root mean square difference from the model
    rmse: float | None  # against the labels, where `fit` kept some


def symbolic_formula(
    stack: KANStack,
    var: Sequence["str | Expr"] | None = None,
    normalizer: Sequence[Table] | None = None,
    output_normalizer: Sequence[Table] | None = None,
    x: Data | None = None,
    snap: bool = True,
    verbose: bool = True,
) -> Formulas:
    """A SymPy expression for each output, in the units of the data that `fit` was given.

    Args:
        var: a name or SymPy symbol for each column. The default is the data frame's names, or
            `x_1` to `x_n`.
        normalizer: `(means, stds)` that you applied to the inputs yourself, to be undone.
        output_normalizer: the same for the labels. The reported errors stay in the model's units.
        snap: whether to make constants such as 1/2 and π exact, where the error allows.
        x: `(rows, in)` inputs to judge on; by default the rows that `fit` kept.

    Example:
        >>> model = kk.KAN([1, 1], seed=0)
        >>> model.fix_symbolic(0, 0, 0, "sin", fit_params_bool=False)
        >>> model.symbolic_formula(["t"], verbose=False)
        ([sin(t)], [t])
    """
    from kan_kernels.symbolic import algebra, conversion, plainest, reading  # these load SymPy

    _check_readable(stack)
    symbols = make_symbols(var, stack.feature_names, stack.in_features)
    means, stds = _read_normalizer("normalizer", normalizer, stack.in_features)
    shifts, scales = _read_normalizer("output_normalizer", output_normalizer, stack.out_features)
    points = points_for(stack, x)
    check_defined(stack, points)
    points = points[bounded_rows(points)].double()
    outputs = stack.used_columns(points)
    with torch.no_grad():
        for block in working_copy(stack.blocks):
            outputs = block(outputs)
    sample = stack.sample if x is None else None
    labels = None if sample is None or sample.classes else sample.y
    columns = np.ascontiguousarray((points.numpy(force=True) * stds + means).T)
    formulas, values = [], []
    for index, formula in enumerate(reading.read_network(stack)):
        scale, shift = scales[index], shifts[index]
        if normalizer is not None:
            inputs = [
                ex.line(1 / stds[i], ex.variable(i), -m / stds[i]) for i, m in enumerate(means)
            ]
            formula = ex.substitute(formula, inputs)
        formula = formula if output_normalizer is None else ex.line(scale, formula, shift)
        target = Target(columns, outputs[:, index].numpy(force=True) * scale + shift)
        formula = algebra.tidy(formula)
        if snap:
            known = None if labels is None else labels[:, index].numpy(force=True) * scale + shift
            formula = plainest.snap_to_labels(formula, target, known, torch.finfo(stack.dtype).eps)
        formulas.append(conversion.to_sympy(formula, symbols, final=True))
        values.append((evaluate(formula, target.points) - shift) / scale)

    found = Formulas((formulas, symbols))
    written = torch.from_numpy(np.stack(values, 1))
    found.deviation = math.sqrt((written - outputs.cpu()).square().mean())
    found.rmse = None if labels is None else math.sqrt((written - labels.cpu()).square().mean())
    if verbose:
        error = "" if found.rmse is None else f"has an RMSE of {found.rmse:.2e}, and "
        print(f"the formula {error}differs from the model by {found.deviation:.2e}")
    return found


def make_symbols(
    var: Sequence["str | Expr"] | None, names: Sequence[str] | None, count: int
) -> list["Expr"]:
    """Names become symbols as they are; none is parsed."""
    import sympy

    if var is None:
        var = names or [f"x_{index + 1}" for index in range(count)]
    given = [var] if isinstance(var, str | sympy.Expr) else list(var)
    symbols = [each if isinstance(each, sympy.Expr) else sympy.Symbol(str(each)) for each in given]
    if len(symbols) != count or len(set(symbols)) != count:
        raise ValueError(f"var must hold {count} different names, one for each column; got {given}")
    return symbols


def ex_round(expression: "Expr", digits: int) -> "Expr":
    """A SymPy expression with its decimal constants rounded, for display.

    Args:
        digits: the places after the point; for a constant below 1, its significant digits.

    Example:
        >>> import sympy
        >>> kk.ex_round(sympy.sympify("12.3456*x + 6.6743e-11*y"), 2)
        12.35*x + 6.7e-11*y
    """
    import sympy

    def rounded(value: float) -> float:
        return round(value, digits) if abs(value) >= 1 else float(f"{value:.{max(digits, 1)}g}")

    numbers = expression.atoms(sympy.Float)
    return expression.xreplace({n: sympy.Float(rounded(float(n))) for n in numbers})


def _check_readable(stack: KANStack) -> None:
    if edges := spline_edges(stack):
        more = f" and {len(edges) - 20} more" if len(edges) > 20 else ""
        raise ValueError(
            f"these edges are still splines: {', '.join(map(str, edges[:20]))}{more}. Fix them "
            "with fix_symbolic or auto_symbolic, or prune them"
        )
    terms = torch.ones(len(stack.input_id), dtype=torch.float64)
    for block in stack.blocks:
        by_sum = (terms + 1) @ block.active.cpu().double()
        terms = torch.stack([by_sum[list(factors)].sum() for factors in block.factors])
    if terms.sum() > _MAX_TERMS:
        raise ValueError(
            f"the formula would have {terms.sum():.0f} terms, and the limit is {_MAX_TERMS}: prune"
        )


def _read_normalizer(name: str, pair: Sequence[Table] | None, count: int) -> tuple[Array, Array]:
    if pair is None:
        return np.zeros(count), np.ones(count)
    parts = [as_tensor(name, part).double().flatten().numpy(force=True) for part in pair]
    if len(parts) != 2 or any(len(part) != count for part in parts) or not parts[1].all():
        raise ValueError(f"{name} must be {count} means and {count} stds that are not 0")
    return parts[0], parts[1]
