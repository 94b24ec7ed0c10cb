"""A fit as Levenberg-Marquardt sees it: a sum of squares in some of a model's weights."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.layers.block import KANBlock
from kan_kernels.workflow.data import Split
from kan_kernels.workflow.sparsity import Sparsity


class Problem(NamedTuple):
    """What all the attempts of one fit share. `data.x` has only the columns in use."""

    data: Split
    classes: bool
    scale: Tensor  # of each output
    sparsity: Sparsity
    move_grids: bool
    smooth: bool

    def loss(self, output: Tensor) -> float:
        if self.classes:
            return float(-(self.data.y * output.log_softmax(1)).sum(1).mean())
        return float(((output - self.data.y) / self.scale).square().mean())

    def residuals(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Cotangents, and residuals whose squares have the loss's slope and curvature."""
        labels, basis = self.data.y, torch.eye(output.shape[1]).to(output)[:, None]
        if self.classes:
            shares = output.softmax(1).clamp(min=1e-100)
            root, size = shares.T.sqrt(), (2 * len(labels)) ** 0.5
            return (basis - shares) * (root / size)[..., None], (shares - labels).T / (root * size)
        unit = self.scale * labels.numel() ** 0.5
        return (basis / unit).expand(-1, len(labels), -1), ((output - labels) / unit).T


def weight_count(blocks: list[KANBlock], largest_grid: float = math.inf) -> int:
    count = 0
    for block in blocks:
        splines = block.splines
        per_edge = int(min(splines.grid_size, largest_grid)) + splines.spline_order + 1
        count += int(block.mask.sum()) * per_edge * splines.coefficients.requires_grad
        count += 4 * len(block.symbolic.edges)
    return count


def free_edges(blocks: list[KANBlock]) -> list[Tensor]:
    return [block.mask & block.splines.coefficients.requires_grad for block in blocks]


def working_copy(blocks: list[KANBlock]) -> list[KANBlock]:
    return [copy.deepcopy(block).double() for block in blocks]
