"""One level of a KAN: spline edges, symbolic edges, and the nodes that they feed."""

import copy
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kan_kernels.backends.interface import EdgeInputs, Scaling
from kan_kernels.backends.tracing import is_exporting_onnx
from kan_kernels.bases.bspline import basis_kind
from kan_kernels.bases.options import SILU, EdgeOptions
from kan_kernels.functional.activations import fused_activation
from kan_kernels.functional.splines import kan_linear, spline_sizes
from kan_kernels.functional.statistics import EdgeStatistics
from kan_kernels.layers.base import is_editable, is_plain
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.layers.library import LIBRARY, SymbolicFunction
from kan_kernels.layers.scaling import ScaledLayer
from kan_kernels.layers.state import Facts, Tensors
from kan_kernels.layers.symbolic import SymbolicEdge, SymbolicEdges
from kan_kernels.ops.scaled_edges import scaled_edges


class KANBlock(ScaledLayer):
    """`nodes = multiply(gain · splines(normalise(x)) + symbolic(x)) + offset`.

    Edges end in sums. The first sums are nodes as they are; each multiplication node then takes
    the product of the next `arities[n]`. `mask` tells which edges have a spline. The shifts and
    scales keep the splines' parameters near 1 whatever the data's units.
    """

    options = ("arities",)
    spline_weights = ("coefficients", "spline_scale", "base_weight", "bias")

    mask: Tensor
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
        self.add_units(like)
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

    @property
    def trains_splines(self) -> bool:
        """Whether the coefficients need a gradient, even if torch parametrizes them."""
        weights = self.splines.named_parameters()
        return any(weight.requires_grad for name, weight in weights if "coefficients" in name)

    @property
    def has_plain_weights(self) -> bool:
        """Whether the splines' weights are Parameters, so that writing to them has an effect."""
        return is_editable(self.splines, *self.spline_weights)

    @property
    def weight_dtype(self) -> torch.dtype:
        # Reading `coefficients` would run any parametrization of it once more.
        return self.splines.spline_scale.dtype

    def forward(self, x: Tensor) -> Tensor:
        if self.arities or self.symbolic.edges:
            return self.nodes(self.sums(x))
        is_normalised = self.input_warp is not None  # the kernel can shift and scale, but not warp
        if is_normalised:
            x = self.normalise(x)
        nodes = None if torch.compiler.is_compiling() else self._in_one_call(x, is_normalised)
        if nodes is not None:
            return nodes
        if is_exporting_onnx() and x.dim() == 2 and not is_normalised:
            return self._batch_last(x)
        sums = self.splines(x if is_normalised else self.normalise(x), mask=self.mask)
        return _cast(torch.addcmul(self.offset, sums, self.gain), sums.dtype)

    def _batch_last(self, x: Tensor) -> Tensor:
        """The same steps along whole columns: ONNX Runtime pays for each row that it broadcasts."""
        columns = (x.T - self.input_shift[:, None]) / self.input_scale[:, None]
        sums = self.splines(_cast(columns.T, self.weight_dtype), mask=self.mask)
        return _cast((sums.T * self.gain[:, None] + self.offset[:, None]).T, sums.dtype)

    def _in_one_call(self, x: Tensor, is_normalised: bool) -> Tensor | None:
        """The same result from one kernel, unless something needs the steps apart."""
        splines = self.splines
        if type(splines) is not FusedKANLayer or not is_plain(splines, FusedKANLayer):
            return None
        if type(x) is not Tensor or x.is_nested or x.dim() != 2 or not x.is_cpu:
            return None
        activation, base_weight = fused_activation(splines.base_activation), splines.base_weight
        if activation is None and base_weight is not None:
            return None
        shift, divisor = (None, None) if is_normalised else (self.input_shift, self.input_scale)
        knots, coefficients, bias = splines.knots, splines.coefficients, splines.bias
        _, degree = spline_sizes(knots, coefficients)
        return scaled_edges(
            EdgeOptions(basis_kind(splines.outside), degree, activation or SILU),
            EdgeInputs(x, None, knots, coefficients, splines.spline_scale, base_weight, bias),
            Scaling(shift, divisor, self.mask, self.gain, self.offset),
        )

    def sums(self, x: Tensor) -> Tensor:
        """`(..., in) -> (..., sums)`: the totals of the edges that end in each sum."""
        sums = self.splines(self.normalise(x), mask=self.mask)
        dtype = sums.dtype
        sums = sums * self.gain
        if self.symbolic.edges:
            targets = torch.tensor(self.symbolic.targets, device=x.device)
            sums = sums.index_add(-1, targets, self.symbolic(x).to(sums.dtype))
        return _cast(sums, dtype)

    def nodes(self, sums: Tensor) -> Tensor:
        """`(..., sums) -> (..., nodes)`: the plain sums, and then the products."""
        if self.arities:
            plain, *groups = sums.split([self.plain_count, *self.arities], -1)
            products = [functools.reduce(torch.mul, group.split(1, -1)) for group in groups]
            sums = torch.cat([plain, *products], -1)
        return _cast(sums + self.offset, sums.dtype)

    def spline_statistics(self, x: Tensor) -> EdgeStatistics:
        """Each spline's mean size, mean and spread over the rows of x, before `gain`."""
        return self.splines.edge_statistics(self.normalise(x), self.mask)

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
        x, splines = x.double(), self.splines
        knots, *weights = (
            None if weight is None else weight[source, None].double()
            for weight in splines.edge_weights(self.mask)
        )
        values = self.gain * kan_linear(
            self.units.select([source]).apply(x[:, None]), knots, *weights,  # type: ignore[arg-type]
            base_activation=splines.base_activation, outside=splines.outside,
        )  # fmt: skip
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
        """Replace the edges that `(in, sums)` marks by their `means`, which go into the bias.

        A symbolic edge keeps its row of `affine`, as the function "0", so that an optimiser's
        Parameters keep their shapes. `SymbolicEdges.drop_removed` drops such rows.
        """
        assert self.splines.bias is not None
        self.splines.bias.add_(means.where(removed, 0).sum(0) / self.gain)
        self.mask &= ~removed
        for index, (edge, affine) in enumerate(self.symbolic.entries()):
            if removed[edge.source, edge.target]:
                self.symbolic.edges[index] = edge._replace(function=LIBRARY["0"])
                affine.zero_()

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
        block.set_units(self.units.select(inputs))
        block.gain, block.offset = self.gain[sums], self.offset[nodes]
        block.symbolic = copy.deepcopy(self.symbolic)
        block.symbolic.assign(
            (SymbolicEdge(inputs.index(source), sums.index(target), function), affine)
            for (source, target, function), affine in self.symbolic.entries()
            if source in inputs and target in sums
        )
        return block.train(self.training)

    def facts(self) -> Facts:
        return {**super().facts(), "symbolic": self.symbolic.describe()}

    def check_facts(self, facts: Facts, tensors: Tensors) -> None:
        super().check_facts(facts, tensors)
        places = [(edge.source, edge.target) for edge in self.symbolic.resolve(facts["symbolic"])]
        inside = all(i in range(self.in_features) and j in range(self.sum_count) for i, j in places)
        if not inside or places != sorted(set(places)):
            raise ValueError(f"the symbolic edges {places} do not fit their layer")
        affine = tensors.get("symbolic.affine")
        if affine is not None and affine.shape != (len(places), 4):
            raise RuntimeError(
                f"size mismatch for symbolic.affine: the checkpoint has shape "
                f"{tuple(affine.shape)}, but the layer has {len(places)} symbolic edges"
            )

    def restore(self, facts: Facts, tensors: Tensors) -> None:
        super().restore(facts, tensors)
        self.symbolic.resize(self.symbolic.resolve(facts["symbolic"]), self.splines.spline_scale)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", arities={self.arities}" if self.arities else "")


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values.dtype is dtype else values.to(dtype)
