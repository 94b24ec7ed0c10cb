"""Choose a function for an edge, fix it, and free it again."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.datasets import Data
from kan_kernels.layers.library import LIBRARY, FunctionLike, SymbolicFunction, find_function
from kan_kernels.layers.stack import KANStack, UndefinedEdge
from kan_kernels.symbolic.curves import Range
from kan_kernels.symbolic.layer import SymbolicLayer
from kan_kernels.workflow.data import points_for


class Suggestion(NamedTuple):
    name: str
    function: SymbolicFunction
    r2: float
    complexity: float


def read_library(lib: Iterable[FunctionLike] | None) -> list[SymbolicFunction]:
    if lib is None:
        return list(LIBRARY.values())
    functions = list(dict.fromkeys(map(find_function, [lib] if isinstance(lib, str) else lib)))
    if not functions:
        raise ValueError("lib must name at least one function")
    return functions


def suggest_symbolic(
    stack: KANStack,
    l: int,  # noqa: E741
    i: int,
    j: int,
    a_range: Range = None,
    b_range: Range = None,
    lib: Iterable[FunctionLike] | None = None,
    topk: int = 5,
    verbose: bool = True,
    weight_simple: float = 0.8,
    x: Data | None = None,
) -> Suggestion:
    """The function f of `lib` for which `c·f(a·x + b) + d` best fits an edge.

    Args:
        l, i, j: the edge's layer, its source node and its target sum.
        a_range, b_range: `(low, high)` limits on a and b; none by default.
        lib: names or functions to choose from; by default the whole library.
        topk: how many of the best to print, if `verbose`.
        weight_simple: from 0 to below 1; a larger one favours simpler functions.
        x: `(rows, in)` inputs to judge on; by default the rows that `fit` kept.

    Example:
        >>> x = np.linspace(-1, 1, 100)
        >>> model = kk.KAN([1, 1], grid=10, seed=0)
        >>> _ = model.fit(x, np.sin(3 * x), progress=False)
        >>> model.suggest_symbolic(0, 0, 0, verbose=False).name
        'sin'
    """
    stack.block_with(l, i, j)
    layer = SymbolicLayer(stack, l, points_for(stack, x))
    (curves,) = layer.ranked([(i, j)], read_library(lib), a_range, b_range, weight_simple)
    if verbose:
        print(f"{'function':<12}{'r2':>14}{'complexity':>12}")
        for function, _, r2, _ in curves[: positive_int("topk", topk)]:
            print(f"{function.name:<12}{r2:>14.9f}{function.complexity:>12g}")
    best = curves[0].function
    return Suggestion(best.name, best, curves[0].r2, best.complexity)


def fix_symbolic(
    stack: KANStack,
    l: int,  # noqa: E741
    i: int,
    j: int,
    fun_name: FunctionLike,
    fit_params_bool: bool = True,
    a_range: Range = None,
    b_range: Range = None,
    verbose: bool = True,
    x: Data | None = None,
) -> float | None:
    """Replace edge (l, i, j) by `c·f(a·x + b) + d`, and return the fit's R².

    The four numbers stay trainable, as new parameters: make any optimiser of your own afresh.

    Args:
        l, i, j: the edge's layer, its source node and its target sum.
        fun_name: f, as a name in the library or an element-wise torch function.
        fit_params_bool: if False, the edge becomes plain `f(x)`, and nothing is returned.
        a_range, b_range: `(low, high)` limits on a and b; none by default.
        x: `(rows, in)` inputs to fit on; by default the rows that `fit` kept.

    Example:
        >>> model = kk.KAN([1, 1], seed=0)
        >>> model.fix_symbolic(0, 0, 0, "x^2", fit_params_bool=False)
        >>> model(torch.tensor([[3.0]])).item()
        9.0
    """
    stack.block_with(l, i, j)
    function, layer = find_function(fun_name), SymbolicLayer(stack, l, points_for(stack, x))
    if not fit_params_bool:
        layer.fix(int(i), int(j), function, torch.tensor([1.0, 0.0, 1.0, 0.0]))
        return None
    ((curve,),) = layer.ranked([(i, j)], [function], a_range, b_range, 0)
    layer.fix(int(i), int(j), function, curve.affine)
    if verbose:
        print(f"fixed ({l}, {i}, {j}) to {function.name}, r2 = {curve.r2:.7f}")
    return curve.r2


def unfix_symbolic(stack: KANStack, l: int, i: int, j: int) -> None:  # noqa: E741
    """Give an edge its spline back, as it was when the edge was fixed.

    Args:
        l, i, j: the edge.

    Example:
        >>> model = kk.KAN([1, 1])
        >>> model.fix_symbolic(0, 0, 0, "sin", fit_params_bool=False)
        >>> model.unfix_symbolic(0, 0, 0)
    """
    stack.block_with(l, i, j).set_edge(i, j, None)


def unfix_symbolic_all(stack: KANStack) -> None:
    """Give every symbolic edge its spline back.

    Example:
        >>> kk.KAN([2, 1]).unfix_symbolic_all()
    """
    for block in stack.blocks:
        for source, target, _ in list(block.symbolic.edges):
            block.set_edge(source, target, None)


def auto_symbolic(
    stack: KANStack,
    a_range: Range = None,
    b_range: Range = None,
    lib: Iterable[FunctionLike] | None = None,
    verbose: int = 1,
    weight_simple: float = 0.8,
    r2_threshold: float = 0.0,
    x: Data | None = None,
) -> None:
    """Fix every spline edge to its best function, as `suggest_symbolic` ranks them.

    Args:
        r2_threshold: an edge whose best function has a lower R² stays a spline.
        a_range, b_range, lib, weight_simple, x: as in `suggest_symbolic`.

    Example:
        >>> x = np.linspace(-1, 1, 100)
        >>> model = kk.KAN([1, 1], seed=0).double()
        >>> _ = model.fit(x, x**2, progress=False)
        >>> model.auto_symbolic()
        fixed (0, 0, 0) to x^2, r2 = 1.0000000
    """
    functions, points = read_library(lib), points_for(stack, x)
    for level in range(len(stack.blocks)):
        layer = SymbolicLayer(stack, level, points)
        edges = layer.spline_edges()
        rankings = layer.ranked(edges, functions, a_range, b_range, weight_simple)
        for (i, j), curves in zip(edges, rankings, strict=True):
            edge = (level, i, j)
            outcome = f"left {edge} a spline: no defined function reaches r2 = {r2_threshold}"
            for curve in (curve for curve in curves if max(curve.r2, 0) >= r2_threshold):
                try:
                    layer.fix(i, j, curve.function, curve.affine)
                except UndefinedEdge:
                    continue
                outcome = f"fixed {edge} to {curve.function.name}, r2 = {curve.r2:.7f}"
                break
            if verbose:
                print(outcome)


def spline_edges(stack: KANStack) -> list[tuple[int, int, int]]:
    levels = enumerate(stack.blocks)
    return [(level, i, j) for level, block in levels for i, j in block.mask.nonzero().tolist()]
