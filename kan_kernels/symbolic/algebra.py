"""Trees to SymPy and back, and the rewriting that removes redundant constants."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy

from kan_kernels.layers.library import BUILT_IN_NAMES, SymbolicFunction
from kan_kernels.symbolic import tree as trees
from kan_kernels.symbolic.tree import Array, Tree, add, call, exact, free, mul, power


class Unreadable(ValueError):
    """SymPy made something that a tree cannot hold, such as a complex number."""


def to_sympy(tree: Tree, symbols: Sequence[Any], final: bool = False) -> Any:
    """The user's own functions stay opaque, until the `final` formula."""
    kind, parts, value, label = tree
    if kind == "variable":
        return symbols[label]
    if kind == "free":
        return sympy.Float(value)
    if kind == "exact":
        return sympy.Rational(value).limit_denominator(1000) if label is None else label
    inner = [to_sympy(part, symbols, final) for part in parts]
    if kind != "call":
        return {"add": sympy.Add, "mul": sympy.Mul, "pow": sympy.Pow}[kind](*inner)
    if isinstance(label, str):
        return getattr(sympy, label)(*inner)
    return label.write(*inner) if final else _opaque(label)(*inner)


@functools.lru_cache(maxsize=256)
def _opaque(function: SymbolicFunction) -> Any:
    return sympy.Function(f"f{id(function)}", source=function)


def from_sympy(expression: Any, symbols: Sequence[Any]) -> Tree:
    if expression.is_Symbol:
        return trees.variable(symbols.index(expression))
    if expression.is_number:
        try:
            value = float(expression)
        except TypeError:
            value = math.nan
        if not math.isfinite(value):
            raise Unreadable(str(expression))
        return free(value) if expression.has(sympy.Float) else exact(value, expression)
    if expression.is_Add or expression.is_Mul:
        numbers = [part for part in expression.args if part.is_number]
        parts = [part for part in expression.args if not part.is_number]
        parts = [expression.func(*numbers), *parts] if numbers else parts
        return (add if expression.is_Add else mul)(*(from_sympy(part, symbols) for part in parts))
    inner = [from_sympy(part, symbols) for part in expression.args]
    if expression.is_Pow:
        return power(*inner)
    name = expression.func.__name__
    if name not in trees.FUNCTIONS and not hasattr(expression, "source"):
        raise Unreadable(name)
    return call(getattr(expression, "source", name), inner[0])


def applied(function: SymbolicFunction, affine: Any, argument: Tree) -> Tree:
    """`c·f(a·argument + b) + d`."""
    a, b, c, d = map(float, affine)
    if function.name == "0" or (c == 0 and function.domain == "real"):
        return free(d)
    return trees.line(c, trees.substitute(template(function), [trees.line(a, argument, b)]), d)


@functools.lru_cache(maxsize=256)
def template(function: SymbolicFunction) -> Tree:
    if function.name in BUILT_IN_NAMES and function.is_registered:
        symbol = sympy.Dummy()
        return from_sympy(function.write(symbol), [symbol])
    return call(function, trees.variable(0))


@functools.cache
def working_symbol(column: int, positive: bool) -> Any:
    return sympy.Symbol(f"v{column:03}", **({"positive": True} if positive else {}))


