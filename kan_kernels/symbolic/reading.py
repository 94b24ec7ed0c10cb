"""A network as expressions."""

from collections.abc import Callable

from kan_kernels.layers.stack import KANStack
from kan_kernels.symbolic.algebra import applied
from kan_kernels.symbolic.tree import Tree, add, free, mul, variable


def read_network(
    stack: KANStack, read_spline: Callable[[tuple[int, int, int], Tree], Tree] | None = None
) -> list[Tree]:
    """One tree for each output. `read_spline` gives a spline edge of its source's tree."""
    nodes = [variable(column) for column in stack.input_id]
    for level, block in enumerate(stack.blocks):
        assert block.splines.bias is not None
        biases = (block.splines.bias.detach().double() * block.gain).tolist()
        sums = [[free(bias)] if bias else [] for bias in biases]
        for (source, target, function), affine in block.symbolic.entries():
            sums[target].append(applied(function, affine, nodes[source]))
        for source, target in block.mask.nonzero().tolist():
            assert read_spline is not None
            sums[target].append(read_spline((level, source, target), nodes[source]))
        nodes = [
            add(mul(*(add(*sums[index]) for index in factors)), *([free(offset)] if offset else []))
            for factors, offset in zip(block.factors, block.offset.tolist(), strict=True)
        ]
    return nodes
