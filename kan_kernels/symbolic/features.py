"""Extra input columns, from formulas of the given ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kan_kernels.data.datasets import Data, read_inputs
from kan_kernels.data.tables import Table, column_names
from kan_kernels.symbolic.formulas import make_symbols


def augment_input(orig_vars: Sequence[Any], aux_vars: Sequence[Any], x: Data) -> Any:
    """A copy of x with a column for each formula, in front of its own.

    A quantity that you expect to matter, such as a ratio, can save the network a layer.

    Args:
        orig_vars: a SymPy symbol or a name for each column of x. A data frame that has these
            names is read by them.
        aux_vars: SymPy expressions in those.
        x: `(rows, in)` points, or a dictionary as from `create_dataset`.

    Returns:
        A tensor of `(rows, len(aux_vars) + in)`, or a dictionary of such.

    Example:
        >>> import sympy
        >>> a, b = sympy.symbols("a b")
        >>> kk.augment_input([a, b], [a / b], torch.tensor([[1.0, 4.0]])).tolist()
        [[0.25, 1.0, 4.0]]
    """
    import sympy

    symbols = make_symbols(orig_vars, None, len(orig_vars))
    formulas = [check_formula("aux_vars", formula, symbols) for formula in aux_vars]
    functions = [sympy.lambdify(symbols, formula, dummify=True) for formula in formulas]
    names = [str(symbol) for symbol in symbols]

    def augmented(name: str, table: Table) -> Tensor:
        order = names if set(column_names(table) or ()) == set(names) else None
        rows = read_inputs(name, table, len(symbols), None, order)
        extra = np.empty((len(rows), len(formulas)))
        for index, function in enumerate(functions):
            with np.errstate(all="ignore"):
                values = function(*rows.double().numpy(force=True).T)
            if np.iscomplexobj(values) or not np.isfinite(values).all():
                raise ValueError(f"{formulas[index]} is not a real number on all rows of {name}")
            extra[:, index] = values
        return torch.cat([torch.from_numpy(extra).to(rows), rows], 1)

    if not isinstance(x, Mapping):
        return augmented("x", x)
    return {key: augmented(key, x[key]) if key.endswith("_input") else x[key] for key in x}


def check_formula(name: str, formula: Any, symbols: Sequence[Any]) -> Any:
    """A SymPy expression or a number, as an expression in these symbols. Text is not parsed."""
    import sympy

    if not isinstance(formula, sympy.Expr | int | float):
        raise TypeError(f"{name} takes SymPy expressions, got {formula!r}")
    expression = sympy.sympify(formula)
    if unknown := expression.free_symbols - set(symbols):
        raise ValueError(f"{name} uses {sorted(map(str, unknown))}, which are not among {symbols}")
    return expression
