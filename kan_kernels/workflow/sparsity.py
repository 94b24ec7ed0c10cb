"""The penalty that drives unneeded edges to zero."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kan_kernels.functional.statistics import sparsity_penalty
from kan_kernels.layers.block import KANBlock

_LEAST_TOTAL = 1e-300  # of a dead layer; dividing by it still stays within float64
_LEAST_SHARE = 1e-12  # of a layer's scores; it keeps a dead edge's logarithm finite
_LEAST_SLOPE = 0.05  # of `lamb_l1`; the entropy alone would reward the strongest edge for growing


@dataclass(frozen=True)
class Sparsity:
    """The penalty's strengths, under the names that `fit` takes from pykan."""

    lamb: float = 0.0
    lamb_l1: float = 1.0
    lamb_entropy: float = 2.0
    lamb_coef: float = 0.0
    lamb_coefdiff: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a number of at least 0, got {value!r}")

    @property
    def on_coefficients(self) -> bool:
        return self.lamb > 0 and self.lamb_coef + self.lamb_coefdiff > 0

    def of_block(self, block: KANBlock, x: Tensor, units: Tensor | float) -> Tensor:
        """The penalty before `lamb`. An edge's score is its spline's spread, in its sum's units."""
        scores = block.spline_statistics(x).std * (block.gain / units).abs()
        penalty = self.of_scores(scores)
        if self.on_coefficients:
            weights = block.splines.coefficients * block.mask[:, None]
            penalty = penalty + self.lamb_coef * weights.abs().mean(1).sum()
            penalty = penalty + self.lamb_coefdiff * weights.diff(dim=1).abs().mean(1).sum()
        return penalty

    def of_scores(self, scores: Tensor) -> Tensor:
        return sparsity_penalty(scores, self.lamb_l1, self.lamb_entropy)

    def slopes(self, scores: Tensor) -> Tensor:
        """The penalty's derivative by each score, held above zero so that it can be a weight."""
        total = scores.sum() + _LEAST_TOTAL
        surprise = -(scores / total + _LEAST_SHARE).log()
        entropy = (scores * surprise).sum() / total
        slopes = self.lamb_l1 + self.lamb_entropy * (surprise - entropy) / total
        return self.lamb * slopes.clamp(min=_LEAST_SLOPE * self.lamb_l1)


def sum_units(block: KANBlock, output_scale: Tensor) -> Tensor:
    """For each sum of the last block, the size that counts as 1."""
    units = torch.ones_like(block.gain)
    units[[factors[0] for factors in block.factors]] = output_scale.to(units)
    return units
