"""An expression as a network of symbolic edges, which computes exactly that expression."""

import math
from collections.abc import Callable
from typing import Any

import torch

from kan_kernels.layers.library import LIBRARY, SymbolicFunction
from kan_kernels.layers.stack import Stack
from kan_kernels.symbolic import tree as trees
from kan_kernels.symbolic.tree import Tree, call, mul

_CALLS = {"Abs": "abs", "sign": "sgn"} | {f"a{f}": f"arc{f}" for f in ("sin", "cos", "tan", "tanh")}
_POWERS = {1: "x", -1: "1/x", 0.5: "sqrt", -0.5: "1/sqrt(x)", 1.5: "x^1.5"}
_POWERS |= {n: f"x^{n}" for n in range(2, 6)} | {-n: f"1/x^{n}" for n in range(2, 6)}

# A sum is its constant and its edges: (the tree that the source node holds, function, a, b, c).
_Edge = tuple[Tree, SymbolicFunction, float, float, float]
_Sum = tuple[float, list[_Edge]]


def compile_tree(tree: Tree, columns: int, make: Callable[..., Stack]) -> Stack:
    """Work back from the output: each level's edges name the nodes that the level before holds."""
    levels: list[list[list[_Sum]]] = []
    holds = [[tree]]
    while not levels or any(node.kind != "variable" for node in holds[0]):
        levels.insert(0, [_sums_of(node) for node in holds[0]])
        sources = [edge[0] for node in levels[0] for _, edges in node for edge in edges]
        holds.insert(0, sorted(dict.fromkeys(sources), key=lambda node: len(_sums_of(node)) > 1))
    holds[0] = [trees.variable(column) for column in range(columns)]
    arities = [[], *([len(node) for node in level if len(node) > 1] for level in levels)]
    width = [[len(held) - len(own), len(own)] for held, own in zip(holds, arities, strict=True)]
    stack = make(width, mult_arity=arities)
    for block, level, held in zip(stack.blocks, levels, holds, strict=False):
        block.mask.fill_(False)
        for target, (constant, edges) in enumerate(each for node in level for each in node):
            bias: Any = block.splines.bias
            bias.data[target] = constant
            for source, function, a, b, c in edges:
                affine = torch.tensor([a, b, c, 0], dtype=torch.float64)
                block.set_edge(held.index(source), target, (function, affine))
    stack.is_fitted = True
    return stack


def _sums_of(node: Tree) -> list[_Sum]:
    coefficient, factors = trees.split_coefficient(node)
    if len(factors) < 2:
        return [_sum_of(node)]
    return [_sum_of(mul(trees.free(coefficient), factors[0])), *map(_sum_of, factors[1:])]


def _sum_of(tree: Tree) -> _Sum:
    constant = 0.0
    edges: dict[Tree, _Edge] = {}
    for term in trees.members(tree, "add"):
        c, factors = trees.split_coefficient(term)
        if not factors:
            constant += c
            continue
        function, argument = _outermost(mul(*factors))
        a, source, b = _affine_part(argument)
        while source in edges:  # two nodes have only one edge between them, so copy the source
            source = Tree("add", (source, trees.exact(0)))
        edges[source] = (source, function, a, b, c)
    return constant, list(edges.values())


def _outermost(tree: Tree) -> tuple[SymbolicFunction, Tree]:
    if tree.kind == "call":
        name = tree.label
        return LIBRARY[_CALLS.get(name, name)] if isinstance(name, str) else name, tree.parts[0]
    if tree.kind != "pow":
        return LIBRARY["x"], tree
    base, exponent = tree.parts
    if exponent.is_number and exponent.value in _POWERS:
        return LIBRARY[_POWERS[exponent.value]], base
    if exponent.is_number and exponent.value % 1 == 0:  # the base may be negative
        part = math.copysign(5, exponent.value)
        return LIBRARY["x"], mul(trees.power(base, part), trees.power(base, exponent.value - part))
    logarithm = trees.free(math.log(base.value)) if base.is_number else call("log", base)
    return LIBRARY["exp"], mul(exponent, logarithm)


def _affine_part(tree: Tree) -> tuple[float, Tree, float]:
    split = [trees.split_coefficient(term) for term in trees.members(tree, "add")]
    varying = [(value, rest) for value, rest in split if rest]
    if len(varying) != 1:
        return 1.0, tree, 0.0
    return varying[0][0], mul(*varying[0][1]), sum(value for value, rest in split if not rest)