class Rewriter:
    """Rewrites trees, and keeps only the results that have the same values at `x`."""

    def __init__(self, x: Array, assume_positive: bool = False) -> None:
        self.x = np.ascontiguousarray(x[:, :: max(1, x.shape[1] // 64)])
        self.assumes_signs = assume_positive
        self.symbols = [
            working_symbol(column, assume_positive and bool((values > 0).all()))
            for column, values in enumerate(x)
        ]

    def through_sympy(self, tree: Tree, change: Any = None) -> Tree:
        try:
            expression = to_sympy(tree, self.symbols)
            new = from_sympy(change(expression) if change else expression, self.symbols)
        except (Unreadable, OverflowError):
            return tree
        return new if self.agree(tree, new) else tree

    def agree(self, old: Tree, new: Tree) -> bool:
        before, after = trees.evaluate(old, self.x), trees.evaluate(new, self.x)
        with np.errstate(all="ignore"):
            return bool(np.abs(after - before).max() <= 1e-9 * np.abs(before).max())

    def tidy(self, tree: Tree) -> Tree:
        """Merge constants, and move scales and quarter turns out of the functions."""
        for _ in range(2):
            tree = self.through_sympy(_distributed(tree))
            new = self._normal(tree)
            if new == tree or not self.agree(tree, new):
                return tree
            tree = new
        return self.through_sympy(_distributed(tree))

    def _normal(self, tree: Tree) -> Tree:
        if not tree.parts:
            return tree
        parts = [self._normal(part) for part in tree.parts]
        inner = parts[0]
        if tree.kind == "mul" and sum(not part.is_number for part in parts) > 1:
            return mul(*(self._factored(part) if part.kind == "add" else part for part in parts))
        if tree.kind == "pow" and parts[1].is_number:
            whole = parts[1].kind == "exact" and parts[1].value % 1 == 0
            scale, rest = self._scale_of(inner, signed=whole)
            if scale is not None and abs(parts[1].value * math.log(abs(scale))) < 200:
                return mul(free(scale ** parts[1].value), power(rest, parts[1]))
        if tree.label in ("log", "Abs", "sign"):
            scale, rest = self._scale_of(inner, signed=False)
            if scale is not None:
                plain = call(tree.label, rest)
                if tree.label == "log":
                    return add(free(math.log(scale)), plain)
                return mul(free(scale), plain) if tree.label == "Abs" else plain
        if tree.label in ("sin", "cos"):
            return _smallest_phase(tree.label, inner)
        if tree.kind in ("add", "mul"):
            return (add if tree.kind == "add" else mul)(*parts)
        return tree._replace(parts=tuple(parts))

    def _factored(self, tree: Tree) -> Tree:
        scale, rest = self._scale_of(tree, signed=True)
        return tree if scale is None else mul(free(scale), rest)

    def _scale_of(self, tree: Tree, signed: bool) -> tuple[float | None, Tree]:
        """The coefficient of the term that varies most, and the sum divided by that."""
        terms = trees.members(tree, "add")
        if not all(any(f.kind == "free" for f in trees.members(t, "mul")) for t in terms):
            return None, tree
        with np.errstate(all="ignore"):
            values = np.array([trees.evaluate(term, self.x) for term in terms])
            sizes = np.abs(values).max(1)
            # A vanishing term must keep its free coefficient, so that it can be dropped.
            lead = int(np.argmax((values.std(1) + 1e-9 * sizes) * (sizes > 1e-3 * sizes.max())))
        split = [trees.split_coefficient(term) for term in terms]
        scale = split[lead][0] if signed else abs(split[lead][0])
        if not 1e-150 < abs(scale) < 1e150:
            return None, tree
        return scale, add(*(
            mul(exact(value / scale) if index == lead else free(value / scale), *rest)
            for index, (value, rest) in enumerate(split)
        ))  # fmt: skip


def _distributed(tree: Tree) -> Tree:
    """With every number that multiplies a lone sum moved inside it."""
    if not tree.parts:
        return tree
    parts = [_distributed(part) for part in tree.parts]
    if tree.kind not in ("add", "mul"):
        return tree._replace(parts=tuple(parts))
    tree = (add if tree.kind == "add" else mul)(*parts)
    rest = [part for part in tree.parts if not part.is_number]
    if tree.kind == "mul" and len(rest) == 1 and rest[0].kind == "add":
        numbers = [part for part in tree.parts if part.is_number]
        return add(*(mul(*numbers, term) for term in rest[0].parts))
    return tree


def _smallest_phase(name: str, argument: Tree) -> Tree:
    terms = trees.members(argument, "add")
    phase = sum(term.value for term in terms if term.kind == "free")
    turns = round(phase / (math.pi / 2)) if math.isfinite(phase) else 0
    if not turns:
        return call(name, argument)
    rest = add(*(t for t in terms if t.kind != "free"), free(phase - turns * math.pi / 2))
    turns += name == "cos"
    return mul(exact(-1 if turns % 4 > 1 else 1), call("cos" if turns % 2 else "sin", rest))


def loosened(tree: Tree) -> Tree:
    """The same function, with a free coefficient on every term and a free constant in every sum."""

    def core(factor: Tree) -> Tree:
        if factor.kind == "add":
            return loosened(factor)
        if factor.kind == "call":
            return call(factor.label, loosened(factor.parts[0]))
        if factor.kind == "pow":
            base, exponent = factor.parts
            return power(loosened(base) if base.kind == "mul" else core(base), exponent)
        return mul(*map(core, factor.parts)) if factor.kind == "mul" else factor

    split = [trees.split_coefficient(term) for term in trees.members(tree, "add")]
    terms = [mul(free(value), *map(core, rest)) for value, rest in split if rest]
    return add(*terms, free(sum(value for value, rest in split if not rest)))
