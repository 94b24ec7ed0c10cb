"""Reorder a hidden level's nodes, or make room for more. The function stays."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from kan_kernels.data.sampling import seeded
from kan_kernels.data.tables import Table
from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.layers.stack import KANStack, check_plain_weights
from kan_kernels.workflow.building import node_places
from kan_kernels.workflow.importance import importance

_SWEEPS = 8  # over the levels; the order of a network that is small enough to plot settles sooner


def swap(stack: KANStack, l: int, i1: int, i2: int) -> None:  # noqa: E741
    """Exchange two nodes in place. The function stays; make any optimiser afresh.

    Args:
        l: the hidden level, from 1 to `depth - 1`.
        i1, i2: two of its sums, or two of its products.

    Example:
        >>> kk.KAN([2, 3, 1]).swap(1, 0, 2)
    """
    block = block_before(stack, l)
    order = list(range(block.out_features))
    if i1 not in order or i2 not in order:
        raise IndexError(f"level {l} has the nodes 0 to {order[-1]}, got {i1} and {i2}")
    if (i1 < block.plain_count) != (i2 < block.plain_count):
        raise ValueError("a sum cannot change places with a product: the sums come first")
    order[i1], order[i2] = order[i2], order[i1]
    arrange(stack, l, order)


def auto_swap(stack: KANStack, x: Table | None = None) -> None:
    """Reorder the hidden nodes in place, so that `plot` shows connected ones close together.

    Each node moves to the mean place of its neighbours, weighted by the edges' importance. The
    function stays; make any optimiser afresh.

    Args:
        x: `(rows, in)` points to score the edges on; by default those that `fit` kept.

    Example:
        >>> kk.KAN([4, 3, 2]).auto_swap()
    """
    blocks = stack.blocks
    links = [
        torch.stack([scores[:, list(factors)].sum(1) for factors in block.factors], 1).cpu()
        for block, scores in zip(blocks, importance(stack, x).edges, strict=True)
    ]
    places = [node_places(len(links[0])), *(node_places(link.shape[1]) for link in links)]
    for sweep in range(_SWEEPS):
        for level in range(1, len(blocks)):
            # The first sweep follows the inputs alone, as the later levels are still in disorder.
            out = links[level] * (sweep > 0)
            weights = torch.cat([links[level - 1].T, out], 1).double()
            centres = weights @ torch.cat([places[level - 1], places[level + 1]]) / weights.sum(1)
            centres = centres.nan_to_num(1)  # unconnected nodes go last
            centres[blocks[level - 1].plain_count :] += 2  # and products stay behind the sums
            places[level][centres.argsort(stable=True)] = node_places(len(centres))
    for level in range(1, len(blocks)):
        arrange(stack, level, places[level].argsort().tolist())


def block_before(stack: KANStack, level: int) -> KANBlock:
    """The block whose nodes are this hidden level."""
    if level not in range(1, len(stack.layers)):
        raise IndexError(
            f"level {level!r} is not hidden: 0 is the inputs, and {len(stack.layers)} the outputs"
        )
    return stack.blocks[level - 1]


@torch.no_grad()
def arrange(
    stack: KANStack, level: int, order: list[int], sums: int = 0, products: Sequence[int] = ()
) -> None:
    """Make a level so many new `sums`, its own nodes in `order`, and new `products`.

    `products` holds their arities. The new nodes have no edges yet.
    """
    check_plain_weights(stack)
    before, after = stack.blocks[level - 1 : level + 1]
    factors = before.factors
    arities = [len(factors[node]) for node in order[before.plain_count :]] + list(products)
    nodes = _new_places(order, sums)
    count = sums + len(order) + len(products)

    first = blank_like(before, before.in_features, sums + before.plain_count, arities)
    own_sums = _new_places([index for node in order for index in factors[node]], sums)
    _copy_edges(before, first, list(range(before.in_features)), own_sums)
    first.set_units(before.units)
    first.offset[nodes] = before.offset

    second = blank_like(after, count, after.plain_count, after.arities)
    _copy_edges(after, second, nodes, list(range(after.sum_count)))
    second.input_shift[nodes] = after.input_shift.to(second.input_shift)
    second.input_scale[nodes] = after.input_scale.to(second.input_scale)
    second.offset.copy_(after.offset)
    stack.layers[level - 1], stack.layers[level] = first, second


def blank_like(block: KANBlock, inputs: int, plain: int, arities: Sequence[int]) -> KANBlock:
    """A block of other sizes with the same options, no edges, and weights of zero."""
    old = block.splines
    splines = FusedKANLayer(
        inputs, plain + sum(arities), device="cpu", dtype=block.weight_dtype,
        grid_size=old.grid_size, spline_order=old.spline_order, grid_range=old.grid_range,
        base_activation=old.base_activation, outside=old.outside, generator=seeded(0),
    )  # fmt: skip
    for name, weight in splines.named_parameters(recurse=False):
        weight.requires_grad_(old.get_parameter(name).requires_grad)
        weight.detach().fill_(name == "spline_scale")
    blank = KANBlock(splines, arities)
    blank.mask.fill_(False)
    return blank.to(block.gain.device).train(block.training)


def _new_places(order: list[int], start: int) -> list[int]:
    """Where each index goes, if `order` lists them from place `start` on."""
    return [start + place for place in sorted(range(len(order)), key=order.__getitem__)]


def _copy_edges(old: KANBlock, new: KANBlock, inputs: list[int], sums: list[int]) -> None:
    """Copy every edge, with its input and its sum at these places."""
    rows = torch.tensor(inputs, device=old.gain.device)[:, None]

    def by_edge(block: KANBlock) -> list[Tensor]:
        _, coefficients, scale, base_weight = block.splines.edge_weights()
        weights = (block.mask, coefficients.transpose(1, 2), scale, base_weight)
        return [weight for weight in weights if weight is not None]

    for target, source in zip(by_edge(new), by_edge(old), strict=True):
        target[rows, sums] = source
    new.splines.knots[inputs] = old.splines.knots
    new.splines.get_parameter("bias")[sums] = old.splines.get_parameter("bias")
    new.gain[sums] = old.gain
    new.symbolic = copy.deepcopy(old.symbolic)
    new.symbolic.assign(
        (edge._replace(source=inputs[edge.source], target=sums[edge.target]), affine)
        for edge, affine in old.symbolic.entries()
    )
