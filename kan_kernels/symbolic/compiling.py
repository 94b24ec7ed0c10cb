"""A formula as a network of symbolic edges, which computes exactly that formula."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from kan_kernels.layers.library import LIBRARY, SymbolicFunction
from kan_kernels.layers.stack import Stack
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.expressions import Call, Factor, Sum, Term

_CALLS = {"Abs": "abs", "sign": "sgn"} | {f"a{f}": f"arc{f}" for f in ("sin", "cos", "tan", "tanh")}
_HIGHEST_POWER = 5  # in the library
_POWERS = {1: "x", -1: "1/x", 0.5: "sqrt", -0.5: "1/sqrt(x)", 1.5: "x^1.5"}
_POWERS |= {n: f"x^{n}" for n in range(2, _HIGHEST_POWER + 1)}
_POWERS |= {-n: f"1/x^{n}" for n in range(2, _HIGHEST_POWER + 1)}


class _Edge(NamedTuple):
    """`c·function(a·source + b)`."""

    source: Sum  # what the node at its start holds
    function: SymbolicFunction
    a: float
    b: float
    c: float


class _EdgeSum(NamedTuple):
    constant: float
    edges: list[_Edge]


def compile_formula(formula: Sum, columns: int, make: Callable[..., Stack]) -> Stack:
    """Work back from the output: each level's edges name the nodes that the level before holds."""
    inputs = [ex.variable(column) for column in range(columns)]
    levels: list[list[list[_EdgeSum]]] = []
    holds = [[formula]]
    while not levels or any(node not in inputs for node in holds[0]):
        levels.insert(0, [_sums_of(node) for node in holds[0]])
        sources = [edge.source for node in levels[0] for each in node for edge in each.edges]
        holds.insert(0, sorted(dict.fromkeys(sources), key=lambda node: len(_sums_of(node)) > 1))
    holds[0] = inputs
    arities = [[], *([len(node) for node in level if len(node) > 1] for level in levels)]
    width = [[len(held) - len(own), len(own)] for held, own in zip(holds, arities, strict=True)]
    stack = make(width, mult_arity=arities)
    for block, level, held in zip(stack.blocks, levels, holds, strict=False):
        block.mask.fill_(False)
        assert block.splines.bias is not None
        for target, (constant, edges) in enumerate(each for node in level for each in node):
            block.splines.bias.data[target] = constant
            for source, function, a, b, c in edges:
                affine = torch.tensor([a, b, c, 0], dtype=torch.float64)
                block.set_edge(held.index(source), target, (function, affine))
    stack.is_fitted = True
    return stack


def _sums_of(node: Sum) -> list[_EdgeSum]:
    """The sums whose product is the node."""
    if len(node.terms) != 1 or len(node.terms[0].factors) < 2:
        return [_sum_of(node)]
    coefficient, (first, *others), _ = node.terms[0]
    parts = [Sum((Term(coefficient, (first,)),)), *map(ex.product, others)]
    return list(map(_sum_of, parts))


def _sum_of(part: Sum) -> _EdgeSum:
    constant = 0.0
    edges: dict[Sum, _Edge] = {}
    for c, factors, _ in part.terms:
        if not factors:
            constant += c
            continue
        function, argument = _outermost(factors)
        a, source, b = _affine_part(argument)
        while source in edges:  # two nodes have only one edge between them, so copy the source
            source = ex.add(source, ex.number(0))
        edges[source] = _Edge(source, function, a, b, c)
    return _EdgeSum(constant, list(edges.values()))


def _outermost(factors: tuple[Factor, ...]) -> tuple[SymbolicFunction, Sum]:
    """The product as one function of the library, and its argument."""
    if len(factors) > 1:
        return LIBRARY["x"], ex.product(*factors)
    base, exponent, _ = factors[0]
    if isinstance(base, Call) and exponent == 1:
        name = base.function
        return LIBRARY[_CALLS.get(name, name)] if isinstance(name, str) else name, base.argument
    plain = base if isinstance(base, Sum) else ex.product(Factor(base))
    if exponent in _POWERS:
        return LIBRARY[_POWERS[exponent]], plain
    if exponent % 1 == 0:  # the base may be negative
        part = math.copysign(_HIGHEST_POWER, exponent)
        return LIBRARY["x"], ex.product(Factor(base, part), Factor(base, exponent - part))
    return LIBRARY["exp"], ex.mul(ex.number(exponent), ex.call("log", plain))


def _affine_part(part: Sum) -> tuple[float, Sum, float]:
    varying = [term for term in part.terms if term.factors]
    if len(varying) != 1:
        return 1.0, part, 0.0
    constant = sum(term.coefficient for term in part.terms if not term.factors)
    return varying[0].coefficient, ex.product(*varying[0].factors), constant
