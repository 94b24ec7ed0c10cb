"""Tell from a function's derivatives how its inputs combine, before any formula is known.

The tests are those of AI Feynman (Udrescu and Tegmark, 2020) and KAN 2.0 (Liu et al., 2024). Each
must hold on nine rows in ten, and depends on the units of neither the inputs nor the output.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from kan_kernels.data.datasets import read_inputs
from kan_kernels.data.tables import Table
from kan_kernels.functional.derivatives import batch_hessian, batch_jacobian
from kan_kernels.symbolic.features import check_formula
from kan_kernels.symbolic.formulas import make_symbols

if TYPE_CHECKING:
    from sympy import Expr

Function = Callable[[Tensor], Tensor]
Group = Sequence[int]
Columns = frozenset[int]

_MOST_ROWS = 0.9  # not all, as a few may lie at a pole, a kink or a zero of the gradient
_LEAST_SLOPE = 1e-2  # of the steepest input's: the direction of a smaller slope is mostly noise


class Separation(TypedDict):
    """The result of `detect_separability`, under pykan's keys."""

    groups: list[list[int]]
    n_groups: int
    hessian: Tensor


class Tree(NamedTuple):
    """Columns that act on the output through a single quantity, and the parts that make it."""

    columns: list[int]
    parts: list["Tree"]
    kind: str  # "sum", "product", "separable" for any function of a sum, or "" if none is known


def detect_separability(
    model: Function, x: Table, mode: str = "add", score_th: float = 1e-2
) -> Separation:
    """Split the inputs into as many groups as the function is a sum, or a product, over.

    Args:
        model: a model or a torch function, from `(rows, in)` to `(rows, 1)` or `(rows,)`.
        x: `(rows, in)` points.
        mode: "add" for a sum, or "mul" for a product.
        score_th: two inputs interact from this ratio of their mixed derivative to the gradient.

    Returns:
        The columns' "groups", their number "n_groups", and the `(in, in)` ratios as "hessian".

    Example:
        >>> f = lambda x: x[:, 0] * x[:, 2] + x[:, 1].exp()
        >>> kk.hypothesis.detect_separability(f, torch.rand(50, 3))["groups"]
        [[0, 2], [1]]
    """
    scores = _interactions(model, read_points(model, x), mode)
    pairs = [frozenset(pair) for pair in (scores >= score_th).nonzero().tolist()]
    alone = [frozenset([column]) for column in range(len(scores))]
    groups = sorted(map(sorted, _unions([*pairs, *alone], lambda a, b: bool(a & b))))
    return {"groups": groups, "n_groups": len(groups), "hessian": scores}


def test_separability(
    model: Function, x: Table, groups: Sequence[Group], mode: str = "add", threshold: float = 1e-2
) -> bool:
    """Whether the function is a sum, or a product, of one function for each group.

    Args:
        model, x, mode: as for `detect_separability`.
        groups: lists of columns. The columns that are left form one more group.
        threshold: the `score_th` of `detect_separability`.

    Example:
        >>> f = lambda x: (1 + x[:, 0] + x[:, 1]) * x[:, 2].exp()
        >>> kk.hypothesis.test_separability(f, torch.rand(50, 3), [[0, 1], [2]], "mul")
        True
    """
    points = read_points(model, x)
    return bool((_interactions(model, points, mode)[_apart(groups, points)] < threshold).all())


def test_general_separability(
    model: Function, x: Table, groups: Sequence[Group], threshold: float = 1e-2
) -> bool:
    """Whether these groups act only through a sum, as in `F(g(x₁, x₂) + h(x₃))` for any F.

    Args:
        model, x: as for `detect_separability`.
        groups: lists of columns.
        threshold: the bound on the mixed derivatives of the logarithm of two slopes' ratio.

    Example:
        >>> f = lambda x: torch.tanh(x[:, 0] * x[:, 1] + x[:, 2])
        >>> kk.hypothesis.test_general_separability(f, torch.rand(50, 3), [[0, 1], [2]])
        True
    """
    points = read_points(model, x)
    apart, members = _apart(groups, points), [column for group in groups for column in group]
    sizes = _bound(_slopes(model, points))
    steepest = max(members, key=lambda column: float(sizes[column]))
    for column in members:
        if column == steepest or sizes[column] <= _LEAST_SLOPE * sizes[steepest]:
            continue

        def log_ratio(rows: Tensor, column: int = column) -> Tensor:  # F' cancels in it
            slopes = batch_jacobian(model, rows, create_graph=True)
            return (slopes[:, column] / slopes[:, steepest]).abs().log()

        if not (_bound(_curvatures(log_ratio, points))[apart] < threshold).all():
            return False
    return True


