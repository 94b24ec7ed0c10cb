"""A network as formulas."""

from collections.abc import Callable

from kan_kernels.layers.stack import KANStack
from kan_kernels.symbolic.conversion import applied
from kan_kernels.symbolic.expressions import Sum, add, mul, number, variable


def read_network(
    stack: KANStack, read_spline: Callable[[tuple[int, int, int], Sum], Sum] | None = None
) -> list[Sum]:
    """One formula for each output. `read_spline` gives a spline edge of its source's formula."""
    nodes = [variable(column) for column in stack.input_id]
    for level, block in enumerate(stack.blocks):
        assert block.splines.bias is not None
        biases = (block.splines.bias.detach().double() * block.gain).tolist()
        sums = [[number(bias)] if bias else [] for bias in biases]
        for (source, target, function), affine in block.symbolic.entries():
            sums[target].append(applied(function, affine.tolist(), nodes[source]))
        for source, target in block.mask.nonzero().tolist():
            assert read_spline is not None
            sums[target].append(read_spline((level, source, target), nodes[source]))
        products = (mul(*(add(*sums[index]) for index in factors)) for factors in block.factors)
        nodes = [
            add(product, number(offset)) if offset else product
            for product, offset in zip(products, block.offset.tolist(), strict=True)
        ]
    return nodes
