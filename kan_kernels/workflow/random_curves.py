"""Smooth random starts for Levenberg-Marquardt, which would fit a noisy start's wiggles."""

import torch
from torch import Tensor

from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.layers.knots import subdivided_knots
from kan_kernels.workflow.grids import greville_points, lay_grid


@torch.no_grad()
def draw_curves(
    block: KANBlock,
    x: Tensor,
    level: int,
    edges: Tensor,
    generator: torch.Generator,
    *,
    grid_size: int,
    bend: float,
    size: float,
) -> None:
    """Give the `(in, sums)` edges random lines and parabolas over x, and drop the base branch.

    `bend` is the parabolas' size against the lines', and `size` that of the plain sums.
    """
    splines, degree = block.splines, block.splines.spline_order
    knots = subdivided_knots(splines.knots, grid_size, degree, keep_margins=False)
    shape = (block.in_features, grid_size + degree, block.sum_count)
    set_splines(splines, knots, splines.coefficients.new_empty(shape))
    lay_grid(block, x, level)
    places = (greville_points(splines) - block.normalise(x).mean(0)[:, None])[..., None]
    shape = (block.in_features, 1, block.sum_count)
    draws = torch.randn(2, *shape, generator=generator, dtype=torch.float64, device="cpu")
    slopes, bends = draws.to(places)
    fan_in, plain = edges.sum(0).clamp(min=1), block.plain_count
    curves = (slopes * places + bend * bends * (places.square() - 1)) / fan_in.sqrt()
    curves[..., :plain] *= size
    # A product whose factors are all near zero has no slope, so factors start around 0.7.
    curves[..., plain:] = 0.5 * curves[..., plain:] + 0.7 / fan_in[plain:]
    splines.coefficients.copy_(curves * edges[:, None])
    splines.spline_scale.fill_(1)
    if splines.base_weight is not None:
        splines.base_weight.zero_()


def set_splines(splines: FusedKANLayer, knots: Tensor, coefficients: Tensor) -> None:
    """Give a layer a grid of any size, in place: its tensors stay the same objects."""
    splines.coefficients.grad = None
    splines.knots.data, splines.coefficients.data = knots.contiguous(), coefficients.contiguous()
    splines.grid_size = coefficients.shape[1] - splines.spline_order
