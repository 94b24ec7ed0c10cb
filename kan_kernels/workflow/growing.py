"""Give a trained network more nodes, layers or splines to go on learning with."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.sampling import seeded
from kan_kernels.data.tables import Table
from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.library import LIBRARY
from kan_kernels.layers.stack import KANStack, check_plain_weights
from kan_kernels.workflow import building, grids
from kan_kernels.workflow.arranging import arrange, blank_like, block_before
from kan_kernels.workflow.data import points_for
from kan_kernels.workflow.sparsity import sum_units

_PERTURBATIONS = ("non-intrusive", "minimal", "all")


@torch.no_grad()
def expand_width(
    stack: KANStack,
    layer_id: int,
    n_added_nodes: int,
    sum_bool: bool = True,
    mult_arity: int | Sequence[int] = 2,
    x: Table | None = None,
) -> None:
    """Add hidden nodes in place. The function stays, and a later fit trains them.

    The splines into them are random, and those out of them zero. Make any optimiser afresh.

    Args:
        layer_id: the hidden level, from 1 to `depth - 1`.
        n_added_nodes: how many. Sums go in front of the level's nodes, and products behind.
        sum_bool: whether they are sums, or else products.
        mult_arity: the factors of every new product, or of each.
        x: `(rows, in)` points to lay the new grids on; by default those that `fit` kept.

    Example:
        >>> model = kk.KAN([2, 3, 1])
        >>> model.expand_width(1, 2, sum_bool=False)
        >>> model.width
        [[2, 0], [3, 2], [1, 0]]
    """
    count, points = positive_int("n_added_nodes", n_added_nodes), points_for(stack, x)
    old = list(range(block_before(stack, layer_id).out_features))
    arities = mult_arity if isinstance(mult_arity, Sequence) else [mult_arity] * count
    if not sum_bool and len(arities) != count:
        raise ValueError(f"mult_arity must be an integer or {count} of them, got {mult_arity!r}")
    if sum_bool:
        arrange(stack, layer_id, old, sums=count)
    else:
        arrange(stack, layer_id, old, products=[positive_int("mult_arity", n, 2) for n in arities])

    before, after = stack.blocks[layer_id - 1 : layer_id + 1]
    incoming, outgoing = torch.zeros_like(before.mask), torch.zeros_like(after.mask)
    for node in range(count) if sum_bool else range(len(old), len(old) + count):
        incoming[:, list(before.factors[node])] = outgoing[node] = True
    _add_splines(stack, layer_id - 1, incoming, 1.0, points)
    _add_splines(stack, layer_id, outgoing, 0.0, points)


@torch.no_grad()
def expand_depth(stack: KANStack, x: Table | None = None) -> None:
    """Append, in place, a layer that passes each output on. The function stays.

    Its edges are straight splines, which a later fit can bend. After a layer of formulas, or with
    `outside="taper"`, they are the formula `x`. Make any optimiser afresh.

    Args:
        x: `(rows, in)` points to lay the new grids on; by default those that `fit` kept.

    Example:
        >>> model = kk.KAN([2, 1])
        >>> model.expand_depth()
        >>> model.width_in
        [2, 1, 1]
    """
    check_plain_weights(stack)
    points, last = points_for(stack, x), stack.blocks[-1]
    block = blank_like(last, last.out_features, last.out_features, ())
    if not (last.mask.any() and last.splines.outside == "linear"):
        for node in range(last.out_features):
            block.set_edge(node, node, (LIBRARY["x"], torch.tensor([1.0, 0.0, 1.0, 0.0])))
        stack.layers.append(block)
        return

    # The labels' units move to the new layer, since the penalties expect hidden values near 1.
    grids.standardise_inputs(block, stack.activations(points)[-1], move_knots=False)
    block.offset.copy_(block.input_shift)
    block.gain.copy_(block.input_scale)
    block.input_shift.zero_()
    block.input_scale.fill_(1)
    _divide_nodes(last, block.offset, block.gain)
    grids.lay_grid(block, stack.activations(points)[-1], len(stack.layers))
    block.mask.fill_diagonal_(True)
    block.splines.coefficients.copy_(
        grids.greville_points(block.splines)[..., None] * block.mask[:, None]
    )
    stack.layers.append(block)


@torch.no_grad()
def perturb(
    stack: KANStack, mag: float = 1.0, mode: str = "non-intrusive", x: Table | None = None
) -> None:
    """Put splines on edges that have none, in place, so that a fit can go beyond a formula.

    Args:
        mag: the size of the splines, relative to a new model's. At 0 the function stays.
        mode: "minimal" puts one beside each formula, and "all" on every edge. "non-intrusive"
            keeps the function: it takes the last layer, and the edges into sums that have none,
            and any spline that would change an output starts at zero.
        x: `(rows, in)` points to lay the new grids on; by default those that `fit` kept.

    Example:
        >>> model = kk.KAN([2, 2], sparse_init=True)
        >>> model.perturb(0.1, "all")
        >>> model.edge_count
        4
    """
    if mode not in _PERTURBATIONS:
        raise ValueError(f"mode must be one of {_PERTURBATIONS}, got {mode!r}")
    if not 0 <= mag < math.inf:
        raise ValueError(f"mag must be a number of at least 0, got {mag!r}")
    check_plain_weights(stack)
    points, blocks = points_for(stack, x), stack.blocks
    for level, block in enumerate(blocks):
        edges, sizes = ~block.mask, torch.full_like(block.gain, mag)
        if mode == "minimal":
            edges &= block.active
        elif mode == "non-intrusive" and block is blocks[-1]:
            sizes.zero_()
        elif mode == "non-intrusive":
            edges &= ~block.active.any(0)
            for node in blocks[level + 1].active.any(1).nonzero()[:, 0].tolist():
                sizes[list(block.factors[node])] = 0
        _add_splines(stack, level, edges, sizes, points)


@torch.no_grad()
def set_mode(stack: KANStack, l: int, i: int, j: int, mode: str) -> None:  # noqa: E741
    """Choose whether a symbolic edge has a spline beside its formula, to learn what that misses.

    Args:
        l, i, j: the edge.
        mode: "ns" for both, with a spline that starts at zero; "s" for the formula alone; "n" for
            the spline alone, as `unfix_symbolic` leaves it.

    Example:
        >>> model = kk.KAN([1, 1])
        >>> model.fix_symbolic(0, 0, 0, "sin", fit_params_bool=False)
        >>> model.set_mode(0, 0, 0, "ns")
    """
    block = stack.block_with(l, i, j)
    if mode not in ("n", "s", "ns", "sn"):
        raise ValueError(f'mode must be "n", "s" or "ns", got {mode!r}')
    if mode == "n":
        block.set_edge(i, j, None)
    elif block.function_on(i, j) is None:
        raise ValueError(f"edge ({l}, {i}, {j}) has no formula: call fix_symbolic first")
    elif mode == "s":
        block.mask[i, j] = False
    elif not block.mask[i, j]:
        check_plain_weights(stack)
        edge = torch.zeros_like(block.mask)
        edge[i, j] = True
        _add_splines(stack, l, edge, 0.0, points_for(stack))


def _add_splines(
    stack: KANStack, level: int, edges: Tensor, sizes: Tensor | float, points: Tensor
) -> None:
    """Start the splines that `(in, sums)` marks as a new model's, times each sum's size."""
    block, inputs = stack.blocks[level], stack.activations(points)[level]
    inputs = inputs[inputs.isfinite().all(1)]  # a formula may have been pushed off its domain
    fresh = copy.deepcopy(block)
    building.randomise(fresh, seeded(stack.seed + stack.edge_count))
    own, new = block.splines, fresh.splines

    # An input that has a spline keeps its units and grid. So does one that may have an old spline
    # behind its formula, which `unfix_symbolic` would bring back.
    free = edges.any(1) & ~(block.mask | (block.active & ~edges)).any(1)
    if len(inputs):
        if block.input_warp is None:
            grids.standardise_inputs(fresh, inputs, move_knots=False)
        grids.lay_grid(fresh, inputs, level)
        block.input_shift[free] = fresh.input_shift[free]
        block.input_scale[free] = fresh.input_scale[free]
        own.knots[free] = new.knots[free]

    own.coefficients.copy_((sizes * new.coefficients).where(edges[:, None], own.coefficients))
    own.spline_scale[edges] = 1
    if own.base_weight is not None and new.base_weight is not None:
        own.base_weight[edges] = (sizes * new.base_weight)[edges]
    block.mask |= edges


def _divide_nodes(block: KANBlock, shift: Tensor, scale: Tensor) -> None:
    """Make the block give `(nodes - shift) / scale`."""
    by_sum = sum_units(block, scale)
    block.gain /= by_sum
    block.offset.sub_(shift).div_(scale)
    for edge, affine in block.symbolic.entries():
        affine[2:] /= by_sum[edge.target]
