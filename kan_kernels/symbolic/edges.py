"""Choose a function for an edge, fix it, and free it again."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.datasets import Data
from kan_kernels.data.sampling import bounded_rows
from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.library import LIBRARY, FunctionLike, SymbolicFunction, find_function
from kan_kernels.layers.stack import KANStack, UndefinedEdge, check_defined
from kan_kernels.symbolic.curves import Curve, Range, fit_curves
from kan_kernels.workflow.data import points_for
from kan_kernels.workflow.marquardt.problem import working_copy

_FLAT = 1e-7  # an edge that varies by less than this share of its sum is float32's rounding
_TIE = 0.05  # of a score: closer ones count as equal, and the library's order decides
_ROWS_IN_A_BIN, _MOST_BINS = 15, 64  # of the test for what a spline has missed
_MISSED = 0.2  # the share of the model's error that an edge must be able to remove
_NOISE_SHARE = 0.9  # of the best curve's misfit to the labels, which is put down to other causes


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
    points = points_for(stack, x)
    curves = _ranked(stack, (l, i, j), points, read_library(lib), a_range, b_range, weight_simple)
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
    function, points = find_function(fun_name), points_for(stack, x)
    if not fit_params_bool:
        _fix(stack, (l, i, j), points, function, torch.tensor([1.0, 0.0, 1.0, 0.0]))
        return None
    curve = _ranked(stack, (l, i, j), points, [function], a_range, b_range, 0)[0]
    _fix(stack, (l, i, j), points, function, curve.affine)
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
    # Where one spline misses much, the others have bent to make up for it, so it goes first.
    wishes = ((edge, _wish(stack, edge, points)) for edge in spline_edges(stack))
    missed = {edge: wish.share if wish else 0 for edge, wish in wishes}
    for edge in sorted(missed, key=lambda edge: (edge[0], -missed[edge])):
        curves = _ranked(stack, edge, points, functions, a_range, b_range, weight_simple)
        outcome = f"left {edge} a spline: no function reaches r2 = {r2_threshold} and stays defined"
        for curve in (curve for curve in curves if max(curve.r2, 0) >= r2_threshold):
            try:
                _fix(stack, edge, points, curve.function, curve.affine)
            except UndefinedEdge:
                continue
            outcome = f"fixed {edge} to {curve.function.name}, r2 = {curve.r2:.7f}"
            break
        if verbose:
            print(outcome)


def spline_edges(stack: KANStack) -> list[tuple[int, int, int]]:
    levels = enumerate(stack.blocks)
    return [(level, i, j) for level, block in levels for i, j in block.mask.nonzero().tolist()]


def edge_points(stack: KANStack, edge: tuple[int, int, int], x: Tensor) -> tuple[Tensor, Tensor]:
    """An edge's inputs and outputs on the rows of x."""
    level, source, target = edge
    block, inputs = stack.block_with(*edge), stack.activations(x)[level][:, source].double()
    inputs = inputs[bounded_rows(inputs[:, None])]
    outputs = block.edge_values(source, inputs)[:, target]
    if not outputs.isfinite().all():
        raise UndefinedEdge(f"edge {edge} is NaN or infinite on some of this data")
    return inputs, outputs


