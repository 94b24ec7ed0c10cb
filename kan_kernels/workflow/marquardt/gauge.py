"""The scale of a hidden node is arbitrary, since the next layer's grid follows it.

Left alone, any penalty would shrink the node for ever, at no cost. So hidden sums are held at
unit size, and in their place on the grid.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.layers.block import KANBlock
from kan_kernels.workflow.grids import HIDDEN_MARGIN, grid_suits
from kan_kernels.workflow.marquardt.jacobian import ForwardPass, SplineWeights
from kan_kernels.workflow.sparsity import sum_units

_STIFFNESS = 10.0  # of the springs, against a data term near 1


class Gauge:
    """Fixes the mean and the size of each hidden sum whose grid can follow it."""

    def __init__(self, blocks: list[KANBlock], output_scale: Tensor, grids_follow: bool) -> None:
        self.blocks = blocks
        self.units = [torch.ones_like(block.gain) for block in blocks]
        self.units[-1] = sum_units(blocks[-1], output_scale)
        self.held = [torch.zeros_like(block.gain, dtype=torch.bool) for block in blocks]
        for block, held, after in zip(blocks, self.held, blocks[1:], strict=False):
            if grids_follow and _is_free(block) and _is_free(after):
                held.copy_(block.mask.any(0))
                held[block.symbolic.targets] = False
                for source in after.symbolic.sources:
                    held[list(block.factors[source])] = False

    def normalise(self, x: Tensor) -> None:
        """Centre the hidden edges, and bring their sums to unit size; the function stays."""
        for block, held, after in zip(self.blocks, self.held, self.blocks[1:], strict=False):
            sums = block.sums(x)
            if block.splines.outside == "linear":  # then equal coefficients are a constant
                plain = held & (torch.arange(len(held), device=held.device) < block.plain_count)
                means = block.spline_statistics(x).mean * plain
                block.splines.coefficients.sub_(means[:, None])
                shifts = means.sum(0) * block.gain
                after.input_shift[: block.plain_count] -= shifts[: block.plain_count]
                sums = sums - shifts
            sizes = _centred(block, sums).square().mean(0).sqrt()
            sizes = sizes.where(held & (sizes > 1e-6), 1)
            splines = block.splines
            for weight in (splines.coefficients, splines.base_weight, splines.bias):
                if weight is not None:
                    weight.div_(sizes)
            node_sizes = torch.stack([sizes[list(factors)].prod() for factors in block.factors])
            for tensor in (block.offset, after.input_shift, after.input_scale):
                tensor /= node_sizes
            x = block.nodes(sums / sizes)

    def has_drifted(self, run: ForwardPass) -> bool:
        pairs = zip(self.blocks[1:], run.inputs[1:], strict=True)
        return not all(grid_suits(block, x, HIDDEN_MARGIN) for block, x in pairs)

    def weight_sizes(self, group: SplineWeights) -> Tensor:
        """For each edge, the mean square change of its sum for a unit change of one weight."""
        factors = (group.block.gain / self.units[group.level])[group.targets]
        return factors.square() / group.count

    def score_factors(self, group: SplineWeights, run: ForwardPass) -> Tensor:
        """For each edge, what turns its spline's spread into its score."""
        block, level = group.block, group.level
        sizes = _centred(block, run.sums[level].detach()).square().mean(0).sqrt()
        units = sizes.where(self.held[level] & (sizes > 1e-6), self.units[level])
        return (block.gain / units)[group.targets]

    def add_springs(self, group: SplineWeights, run: ForwardPass, matrix: Tensor) -> None:
        """Add a stiff spring on each held sum's mean and size to the group's part of `JᵀJ`."""
        held, block = self.held[group.level], group.block
        if not held.any():
            return
        sums = _centred(block, run.sums[group.level].detach())
        sums = sums / (sums.square().mean(0).sqrt() + 1e-6)
        means = group.feature_means(run.inputs[group.level], F.pad(sums, (0, 1), value=1))
        own = F.one_hot(group.targets, len(held)) * (held * block.gain)  # (edges, sums)
        sizes = means[group.sources, :, :-1] * own[:, None]
        centres = means[group.sources, :, -1:] * own[:, None, : block.plain_count]
        springs = torch.cat([sizes, centres], 2).flatten(0, 1)
        matrix.addmm_(springs, springs.T, alpha=_STIFFNESS)


def _centred(block: KANBlock, sums: Tensor) -> Tensor:
    """A factor's constant part matters, so only plain sums lose theirs."""
    means = sums.mean(0)
    means[block.plain_count :] = 0
    return sums - means


def _is_free(block: KANBlock) -> bool:
    base = block.splines.base_weight
    frozen_base = base is not None and not base.requires_grad and bool(base.any())
    return block.splines.coefficients.requires_grad and not frozen_base
