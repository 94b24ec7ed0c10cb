"""`kanpiler`: a KAN from a formula."""

import functools
from collections.abc import Sequence
from typing import Any

from kan_kernels.models.kan import KAN
from kan_kernels.symbolic.features import check_formula
from kan_kernels.symbolic.formulas import make_symbols


def kanpiler(
    input_variables: Sequence[Any], expr: Any, grid: int = 5, k: int = 3, **options: Any
) -> KAN:
    """A KAN of symbolic edges that computes a formula.

    A fit tunes the formula's numbers. After `perturb`, splines also learn what it misses.

    Args:
        input_variables: a SymPy symbol or a name for each column. They become `feature_names`.
        expr: a SymPy expression in those, of arithmetic, powers and the built-in functions.
        grid, k, options: as in `KAN`, for the splines that may be added later.

    Returns:
        A model from `(rows, len(input_variables))` to `(rows, 1)`.

    Example:
        >>> import sympy
        >>> a, b = sympy.symbols("a b")
        >>> kk.kanpiler([a, b], a * sympy.sqrt(b) + 1)(torch.tensor([[2.0, 9.0]])).tolist()
        [[7.0]]
    """
    from kan_kernels.symbolic import compiling, conversion  # these load SymPy

    symbols = make_symbols(input_variables, None, len(input_variables))
    try:
        formula = conversion.from_sympy(check_formula("expr", expr, symbols), symbols)
    except conversion.Unreadable as error:
        raise ValueError(f"expr holds {error}, which no symbolic edge can compute") from None
    make = functools.partial(KAN, grid=grid, k=k, **options)
    model = compiling.compile_formula(formula, len(symbols), make)
    model.feature_names = [str(symbol) for symbol in symbols]
    return model
