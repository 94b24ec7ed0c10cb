"""A model's trainable numbers as one vector, and the Gauss-Newton system for it.

Every weight enters one sum, so its column of the Jacobian is its own feature times the gradient
that reaches that sum. One backward pass per output gives them all.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.functional.activations import activate
from kan_kernels.functional.splines import bspline_basis
from kan_kernels.layers.block import KANBlock
from kan_kernels.optim.systems import add_gram
from kan_kernels.workflow.grids import has_base

_ENTRIES_AT_ONCE = 1 << 21  # of the Jacobian: 16 MB, which a last-level cache holds


class ForwardPass(NamedTuple):
    """A forward pass, with its graph."""

    inputs: list[Tensor]  # of each block
    sums: list[Tensor]
    output: Tensor


def forward_pass(blocks: list[KANBlock], x: Tensor) -> ForwardPass:
    inputs, sums = [], []
    with torch.enable_grad():
        for block in blocks:
            inputs.append(x.detach() if x.requires_grad else x)
            sums.append(block.sums(x).requires_grad_())
            x = block.nodes(sums[-1])
    return ForwardPass(inputs, sums, x)


class SplineWeights:
    """`(edges, features)`: each free edge's coefficients, then its base weight if in use."""

    def __init__(self, block: KANBlock, level: int, free: Tensor, train_base: bool) -> None:
        self.block, self.level = block, level
        self.sources, self.targets = free.nonzero().T.contiguous()
        self.base = block.splines.base_weight if train_base and has_base(block) else None
        self.count = block.splines.coefficients.shape[1]
        self.shape = (len(self.sources), self.count + (self.base is not None))
        self._kept: tuple[Tensor, Tensor] | None = None

    def get(self) -> Tensor:
        weights = self.block.splines.coefficients[self.sources, :, self.targets]
        if self.base is None:
            return weights
        return torch.cat([weights, self.base[self.sources, self.targets, None]], 1)

    def set(self, weights: Tensor) -> None:
        self.block.splines.coefficients[self.sources, :, self.targets] = weights[:, : self.count]
        if self.base is not None:
            self.base[self.sources, self.targets] = weights[:, -1]

    def features(self, x: Tensor, rows: slice) -> Tensor:
        """`(in, features, rows)`. They are kept for the last x, if that is small."""
        if x.numel() * self.shape[1] > _ENTRIES_AT_ONCE:
            return self._features(x[rows])
        if self._kept is None or self._kept[0] is not x:
            self._kept = (x, self._features(x))
        return self._kept[1][..., rows]

    def feature_means(self, x: Tensor, factors: Tensor | None) -> Tensor:
        """`(in, features, n)`: the means of products with `(rows, n)` factors, or with itself."""
        total = x.new_zeros((), dtype=torch.float64)
        for rows in row_chunks(len(x), x.shape[1] * self.shape[1]):
            features = self.features(x, rows)
            total = total + features @ (features.mT if factors is None else factors[rows])
        return total / len(x)

    def _features(self, x: Tensor) -> Tensor:
        splines, x = self.block.splines, self.block.normalise(x)
        values = bspline_basis(x, splines.knots, splines.spline_order, outside=splines.outside)
        if self.base is not None:
            values = torch.cat([values, activate(splines.base_activation, x)[..., None]], 2)
        return values.permute(1, 2, 0).contiguous()

    def fill(self, columns: Tensor, features: Tensor, gradient: Tensor) -> None:
        """`columns` is `(edges, features, outputs, rows)`, `gradient` `(sums, outputs, rows)`."""
        reaching = (gradient * self.block.gain[:, None, None]).index_select(0, self.targets)
        torch.mul(
            features.index_select(0, self.sources)[:, :, None], reaching[:, None], out=columns
        )


class SymbolicWeights:
    """`(edges, 4)`: each symbolic edge's a, b, c and d."""

    def __init__(self, block: KANBlock, level: int) -> None:
        assert block.symbolic.affine is not None
        self.edges, self.affine, self.level = block.symbolic, block.symbolic.affine, level
        self.shape = (len(self.affine), 4)

    def get(self) -> Tensor:
        return self.affine

    def set(self, weights: Tensor) -> None:
        self.affine.copy_(weights)

    def features(self, x: Tensor, rows: slice) -> Tensor:
        """`(edges, 4, rows)`."""
        a, b, c, _ = self.affine.T
        x = x[rows, self.edges.sources]
        with torch.enable_grad():
            arguments = (a * x + b).requires_grad_()
            values = self.edges.functions_at(arguments)
            slope = c * torch.autograd.grad(values.sum(), arguments)[0].nan_to_num(0, 0, 0)
        return torch.stack([slope * x, slope, values, torch.ones_like(x)]).permute(2, 0, 1)

    def sizes(self, run: ForwardPass) -> Tensor:
        """`(edges, 4)`: the squared relative move of the argument or sum for a unit change."""
        x = run.inputs[self.level][:, self.edges.sources]
        arguments = self.affine[:, 0] * x + self.affine[:, 1]
        by_b = 1 / arguments.var(0, correction=0).clamp(min=1)
        by_d = 1 / run.sums[self.level].detach().square().mean(0)[self.edges.targets]
        by_c = by_d * self.edges.functions_at(arguments).square().mean(0)
        sizes = torch.stack([by_b * x.var(0, correction=0), by_b, by_c, by_d], 1)
        return sizes.nan_to_num(0, 0, 0)

    def fill(self, columns: Tensor, features: Tensor, gradient: Tensor) -> None:
        torch.mul(features[:, :, None], gradient[self.edges.targets, None], out=columns)


class Unknowns:
    """Groups of weights, laid end to end."""

    def __init__(self, groups: list[SplineWeights | SymbolicWeights]) -> None:
        self.groups = groups
        ends = list(itertools.accumulate((g.shape[0] * g.shape[1] for g in groups), initial=0))
        self.spans = [slice(*pair) for pair in itertools.pairwise(ends)]
        self.size = ends[-1]

    def get(self) -> Tensor:
        return torch.cat([group.get().flatten() for group in self.groups])

    def set(self, vector: Tensor) -> None:
        for group, span in zip(self.groups, self.spans, strict=True):
            group.set(vector[span].view(group.shape))

    def normal_equations(
        self, run: ForwardPass, cotangents: Tensor, residuals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`JᵀJ` and `Jᵀr`, where row (o, n) of J is the gradient of `cotangents[o, n] · output[n]`.

        J is built a few rows at a time, so memory does not grow with rows × weights.
        """
        by_output = [
            torch.autograd.grad(run.output, run.sums, cotangent, retain_graph=True)
            for cotangent in cotangents
        ]
        gradients = [torch.stack([g.T for g in level], 1) for level in zip(*by_output, strict=True)]
        matrix, vector = residuals.new_zeros(self.size, self.size), residuals.new_zeros(self.size)
        for rows in row_chunks(residuals.shape[1], self.size * len(residuals)):
            part = residuals[:, rows]
            columns = part.new_empty(self.size, *part.shape)
            for group, span in zip(self.groups, self.spans, strict=True):
                group.fill(
                    columns[span].view(*group.shape, *part.shape),
                    group.features(run.inputs[group.level], rows),
                    gradients[group.level][..., rows],
                )
            columns = columns.flatten(1)
            vector.addmv_(columns, part.flatten())
            add_gram(matrix, columns)
        return matrix, vector


def row_chunks(rows: int, entries_per_row: int) -> Iterator[slice]:
    size = max(16, _ENTRIES_AT_ONCE // entries_per_row)
    return (slice(start, start + size) for start in range(0, rows, size))
