"""Writes a sum of curves and networks into one `KAN`, in the user's units."""

import numpy as np
import torch
from torch import Tensor

from kan_kernels.data.units import Units, Warp
from kan_kernels.estimators.columns import Array
from kan_kernels.estimators.grid import Grid
from kan_kernels.estimators.networks import HIDDEN_DEGREE, HIDDEN_GRID, HIDDEN_RANGE, Ensemble
from kan_kernels.estimators.problem import Problem
from kan_kernels.layers.block import KANBlock
from kan_kernels.models.kan import KAN
from kan_kernels.workflow.grids import greville_points

_REACH = 1.0  # in ranges of the data: how far beyond it the linear part goes on


def additive_kan(problem: Problem, grid: Grid, curves: Array, bias: Array) -> KAN:
    """From `(inputs, knots, scores)` curves and a `(scores,)` bias."""
    model = _empty_kan(grid, [len(problem.centre)])
    mixing = problem.mixing / _output_sizes(problem)
    _set_first_layer(model.blocks[0], grid, curves @ mixing, bias @ mixing)
    _set_output_units(model.blocks[0], problem)
    return model


@torch.no_grad()
def blended_kan(
    problem: Problem,
    grid: Grid,
    curves: Array,
    bias: Array,
    ensemble: Ensemble,
    weights: Tensor,
    share: float,
) -> KAN:
    """The additive model, plus `share` times the mean of the members with these `weights`.

    Each hidden level holds the additive model's scores first, which straight edges carry to the
    outputs, and then the members side by side. Edges between members are masked.
    """
    members, scores = len(weights), problem.score_count
    widths = [scores + members * width for width in ensemble.widths]
    model = _empty_kan(grid, [*widths, len(problem.centre)])
    first, *hidden = ensemble.layers(weights)
    own = np.zeros((*grid.knots.shape, len(first.bias)))
    own[grid.curved] = first.coefficients.numpy()
    lines = grid.lines_at_knots[grid.straight]
    own[grid.straight] = lines[..., None] * first.base_weight.numpy()[:, None]
    _set_first_layer(
        model.blocks[0], grid, np.dstack([curves, own]), np.r_[bias, first.bias.numpy()]
    )

    mixing = torch.from_numpy(problem.mixing / _output_sizes(problem))
    for block, layer in zip(model.blocks[1:], hidden, strict=True):
        splines = block.splines
        assert splines.base_weight is not None and splines.bias is not None
        outputs = len(layer.bias)
        if block is model.blocks[-1]:
            carried, spread = mixing, share / members * mixing.repeat(members, 1)
        else:
            carried, spread = torch.eye(scores + outputs).to(mixing).split([scores, outputs])
        identity = greville_points(splines)[:scores, :, None]
        splines.coefficients[:scores] = identity * carried[:, None]
        splines.coefficients[scores:] = layer.coefficients.double() @ spread
        splines.base_weight[scores:] = layer.base_weight.double() @ spread
        splines.bias.copy_(layer.bias.double() @ spread)
        block.mask.copy_(splines.coefficients.any(1) | (splines.base_weight != 0))
    _set_output_units(model.blocks[-1], problem)
    return model


@torch.no_grad()
def _empty_kan(grid: Grid, widths: list[int]) -> KAN:
    inputs, knots = grid.knots.shape
    depth = len(widths) - 1
    model = KAN(
        [inputs, *widths],
        grid=[knots - 1] + [HIDDEN_GRID] * depth,
        k=[1] + [HIDDEN_DEGREE] * depth,
        seed=0,
        grid_range=HIDDEN_RANGE,
        scale_base_sigma=0,
        device="cpu",
        dtype=torch.float64,
    )
    model.is_fitted = True
    return model


@torch.no_grad()
def _set_first_layer(block: KANBlock, grid: Grid, curves: Array, bias: Array) -> None:
    """A spline of degree 1 has its values at the knots as its coefficients."""
    span, splines = grid.high - grid.low, block.splines
    assert splines.bias is not None
    low, high = grid.low - _REACH * span, grid.high + _REACH * span
    limits = Warp.neutral(len(span))._replace(
        low=torch.from_numpy(low), high=torch.from_numpy(high)
    )
    block.set_units(Units(torch.from_numpy(grid.shift), torch.from_numpy(grid.scale), limits))
    splines.knots.copy_(torch.from_numpy(np.column_stack([low, grid.knots, high])))
    splines.coefficients.copy_(torch.from_numpy(curves))
    splines.bias.copy_(torch.from_numpy(bias))
    block.mask.copy_(torch.from_numpy(curves.any(1)))


def _output_sizes(problem: Problem) -> Array:
    """The last block's gains, which keep its weights near 1."""
    sizes = np.abs(problem.mixing).max(0)
    return np.where(sizes > 0, sizes, 1)


def _set_output_units(block: KANBlock, problem: Problem) -> None:
    block.gain.copy_(torch.from_numpy(_output_sizes(problem)))
    block.offset.copy_(torch.from_numpy(problem.centre))
