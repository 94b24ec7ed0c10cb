"""Grids and scales that follow the data."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.datasets import Data
from kan_kernels.data.sampling import Ranks, bounded_rows
from kan_kernels.data.units import Units
from kan_kernels.functional.splines import kan_linear
from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.layers.knots import data_knots
from kan_kernels.layers.stack import KANStack, Stack, check_plain_weights
from kan_kernels.workflow.data import points_for

# A grid reaches this share of the data's range beyond it. New points often land there, and a
# spline follows the function further than the straight line outside the grid does.
INPUT_MARGIN = 0.02
HIDDEN_MARGIN = 0.08
_MOST_WASTE = 0.12  # of the range, on a side and beyond the margin, before a grid is moved in
_COLLAPSED = 1e-3  # of the grid's width: a node that varies less than this is dying
_LARGEST_JUMP = 100  # old scales by which a shift may move, with digits left for the old knots
_LARGEST_DECADES = 2.5  # powers of ten by which a scale may change, for the same reason
_LEAST_ROWS = 4096  # to place knots by
_ROWS_PER_INTERVAL = 20

PerLayer = int | Sequence[int]


def per_layer(name: str, value: PerLayer, depth: int) -> list[int]:
    values = list(value) if isinstance(value, list | tuple) else [value] * depth
    if len(values) != depth:
        raise ValueError(f"{name} must be an integer or a list of {depth}, got {value!r}")
    return [positive_int(name, each) for each in values]


def refine(stack: Stack, grid: int | Sequence[int], x: Data | None = None) -> Stack:
    """A copy with `grid` intervals in every layer, and the same function.

    Args:
        grid: one number, or one for each layer. A multiple of the old size is exact.
        x: `(rows, in)` data to match the function on; by default the rows that `fit` kept.

    Example:
        >>> kk.KAN([2, 3, 1], grid=5).refine([10, 20]).grid
        [10, 20]
    """
    check_plain_weights(stack)
    sizes = per_layer("grid", grid, len(stack.layers))
    finer = copy.deepcopy(stack)
    values = stack.activations(points_for(stack, x))
    for block, size, inputs in zip(finer.blocks, sizes, values, strict=False):
        block.splines = block.splines.refine(size, block.normalise(inputs))
    return finer


@torch.no_grad()
def update_grids(
    blocks: list[KANBlock], x: Tensor, only_if_moved: bool = False, ranks: Ranks = "local"
) -> bool:
    """Move each trainable layer's knots to its inputs, and tell whether any moved."""
    moved = False
    for level, block in enumerate(blocks):
        margin = HIDDEN_MARGIN if level else INPUT_MARGIN
        if _has_trainable_splines(block) and not (only_if_moved and grid_suits(block, x, margin)):
            if level and not has_base(block):
                standardise_inputs(block, x, move_knots=True)
            rows = _padded(block, x, margin)
            if level:  # knots that followed a dying node would end up too close for float32
                ends = block.grid_ends.to(rows)
                rows[-2:] = ends.where(
                    rows[-2:].diff(dim=0) < _COLLAPSED * ends.diff(dim=0), rows[-2:]
                )
            block.splines.update_grid(rows, ranks)
            moved = True
        x = block(x)
    return moved


@torch.no_grad()
def lay_grids(blocks: list[KANBlock], x: Tensor, units: Units | None = None) -> None:
    """Put new blocks on their inputs' scales and ranges; their function changes.

    The first takes `units`, or else x's means and spreads.
    """
    for level, block in enumerate(blocks):
        if block.trains_splines:
            if level == 0 and units is not None:
                block.set_units(units)
            else:
                standardise_inputs(block, x, move_knots=False)
            lay_grid(block, x, level)
        x = block(x)


@torch.no_grad()
def lay_grid(block: KANBlock, x: Tensor, level: int) -> None:
    """Put a new block's knots on its inputs; its function changes."""
    splines = block.splines
    rows = _padded(block, x, HIDDEN_MARGIN if level else INPUT_MARGIN)
    splines.knots.copy_(
        data_knots(rows, splines.grid_size, splines.spline_order, splines.knots.dtype)
    )


def has_base(block: KANBlock) -> bool:
    """Whether any edge has a base branch that is not zero."""
    weight = block.splines.base_weight
    return weight is not None and bool((weight * block.mask).any())


