"""How much each edge, node and feature matters to the outputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.data.datasets import Data
from kan_kernels.data.sampling import seeded
from kan_kernels.layers.stack import KANStack
from kan_kernels.workflow.data import points_for

_SHUFFLED_ROWS = 512  # each input costs a pass over them
_NOISE_ULPS = 4  # a sum that varies by less is constant but for rounding


class Importance(NamedTuple):
    """Shares of the outputs' spread; an output scores 1."""

    edges: list[Tensor]  # for each layer, (in, sums)
    nodes: list[Tensor]  # for each level, from the inputs in use to the outputs
    features: Tensor  # for each column of x; 0 for a pruned one


@torch.no_grad()
def importance(stack: KANStack, x: Data | None = None) -> Importance:
    """Pass the scores back from the outputs, in proportion to the edges' standard deviations.

    An edge scores `score(sum) · std(edge) / std(sum)`, and a node the total of its outgoing
    edges. A product's factor scores what the product would lose if that factor were constant.
    With hidden levels, each input's edges are then scaled to the effect of shuffling that input.

    Args:
        x: `(rows, in)` data to judge by; by default the rows that `fit` kept.

    Example:
        >>> scores = kk.KAN([4, 3, 1]).attribute()
        >>> scores.features.shape, scores.edges[0].shape
        (torch.Size([4]), torch.Size([4, 3]))
    """
    values = stack.activations(points_for(stack, x))
    if not all(value.isfinite().all() for value in values):
        raise ValueError("the model gives NaN or infinite values on this data")
    nodes = [torch.ones_like(stack.blocks[-1].offset)]
    if stack.sample is not None and stack.sample.classes:  # logits share one unit
        spreads = values[-1].to(nodes[0]).std(0, correction=0)
        nodes = [spreads / spreads.max().clamp(min=1e-30)]
    edges: list[Tensor] = []
    for block, inputs in zip(stack.blocks[::-1], values[-2::-1], strict=True):
        sums = block.sums(inputs).to(block.gain)
        spreads = block.edge_moments(inputs)[1]
        factor_scores = [
            nodes[0][node] * _factor_shares(sums[:, list(factors)])
            for node, factors in enumerate(block.factors)
            if node >= block.plain_count
        ]
        sum_scores = torch.cat([nodes[0][: block.plain_count], *factor_scores])
        # Edges that cancel each other would otherwise score without bound.
        total = torch.maximum(sums.std(0, correction=0), spreads.amax(0))
        noise = _NOISE_ULPS * torch.finfo(stack.dtype).eps * sums.abs().amax(0)
        edges.insert(0, (sum_scores * spreads / total).where(total > noise, 0))
        nodes.insert(0, edges[0].sum(1))
    if len(stack.layers) > 1:
        shuffled = _shuffling_scores(stack, values, nodes[-1])
        factors = shuffled / nodes[0]
        edges[0] = edges[0] * factors.where(factors.isfinite(), 1)[:, None]
        nodes[0] = edges[0].sum(1)
    features = nodes[0].new_zeros(stack.in_features)
    features[stack.input_id] = nodes[0]
    return Importance(edges, nodes, features)


def edge_scores(
    metric: str, stack: KANStack, values: list[Tensor], backward: Importance
) -> list[Tensor]:
    """`(in, sums)` for each layer, by one of pykan's metrics. `values` are the nodes' values."""
    if metric == "backward":
        return backward.edges
    if metric not in ("forward_u", "forward_n"):
        raise ValueError(f'metric must be "backward", "forward_u" or "forward_n", got {metric!r}')
    scores = []
    for block, inputs in zip(stack.blocks, values, strict=False):
        spreads, unit = block.edge_moments(inputs)[1], inputs.std(0, correction=0)[:, None]
        scores.append(spreads if metric == "forward_u" else (spreads / unit).where(unit > 0, 0))
    return scores


def _shuffling_scores(stack: KANStack, values: list[Tensor], weights: Tensor) -> Tensor:
    """How far the outputs move when one input is shuffled among the rows.

    Spreads alone mislead here: a 0/1 input can split a hidden node into two far clusters that the
    next layer treats alike.
    """
    first, *rest = stack.blocks
    rows = torch.randperm(len(values[0]), generator=seeded(0))[:_SHUFFLED_ROWS].to(stack.device)
    x, output = values[0][rows], values[-1][rows].to(weights)
    sums, spreads = first.sums(x), output.std(0, correction=0)
    changes = []
    for source in range(first.in_features):
        own = first.edge_values(source, x[:, source])
        hidden = first.nodes(sums + (own.roll(1, 0) - own).to(sums))
        for block in rest:
            hidden = block(hidden)
        changes.append((hidden - output).std(0, correction=0))
    return torch.stack(changes) @ (weights / (math.sqrt(2) * spreads)).where(spreads > 0, 0)


def _factor_shares(factors: Tensor) -> Tensor:
    product = factors.prod(1)
    spread = product.std(correction=0)
    shares = []
    for index in range(factors.shape[1]):
        held = factors.clone()
        held[:, index] = factors[:, index].mean()
        shares.append((product - held.prod(1)).std(correction=0) / spread.where(spread > 0, 1))
    return torch.stack(shares).clamp(max=1)
