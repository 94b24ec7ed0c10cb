"""The edges that leave one node, ready to draw."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kan_kernels.layers.block import KANBlock
from kan_kernels.plots.axis import Axis, axis_for, is_discrete
from kan_kernels.plots.canvas import Array

_NEGLIGIBLE = 1e-12  # of a node's or a sum's unit: what a sparsity penalty leaves of a dead one


class Edges(NamedTuple):
    """An edge's constant part could as well belong to the next, so each has its mean taken off."""

    data: Array  # (rows,): the node's finite values
    axis: Axis
    are_points: bool  # whether the node takes so few values that only those are drawn
    x: Array  # (places,)
    y: Array  # (places, sums), with NaN where a formula is not defined


def edges_from(block: KANBlock, source: int, inputs: Tensor, places: int) -> Edges:
    """The edges from input `source`, over the range of its `(rows,)` values."""

    def values_at(x: Array) -> Array:
        values = block.edge_values(source, torch.from_numpy(x).to(inputs.device)).numpy(force=True)
        return np.where(np.isfinite(values), values, np.nan)

    data = inputs[inputs.isfinite()].double().numpy(force=True)
    if block.mask[source].any() and np.abs(data).max() < _NEGLIGIBLE * block.input_scale[source]:
        data = np.zeros_like(data)
    distinct, axis = np.unique(data), axis_for(data)
    x = distinct if is_discrete(distinct) else axis.spread(places)
    means = np.ma.masked_invalid(values_at(data)).mean(0).filled(0)
    y, floors = values_at(x) - means, _NEGLIGIBLE * block.gain.abs() * block.mask[source]
    y[:, np.abs(y).max(0) < floors.numpy(force=True)] = 0
    return Edges(data, axis, is_discrete(distinct), x, y)
