"""Expressions as small immutable trees, which NumPy evaluates for many constants at once.

SymPy takes milliseconds to build an expression, and a search builds thousands.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kan_kernels.layers.library import SymbolicFunction

Array = NDArray[np.float64]
Path = tuple[int, ...]

# By SymPy's names.
FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "exp": np.exp,
    "log": np.log,
    "Abs": np.abs,
    "sign": np.sign,
    "tanh": np.tanh,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atanh": np.arctanh,
}


class Tree(NamedTuple):
    """`label` is a variable's column, a call's function, or an exact number's SymPy form."""

    kind: Literal["variable", "free", "exact", "add", "mul", "pow", "call"]
    parts: tuple["Tree", ...] = ()
    value: float = 0.0
    label: Any = None

    @property
    def is_number(self) -> bool:
        return self.kind in ("free", "exact")


def variable(column: int) -> Tree:
    return Tree("variable", label=column)


def free(value: Any) -> Tree:
    return Tree("free", value=float(value))


def exact(value: float, form: Any = None) -> Tree:
    """Without a SymPy `form`, the value must be a simple fraction."""
    return Tree("exact", value=float(value), label=form)


def _joined(kind: Literal["add", "mul"], parts: Sequence[Tree]) -> Tree:
    flat = tuple(inner for part in parts for inner in members(part, kind))
    return flat[0] if len(flat) == 1 else Tree(kind, flat) if flat else exact(kind == "mul")


def members(tree: Tree, kind: str) -> tuple[Tree, ...]:
    return tree.parts if tree.kind == kind else (tree,)


def add(*parts: Tree) -> Tree:
    return _joined("add", parts)


def mul(*parts: Tree) -> Tree:
    return _joined("mul", parts)


def power(base: Tree, exponent: float | Tree) -> Tree:
    if isinstance(exponent, Tree):
        return Tree("pow", (base, exponent))
    return base if exponent == 1 else Tree("pow", (base, exact(exponent)))


def call(function: str | SymbolicFunction, argument: Tree) -> Tree:
    """One of `FUNCTIONS`, or a function that the user added."""
    return Tree("call", (argument,), label=function)


def line(slope: Any, tree: Tree, intercept: Any) -> Tree:
    return add(mul(free(slope), tree), free(intercept))


def split_coefficient(term: Tree) -> tuple[float, list[Tree]]:
    factors = members(term, "mul")
    coefficient = float(np.prod([factor.value for factor in factors if factor.is_number]))
    return coefficient, [factor for factor in factors if not factor.is_number]


def walk(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Tree]]:
    yield path, tree
    for index, part in enumerate(tree.parts):
        yield from walk(part, (*path, index))


def replace(tree: Tree, path: Path, new: Tree) -> Tree:
    if not path:
        return new
    parts = list(tree.parts)
    parts[path[0]] = replace(parts[path[0]], path[1:], new)
    return tree._replace(parts=tuple(parts))


def map_leaves(tree: Tree, change: Callable[[Tree], Tree]) -> Tree:
    if not tree.parts:
        return change(tree)
    parts = tuple([map_leaves(part, change) for part in tree.parts])
    return Tree(tree.kind, parts, 0.0, tree.label)


def substitute(tree: Tree, variables: Sequence[Tree]) -> Tree:
    return map_leaves(tree, lambda leaf: variables[leaf.label] if leaf.kind == "variable" else leaf)


def columns(tree: Tree) -> frozenset[int]:
    return frozenset(part.label for _, part in walk(tree) if part.kind == "variable")


def constants(tree: Tree) -> Array:
    return np.array([part.value for _, part in walk(tree) if part.kind == "free"])


def with_constants(tree: Tree, values: Array) -> Tree:
    stream = iter(values)
    return map_leaves(tree, lambda leaf: free(next(stream)) if leaf.kind == "free" else leaf)


def size(tree: Tree) -> float:
    """How much there is to read. A fitted constant counts for more than an exact one."""
    own = {"variable": 1, "free": 2, "exact": 0.5, "call": 2, "pow": 0.5}.get(tree.kind, 0)
    return own + 0.5 * (tree.kind == "add") * len(tree.parts) + sum(map(size, tree.parts))


def skeleton_size(tree: Tree) -> float:
    """The size without the constants."""
    own = {"variable": 1, "call": 1.5, "pow": 0.5}.get(tree.kind, 0)
    return own + sum(map(skeleton_size, tree.parts))


def outline(tree: Tree) -> str:
    """Equal for trees that differ only in their free constants and their order."""
    parts = [outline(part) for part in tree.parts]
    head = f"{tree.value:.6g}" if tree.kind == "exact" else f"{tree.kind}{tree.label}"
    return f"{head}({','.join(parts if tree.kind == 'pow' else sorted(parts))})"


def evaluate(tree: Tree, x: Array, values: Array | None = None) -> Array:
    """At `(variables, rows)` points: `(rows,)`, or `(n, rows)` for `(n, constants)` values."""
    stream = None if values is None else iter(values.T[:, :, None])
    with np.errstate(all="ignore"):
        result = _evaluate(tree, x, stream)
    shape = x.shape[1:] if values is None else (len(values), x.shape[1])
    return result if np.shape(result) == shape else np.broadcast_to(result, shape)


def _evaluate(tree: Tree, x: Array, stream: Iterator[Array] | None) -> Any:
    kind, parts, value, label = tree
    if kind == "variable":
        return x[label]
    if not parts:
        return next(stream) if kind == "free" and stream is not None else np.float64(value)
    result = _evaluate(parts[0], x, stream)
    if kind == "call":
        if isinstance(label, str):
            return FUNCTIONS[label](result)
        return label.apply(torch.tensor(np.asarray(result))).numpy()
    if kind == "pow":
        exponent = parts[1].value if parts[1].kind == "exact" else _evaluate(parts[1], x, stream)
        return result**exponent
    for part in parts[1:]:
        other = _evaluate(part, x, stream)
        result = result + other if kind == "add" else result * other
    return result
