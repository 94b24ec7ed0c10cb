"""The formula of a network whose edges are all symbolic."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kan_kernels.data.sampling import bounded_rows
from kan_kernels.layers.stack import KANStack, check_defined
from kan_kernels.symbolic import tree as trees
from kan_kernels.symbolic.edges import spline_edges
from kan_kernels.symbolic.polish import Target
from kan_kernels.workflow.data import points_for
from kan_kernels.workflow.marquardt.problem import working_copy

_MAX_TERMS = 20_000


class Formulas(tuple[list[Any], list[Any]]):
    """`(formulas, variables)`, and how good the formulas are on the rows that guided them."""

    deviation: float  # the root mean square difference from the model
    rmse: float | None  # against the labels, where `fit` kept some


def symbolic_formula(
    stack: KANStack,
    var: Sequence[Any] | None = None,
    normalizer: Sequence[Any] | None = None,
    output_normalizer: Sequence[Any] | None = None,
    x: Any = None,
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
    """
    from kan_kernels.symbolic import algebra, reading, snapping  # these load SymPy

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
    inputs = [
        trees.variable(i)
        if normalizer is None
        else trees.line(1 / std, trees.variable(i), -mean / std)
        for i, (mean, std) in enumerate(zip(means, stds, strict=True))
    ]
    rewriter, formulas, values = algebra.Rewriter(columns), [], []
    for index, tree in enumerate(reading.read_network(stack)):
        scale, shift = scales[index], shifts[index]
        tree = trees.substitute(tree, inputs)
        tree = tree if output_normalizer is None else trees.line(scale, tree, shift)
        target = Target(columns, outputs[:, index].numpy(force=True) * scale + shift)
        tree = rewriter.tidy(tree)
        if snap:
            known = None if labels is None else labels[:, index].numpy(force=True) * scale + shift
            tree = snapping.snap_to_labels(
                tree, target, known, torch.finfo(stack.dtype).eps, rewriter
            )
        formulas.append(algebra.to_sympy(tree, symbols, final=True))
        values.append((trees.evaluate(tree, columns) - shift) / scale)

    found = Formulas((formulas, symbols))
    written = torch.from_numpy(np.stack(values, 1))
    found.deviation = math.sqrt((written - outputs.cpu()).square().mean())
    found.rmse = None if labels is None else math.sqrt((written - labels.cpu()).square().mean())
    if verbose:
        error = "" if found.rmse is None else f"has an RMSE of {found.rmse:.2e}, and "
        print(f"the formula {error}differs from the model by {found.deviation:.2e}")
    return found


def make_symbols(var: Sequence[Any] | None, names: Sequence[str] | None, count: int) -> list[Any]:
    """Names become symbols as they are; none is parsed."""
    import sympy

    if var is None:
        var = names or [f"x_{index + 1}" for index in range(count)]
    given = [var] if isinstance(var, str | sympy.Expr) else list(var)
    symbols = [each if isinstance(each, sympy.Expr) else sympy.Symbol(str(each)) for each in given]
    if len(symbols) != count or len(set(symbols)) != count:
        raise ValueError(f"var must hold {count} different names, one for each column; got {given}")
    return symbols


def ex_round(expression: Any, digits: int) -> Any:
    """The expression with its decimal constants rounded to `digits` places, for display."""
    import sympy

    numbers = expression.atoms(sympy.Float)
    return expression.xreplace({n: sympy.Float(round(float(n), digits)) for n in numbers})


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


def _read_normalizer(name: str, pair: Sequence[Any] | None, count: int) -> Any:
    if pair is None:
        return np.zeros(count), np.ones(count)
    parts = [
        torch.as_tensor(part, dtype=torch.float64).flatten().numpy(force=True) for part in pair
    ]
    if len(parts) != 2 or any(len(part) != count for part in parts) or not parts[1].all():
        raise ValueError(f"{name} must be {count} means and {count} stds that are not 0")
    return parts