def test_symmetry(model: Function, x: Table, group: Group, dependence_th: float = 1e-3) -> bool:
    """Whether a group acts only through one quantity, as x₁ and x₂ do in `F(h(x₁, x₂), x₃)`.

    Args:
        model, x: as for `detect_separability`.
        group: a list of columns.
        dependence_th: the angle in radians by which the group's gradient may turn, when another
            input moves by its standard deviation.

    Example:
        >>> f = lambda x: (x[:, 0] + x[:, 1] ** 2) ** (1 + x[:, 2])
        >>> [kk.hypothesis.test_symmetry(f, torch.rand(50, 3), [0, other]) for other in (1, 2)]
        [True, False]
    """
    points = read_points(model, x)
    _apart([group], points)
    slopes, curvatures = _slopes(model, points), _curvatures(model, points)
    return not _turning(slopes, curvatures, frozenset(group), dependence_th)


def test_symmetry_var(
    model: Function, x: Table, input_vars: Sequence["str | Expr"], symmetry_var: "Expr"
) -> Tensor:
    """How well a formula stands for the inputs in it, as b/c does in `F(a, b/c)`.

    Args:
        model, x: as for `detect_separability`.
        input_vars: a SymPy symbol or a name for each column.
        symmetry_var: a SymPy expression in those.

    Returns:
        `(rows,)`: the size of the cosine between the function's and the formula's gradients, by
        those inputs. It is 1 in every row if the formula is right.

    Example:
        >>> import sympy
        >>> a, b = sympy.symbols("a b")
        >>> f, x = lambda x: torch.exp(x[:, 0] / x[:, 1]), 1 + torch.rand(50, 2)
        >>> bool(kk.hypothesis.test_symmetry_var(f, x, [a, b], a / b).min() > 0.999)
        True
    """
    import sympy

    points = read_points(model, x)
    symbols = make_symbols(input_vars, None, points.shape[1])
    formula = check_formula("symmetry_var", symmetry_var, symbols)
    used = [column for column, symbol in enumerate(symbols) if formula.has(symbol)]
    if len(used) < 2:
        raise ValueError(f"symmetry_var must combine at least two inputs, got {formula}")
    gradient = [formula.diff(symbols[column]) for column in used]
    columns = sympy.lambdify(symbols, gradient, dummify=True)(*points.numpy(force=True).T)
    guessed = torch.tensor(np.stack(np.broadcast_arrays(*columns), -1)).to(points)
    own = _directions(_slopes(model, points)[:, used])
    return (_directions(guessed * points.std(0)[used]) * own).sum(1).abs()


