"""One level of a KAN: spline edges, symbolic edges, and the nodes that they feed."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kan_kernels.functional.splines import kan_linear
from kan_kernels.functional.statistics import EdgeStatistics, edge_statistics
from kan_kernels.layers.base import FusedLayer
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.layers.library import SymbolicFunction
from kan_kernels.layers.symbolic import SymbolicEdge, SymbolicEdges


class KANBlock(FusedLayer):
    """`nodes = multiply(gain · splines((x - input_shift) / input_scale) + symbolic(x)) + offset`.

    Edges end in sums. The first sums are nodes as they are; each multiplication node then takes
    the product of the next `arities[n]`. `mask` tells which edges have a spline. The shifts and
    scales keep the splines' parameters near 1 whatever the data's units.
    """

    mask: Tensor
    input_shift: Tensor
    input_scale: Tensor
    gain: Tensor
    offset: Tensor

    def __init__(self, splines: FusedKANLayer, arities: Sequence[int] = ()) -> None:
        inputs, sums = splines.in_features, splines.out_features
        super().__init__(inputs, sums - sum(arities) + len(arities), None)
        self.splines = splines
        self.symbolic = SymbolicEdges()
        self.arities = tuple(arities)
        like = splines.knots
        self.register_buffer("mask", like.new_ones(inputs, sums, dtype=torch.bool))
        self.register_buffer("input_shift", like.new_zeros(inputs))
        self.register_buffer("input_scale", like.new_ones(inputs))
        self.register_buffer("gain", like.new_ones(sums))
        self.register_buffer("offset", like.new_zeros(self.out_features))

    @property
    def sum_count(self) -> int:
        return self.splines.out_features

    @property
    def plain_count(self) -> int:
        return self.out_features - len(self.arities)

    @property
    def factors(self) -> list[range]:
        """For each node, the sums that it is the product of."""
        ends = itertools.accumulate((1,) * self.plain_count + self.arities, initial=0)
        return [range(start, end) for start, end in itertools.pairwise(ends)]

    @property
    def grid_ends(self) -> Tensor:
        """`(2, in)`: where each grid starts and ends, in normalised units."""
        degree = self.splines.spline_order
        return self.splines.knots.detach()[:, [degree, -1 - degree]].T

    @property
    def active(self) -> Tensor:
        """`(in, sums)`: which edges have a spline, or a formula that is not constant."""
        active = self.mask.clone()
        for source, target, function in self.symbolic.edges:
            active[source, target] |= function.name != "0"
        return active

    def forward(self, x: Tensor) -> Tensor:
        return self.nodes(self.sums(x))

    def normalise(self, x: Tensor) -> Tensor:
        # Shifting first keeps the digits of float64 data that a float32 model could not hold.
        return ((x - self.input_shift) / self.input_scale).to(self.splines.coefficients.dtype)

    def sums(self, x: Tensor) -> Tensor:
        splines = self.splines
        sums = kan_linear(self.normalise(x), *self._weights(), splines.bias, **self._options())
        dtype = sums.dtype
        sums = sums * self.gain
        if self.symbolic.edges:
            targets = torch.tensor(self.symbolic.targets, device=x.device)
            sums = sums.index_add(-1, targets, self.symbolic(x).to(sums.dtype))
        return sums.to(dtype)

    def nodes(self, sums: Tensor) -> Tensor:
        if self.arities:
            plain, *groups = sums.split([self.plain_count, *self.arities], -1)
            products: list[Any] = [math.prod(group.split(1, -1)) for group in groups]
            sums = torch.cat([plain, *products], -1)
        return (sums + self.offset).to(sums.dtype)

    def spline_statistics(self, x: Tensor) -> EdgeStatistics:
        """Of the splines alone, before `gain`."""
        return edge_statistics(self.normalise(x), *self._weights(), **self._options())

    @torch.no_grad()
    def edge_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of every edge over the rows of x."""
        _, mean, std = self.spline_statistics(x)
        mean, std = mean * self.gain, std * self.gain.abs()
        for source in set(self.symbolic.sources):
            values = self.edge_values(source, x[:, source])
            mean[source], std[source] = values.mean(0), values.std(0, correction=0)
        return mean, std

    @torch.no_grad()
    def edge_values(self, source: int, x: Tensor) -> Tensor:
        """The edges from one input, at its values x, in float64: `(rows,) -> (rows, sums)`."""
        x = x.double()
        scaled = (x - self.input_shift[source]) / self.input_scale[source]
        weights: list[Any] = [w if w is None else w[source, None].double() for w in self._weights()]
        values = kan_linear(scaled[:, None], *weights, **self._options()) * self.gain
        for edge, (a, b, c, d) in self.symbolic.entries():
            if edge.source == source:
                values[:, edge.target] += c * edge.function.apply(a * x + b) + d
        return values

    def function_on(self, source: int, target: int) -> SymbolicFunction | None:
        found = (edge.function for edge in self.symbolic.edges if edge[:2] == (source, target))
        return next(found, None)

    def set_edge(
        self, source: int, target: int, formula: tuple[SymbolicFunction, Tensor] | None
    ) -> None:
        """Give an edge a function and its `(a, b, c, d)`, or with None its spline back."""
        entries = [entry for entry in self.symbolic.entries() if entry[0][:2] != (source, target)]
        if formula is not None:
            affine = formula[1].to(self.splines.coefficients)
            entries.append((SymbolicEdge(source, target, formula[0]), affine))
        self.symbolic.assign(entries)
        self.mask[source, target] = formula is None

    @torch.no_grad()
    def remove_edges(self, removed: Tensor, means: Tensor) -> None:
        """Replace the edges that `(in, sums)` marks by their `means`, which go into the bias."""
        assert self.splines.bias is not None
        self.splines.bias.add_(means.where(removed, 0).sum(0) / self.gain)
        self.mask &= ~removed
        self.symbolic.assign(
            entry for entry in self.symbolic.entries() if not removed[entry[0][:2]]
        )

    @torch.no_grad()
    def subset(self, inputs: list[int], nodes: list[int]) -> "KANBlock":
        """A copy with only these inputs and nodes, both in increasing order."""
        factors = self.factors
        sums = [index for node in nodes for index in factors[node]]
        splines = copy.deepcopy(self.splines)
        splines.in_features, splines.out_features = len(inputs), len(sums)
        splines.knots = splines.knots[inputs]
        for name, old in self.splines.named_parameters(recurse=False):
            kept = (old if name == "bias" else old[inputs])[..., sums].contiguous()
            setattr(splines, name, nn.Parameter(kept, old.requires_grad))
        arities = [len(factors[node]) for node in nodes if node >= self.plain_count]
        block = KANBlock(splines, arities)
        block.mask = self.mask[inputs][:, sums].contiguous()
        block.input_shift, block.input_scale = self.input_shift[inputs], self.input_scale[inputs]
        block.gain, block.offset = self.gain[sums], self.offset[nodes]
        block.symbolic = copy.deepcopy(self.symbolic)
        block.symbolic.assign(
            (SymbolicEdge(inputs.index(source), sums.index(target), function), affine)
            for (source, target, function), affine in self.symbolic.entries()
            if source in inputs and target in sums
        )
        return block.train(self.training)

    def _weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        splines, mask = self.splines, self.mask
        base = None if splines.base_weight is None else splines.base_weight * mask
        return splines.knots, splines.coefficients, splines.spline_scale * mask, base

    def _options(self) -> dict[str, Any]:
        return {"base_activation": self.splines.base_activation, "outside": self.splines.outside}

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", arities={self.arities}" if self.arities else "")
