"""FastKAN and RBF layers in plain torch, each sharing the weights of one of ours."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import kan_kernels as kk


class PlainFastKANLayer(nn.Module):
    def __init__(self, layer: kk.FusedFastKANLayer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        low, high = layer.grid_range
        z = x if layer.layernorm is None else layer.layernorm(x)
        steps = (z.unsqueeze(-1) - layer.centres) * ((layer.num_grids - 1) / (high - low))
        base = F.linear(F.silu(x), layer.base_weight.T, layer.bias)
        basis = torch.exp(-steps * steps).to(x.dtype)
        return torch.addmm(base, basis.flatten(1), layer.coefficients.flatten(0, 1))


class _PlainRBFLayer(nn.Module):
    def __init__(self, layer: kk.FusedRBFLayer) -> None:
        super().__init__()
        self.centres, self.log_sigmas = layer.centres, layer.log_sigmas


class BroadcastRBFLayer(_PlainRBFLayer):
    """Exact, through a batch x centres x in tensor."""

    def forward(self, x: Tensor) -> Tensor:
        squares, precision = (x.unsqueeze(1) - self.centres).square(), torch.exp(-self.log_sigmas)
        per_input = precision.dim() == 2
        return torch.exp(
            -(squares * precision).sum(2) if per_input else squares.sum(2) * -precision
        )


class ExpandedRBFLayer(_PlainRBFLayer):
    """`x² - 2xc + c²` as one matrix product. It cancels when the data is far from the origin."""

    def forward(self, x: Tensor) -> Tensor:
        precision = torch.exp(-self.log_sigmas).view(len(self.centres), -1)
        squares = x.square() if precision.shape[1] > 1 else x.square().sum(1, keepdim=True)
        weights = torch.cat([2 * precision * self.centres, -precision], 1)
        bias = -(precision * self.centres.square()).sum(1)
        return torch.exp(F.linear(torch.cat([x, squares], 1), weights, bias))


class CdistRBFLayer(_PlainRBFLayer):
    def forward(self, x: Tensor) -> Tensor:
        return torch.exp(torch.cdist(x, self.centres).square() * -torch.exp(-self.log_sigmas))