def find_tree(model: Function, x: Table, sym_th: float, sep_th: float) -> Tree:
    """Nest the groups that pass `test_symmetry`, and tell how each one's parts are joined."""
    points = read_points(model, x)
    slopes, curvatures = _slopes(model, points), _curvatures(model, points)
    sizes = _bound(slopes)
    everything = frozenset((sizes > _LEAST_SLOPE * sizes.max()).nonzero()[:, 0].tolist())
    if not everything:
        raise ValueError("the function is constant on most rows of x, so it has no structure")

    def smallest_group(columns: Columns) -> Columns:
        """Any symmetric group around these columns holds the inputs that turn their gradient."""
        more = _turning(slopes, curvatures, columns, sym_th) & everything
        return smallest_group(columns | more) if more else columns

    # Groups overlap where the order is free, as in a + b + c. Such groups make one node.
    smallest = (smallest_group(frozenset(pair)) for pair in itertools.combinations(everything, 2))
    nodes = _unions(smallest, lambda a, b: bool(a & b and a - b and b - a))
    nodes |= {frozenset([column]) for column in everything}

    def kind_of(groups: list[list[int]], is_whole: bool) -> str:
        for mode, kind in (("add", "sum"), ("mul", "product")) if is_whole else ():
            if test_separability(model, points, groups, mode, sep_th):
                return kind
        return "separable" if test_general_separability(model, points, groups, sep_th) else ""

    def tree_of(columns: Columns) -> Tree:
        inside = [node for node in nodes if node < columns]
        largest = [node for node in inside if not any(node < other for other in inside)]
        parts = [tree_of(node) for node in sorted(largest, key=min)]
        groups = [part.columns for part in parts]
        return Tree(sorted(columns), parts, kind_of(groups, columns == everything) if parts else "")

    return tree_of(everything)


def read_points(model: Function, x: Table) -> Tensor:
    device, names = getattr(model, "device", None), getattr(model, "feature_names", None)
    points = read_inputs("x", x, None, device, names)
    if len(points) < 2:
        raise ValueError("x needs several rows, as their spread is each input's unit")
    return points


def _slopes(function: Function, points: Tensor) -> Tensor:
    """`(rows, in)` first derivatives, with each input in units of its standard deviation."""
    slopes = batch_jacobian(function, points) * points.std(0)
    if slopes.isfinite().all(1).float().mean() < 0.5:
        raise ValueError("the function has no finite gradient on most rows of x")
    return slopes.nan_to_num(0, 0, 0)


def _curvatures(function: Function, points: Tensor) -> Tensor:
    """`(rows, in, in)` second derivatives, in the same units."""
    spreads = points.std(0)
    return batch_hessian(function, points) * spreads * spreads[:, None]


def _bound(values: Tensor) -> Tensor:
    """The size that most rows stay within."""
    return values.abs().nanquantile(_MOST_ROWS, 0)


def _directions(vectors: Tensor) -> Tensor:
    return vectors / vectors.norm(dim=-1, keepdim=True)


def _interactions(model: Function, points: Tensor, mode: str) -> Tensor:
    if mode not in ("add", "mul"):
        raise ValueError(f'mode must be "add" or "mul", got {mode!r}')
    function = model if mode == "add" else lambda rows: model(rows).abs().log()
    steepness = _slopes(function, points).norm(dim=1)
    return _bound(_curvatures(function, points) / steepness[:, None, None]).nan_to_num(0)


def _turning(slopes: Tensor, curvatures: Tensor, group: Columns, threshold: float) -> Columns:
    """The other inputs on which the direction of the group's gradient depends."""
    own, changes = slopes[:, list(group)], curvatures[:, list(group)]
    along = _directions(own)[..., None]
    across = changes - along * (along * changes).sum(1, keepdim=True)
    angles = _bound(across.norm(dim=1) / own.norm(dim=1, keepdim=True))
    return frozenset((angles >= threshold).nonzero()[:, 0].tolist()) - group


def _apart(groups: Sequence[Group], points: Tensor) -> Tensor:
    """`(in, in)`: which columns lie in different groups. Raises if these are no groups of them."""
    count, members = points.shape[1], [column for group in groups for column in group]
    if not members or len(set(members) & set(range(count))) != len(members):
        raise ValueError(f"groups must hold different columns from 0 to {count - 1}, got {groups}")
    labels = torch.full((count,), -1, device=points.device)
    for label, group in enumerate(groups):
        labels[list(group)] = label
    return labels != labels[:, None]


def _unions(
    sets: Iterable[Columns], are_linked: Callable[[Columns, Columns], bool]
) -> set[Columns]:
    """The union of each cluster of sets that links connect."""
    unions, left = set(), set(sets)
    while left:
        cluster = [left.pop()]
        for member in cluster:  # it grows as the loop runs
            linked = {other for other in left if are_linked(member, other)}
            cluster += linked
            left -= linked
        unions.add(frozenset().union(*cluster))
    return unions
