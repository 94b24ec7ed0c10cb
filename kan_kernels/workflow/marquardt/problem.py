"""A fit as Levenberg-Marquardt sees it: a sum of squares in some of a model's weights."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from kan_kernels.data.datasets import Split
from kan_kernels.data.sampling import bounded_rows
from kan_kernels.layers.block import KANBlock
from kan_kernels.workflow.sparsity import Sparsity

_NEIGHBOUR_PAIRS = 256  # they give the noise to about a tenth
_NEIGHBOUR_CANDIDATES = 4096  # with the pairs, 8 MB of distances


@dataclass(frozen=True)
class Problem:
    """What all the attempts of one fit share. `data.x` has only the columns in use."""

    data: Split
    classes: bool
    scale: Tensor  # of each output
    sparsity: Sparsity
    move_grids: bool
    smooth: bool
    callback: Callable[[], None] | None = None  # runs before every step, and may raise

    @cached_property
    def shares(self) -> Tensor:
        """`(rows,)`: each row's share of the loss."""
        y, weights = self.data.y, self.data.weights
        weights = y.new_ones(len(y)) if weights is None else weights.to(y)
        return weights / weights.sum()

    @cached_property
    def effective_rows(self) -> float:
        """Kish's sample size: as many rows of equal weight would tell as much."""
        return 1 / float(self.shares.square().sum())

    @property
    def observations(self) -> float:
        return self.effective_rows * self.data.y.shape[1]

    def subset(self, limit: int) -> "Problem":
        """The problem on at most `limit` of the rows that count."""
        rows = self.shares.nonzero()[:, 0]
        rows = rows[bounded_rows(self.data.x[rows], limit)]
        return replace(self, data=self.data.rows(rows))

    def noise_share(self, output: Tensor) -> float:
        """About how much of the squared error is noise, and not a pattern that the fit misses.

        Noise differs between neighbouring rows as much as between any two, and a pattern does not.
        """
        pairs, errors = self._neighbours, (output - self.data.y) / self.scale
        first, second = errors[pairs]
        return float(((first - second).square().sum() / errors[pairs].square().sum()).nan_to_num(1))

    @cached_property
    def _neighbours(self) -> Tensor:
        """`(2, pairs)`: some rows, and for each the nearest row with other inputs."""
        rows = self.shares.nonzero()[:, 0]
        rows = rows[bounded_rows(self.data.x[rows], _NEIGHBOUR_CANDIDATES)]
        x = self.data.x[rows]
        x = ((x - x.mean(0)) / x.std(0, correction=0)).nan_to_num(0, 0, 0)
        anchors = slice(None, None, math.ceil(len(rows) / _NEIGHBOUR_PAIRS))
        distances = torch.cdist(x[anchors], x, compute_mode="donot_use_mm_for_euclid_dist")
        nearest = distances.where(distances > 0, math.inf).argmin(1)
        return torch.stack([rows[anchors], rows[nearest]])

    def loss(self, output: Tensor) -> float:
        if self.classes:
            return float(-(self.data.y * output.log_softmax(1)).sum(1) @ self.shares)
        return float(((output - self.data.y) / self.scale).square().mean(1) @ self.shares)

    def residuals(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Cotangents, and residuals whose squares have the loss's slope and curvature."""
        labels, basis = self.data.y, torch.eye(output.shape[1]).to(output)[:, None]
        if self.classes:
            chances = output.softmax(1).clamp(min=1e-100)
            root, size = chances.T.sqrt(), (self.shares / 2).sqrt()
            return (basis - chances) * (root * size)[..., None], (chances - labels).T / root * size
        sizes = (self.shares[:, None] / labels.shape[1]).sqrt() / self.scale
        return basis * sizes, ((output - labels) * sizes).T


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