def _ranked(
    stack: KANStack,
    edge: tuple[int, int, int],
    x: Tensor,
    functions: list[SymbolicFunction],
    a_range: Range,
    b_range: Range,
    weight_simple: float,
) -> list[Curve]:
    if not 0 <= weight_simple < 1:
        raise ValueError(f"weight_simple must be at least 0 and below 1, got {weight_simple!r}")
    inputs, outputs = edge_points(stack, edge, x)
    block = stack.blocks[edge[0]]
    sums = block.sums(stack.activations(x)[edge[0]])[:, edge[2]].detach().double()
    size = sums.std(correction=0) + outputs.abs().max() + 1e-6 * block.gain[edge[2]].abs()
    if outputs.std(correction=0) <= _FLAT * size:
        outputs = outputs.mean().expand_as(outputs)  # what the sparsity penalty or rounding left
    curves, noise = [], 0.0
    if wish := _wish(stack, edge, x):
        closer = fit_curves(wish.inputs, wish.outputs, functions, wish.weights, a_range, b_range)
        if (least := min((curve.misfit for curve in closer), default=math.inf)) < wish.bar:
            curves, noise = closer, _NOISE_SHARE * least
    curves = curves or fit_curves(inputs, outputs, functions, None, a_range, b_range)
    if not curves:
        names = ", ".join(function.name for function in functions)
        raise UndefinedEdge(f"none of {names} is defined on all the inputs of edge {edge}")
    simplicity = weight_simple / (1 - weight_simple) / 4  # 1 at the default
    best = min(curve.score(simplicity, noise) for curve in curves)
    return sorted(curves, key=lambda curve: (curve.score(simplicity, noise) - best) // _TIE)


class _Wish(NamedTuple):
    """What the labels want of an edge, if the rest of the model stays as it is."""

    inputs: Tensor
    outputs: Tensor
    weights: Tensor
    share: float  # of the model's error that a finer curve on this edge could remove
    bar: float  # the misfit that a curve must get below to do clearly better than the spline


@torch.no_grad()
def _wish(stack: KANStack, edge: tuple[int, int, int], x: Tensor) -> _Wish | None:
    """None unless the rows have labels, and the spline is too coarse to show what they want."""
    sample, (level, source, target) = stack.sample, edge
    if sample is None or sample.y is None or sample.classes or not torch.equal(sample.x.to(x), x):
        return None
    blocks, inputs = working_copy(stack.blocks[level:]), stack.activations(x)[level].double()

    def outputs(sums: Tensor) -> Tensor:
        values = blocks[0].nodes(sums)
        for block in blocks[1:]:
            values = block(values)
        return values

    sums = blocks[0].sums(inputs)
    step = torch.zeros_like(sums[0])
    step[target] = _FLAT * sums[:, target].abs().max()
    misses = sample.y.to(sums).reshape(len(x), -1) - outputs(sums)
    influence = (outputs(sums + step) - outputs(sums - step)) / (2 * step[target])
    weights, pulls = influence.square().sum(1), (influence * misses).sum(1)
    inputs, error, bins = (
        inputs[:, source],
        misses.square().sum(),
        min(len(x) // _ROWS_IN_A_BIN, _MOST_BINS),
    )
    places = inputs.argsort().argsort() * bins // len(x)
    removable = places.bincount(pulls).square() / places.bincount(weights)
    if not (share := float(removable.nansum() / error)) > _MISSED:
        return None
    weights = weights + _FLAT * weights.mean()
    wanted = blocks[0].edge_values(source, inputs)[:, target] + pulls / weights
    total = (wanted - wanted @ weights / weights.sum()).square() @ weights
    bar = ((pulls.square() / weights).sum() - _MISSED * error) / total
    return _Wish(inputs, wanted, weights, share, float(bar))


def _check_precision(
    stack: KANStack,
    edge: tuple[int, int, int],
    x: Tensor,
    function: SymbolicFunction,
    affine: Tensor,
) -> None:
    """The four numbers are in the data's units, where an offset can use up their digits."""
    if stack.dtype != torch.float32:
        return
    inputs, outputs = edge_points(stack, edge, x)
    a, b, c, d = affine.tolist()
    wanted = c * function.apply(a * inputs + b) + d
    spread = wanted.std(correction=0)
    is_shifted = inputs.abs().min() > 1e4 * inputs.std(correction=0)
    if is_shifted and (outputs - wanted).abs().mean() > 1e-3 * spread > 0:
        raise ValueError(
            f"float32 cannot hold {function.name} on edge {edge}, whose inputs vary little for "
            "their size: use model.double()"
        )


def _fix(
    stack: KANStack,
    edge: tuple[int, int, int],
    x: Tensor,
    function: SymbolicFunction,
    affine: Tensor,
) -> None:
    """All or nothing: this edge, and every symbolic one after it, must stay defined."""
    block: KANBlock = stack.block_with(*edge)
    edges, old_affine, mask = block.symbolic.edges, block.symbolic.affine, block.mask.clone()
    block.set_edge(int(edge[1]), int(edge[2]), (function, affine))
    try:
        check_defined(stack, x)
        _check_precision(stack, edge, x, function, affine)
    except BaseException:
        block.symbolic.edges, block.symbolic.affine = edges, old_affine
        block.mask.copy_(mask)
        raise