def standardise_inputs(block: KANBlock, x: Tensor, move_knots: bool) -> None:
    """Take x's means and spreads as the block's units. With `move_knots`, the splines stay."""
    x = x.double()
    centre, spread = x.mean(0), x.std(0, correction=0)
    varies = spread > 1e-12 * centre.abs() + 1e-30
    shift = centre.to(block.input_shift)
    scale = spread.where(varies, centre.abs().clamp(min=1)).to(block.input_scale)
    if move_knots:
        jump = (shift - block.input_shift).abs() / block.input_scale
        near = (jump < _LARGEST_JUMP) & (
            (scale / block.input_scale).log10().abs() < _LARGEST_DECADES
        )
        shift, scale = shift.where(near, block.input_shift), scale.where(near, block.input_scale)
        knots = block.splines.knots
        knots.mul_((block.input_scale / scale)[:, None])
        knots.add_(((block.input_shift - shift) / scale)[:, None])
    block.input_shift.copy_(shift)
    block.input_scale.copy_(scale)
    block.input_warp = None


def rows_for_grid(x: Tensor, grid_size: int) -> Tensor:
    """The indices of enough rows to place that many intervals by."""
    return bounded_rows(x, max(_LEAST_ROWS, _ROWS_PER_INTERVAL * grid_size))


def _padded(block: KANBlock, x: Tensor, margin: float) -> Tensor:
    rows = block.normalise(x[rows_for_grid(x, block.splines.grid_size)])
    low, high = block.normalise(torch.stack(x.aminmax(dim=0)))
    reach = margin * (high - low)
    return torch.cat([rows, torch.stack([low - reach, high + reach])])


def _has_trainable_splines(block: KANBlock) -> bool:
    return block.trains_splines and block.has_plain_weights and bool(block.mask.any())


def grid_suits(block: KANBlock, x: Tensor, margin: float) -> bool:
    """Whether every grid that could move covers its data, and wastes little."""
    if not block.splines.coefficients.requires_grad:
        return True
    start, end = block.grid_ends
    low, high = block.normalise(torch.stack(x.aminmax(dim=0)))
    slack = torch.stack([low - start, end - high]) / (high - low)
    fits = ((slack > margin / 4) & (slack < margin + _MOST_WASTE)).all(0)
    return bool((fits | (high - low < _COLLAPSED * (end - start)) | ~block.mask.any(1)).all())


def greville_points(splines: FusedKANLayer) -> Tensor:
    """`(in, G + k)`: where each coefficient sits. As coefficients they give the identity."""
    return splines.knots[:, 1:-1].unfold(1, splines.spline_order, 1).mean(2)


@torch.no_grad()
def bridge_gaps(stack: KANStack, x: Tensor, least_support: float) -> bool:
    """Draw each spline straight wherever its basis functions sum to this little over the rows."""
    changed = False
    for block, inputs in zip(stack.blocks, stack.activations(x), strict=False):
        splines = block.splines
        if not (block.trains_splines and block.has_plain_weights):
            continue
        with torch.enable_grad():
            probe = torch.zeros_like(splines.coefficients[..., :1]).requires_grad_()
            total = kan_linear(block.normalise(inputs), splines.knots, probe, outside="taper").sum()
            known = torch.autograd.grad(total, probe)[0][..., 0] > least_support
        count = known.shape[1]
        index = torch.arange(count, device=known.device)
        below = index.where(known, -1).cummax(1).values
        above = index.where(known, count).flip(1).cummin(1).values.flip(1)
        rows, columns = (~known & known.any(1, keepdim=True)).nonzero().T
        left, right = below[rows, columns], above[rows, columns]
        # Beyond the data, the line goes through the last known coefficient and one further in.
        reach = 1 + count // 10
        left, right = (
            left.where(left >= 0, below[rows, (right + reach).clamp(max=count - 1)]),
            right.where(right < count, above[rows, (left - reach).clamp(min=0)]),
        )
        places, weights = greville_points(splines), splines.coefficients
        width = places[rows, right] - places[rows, left]
        share = (places[rows, columns] - places[rows, left]) / width.where(width != 0, torch.inf)
        weights[rows, columns] = weights[rows, left].lerp(
            weights[rows, right], share[:, None].to(weights.dtype)
        )
        changed |= len(rows) > 0
    return changed
