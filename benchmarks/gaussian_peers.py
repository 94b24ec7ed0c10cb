"""FastKAN and RBF layers in plain torch, each with the weights of one of ours."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import kan_kernels as kk
from benchmarks.products import Product


class PlainFastKANLayer(nn.Module):
    """The Gaussians and SiLU side by side, and one product."""

    def __init__(self, layer: kk.FusedFastKANLayer, product: Product = F.linear) -> None:
        super().__init__()
        self.layernorm, self.product, self.bias = layer.layernorm, product, layer.bias
        self.register_buffer("knots", layer.centres.clone())
        weights = torch.cat([layer.coefficients, layer.base_weight.unsqueeze(1)], 1).detach()
        self.weight = nn.Parameter(weights.permute(2, 1, 0).flatten(1).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        z, centres = x if self.layernorm is None else self.layernorm(x), self.knots
        steps = (z.unsqueeze(1) - centres[:, None]) * (1 / (centres[1] - centres[0]))
        columns = torch.cat([torch.exp(-steps * steps).to(x.dtype), F.silu(x).unsqueeze(1)], 1)
        return self.product(columns.flatten(1), self.weight, self.bias)


class _PlainRBFLayer(nn.Module):
    def __init__(self, layer: kk.FusedRBFLayer, product: Product = F.linear) -> None:
        super().__init__()
        self.centres, self.log_sigmas, self.product = layer.centres, layer.log_sigmas, product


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
        return torch.exp(self.product(torch.cat([x, squares], 1), weights, bias))


class CdistRBFLayer(_PlainRBFLayer):
    def forward(self, x: Tensor) -> Tensor:
        return torch.exp(torch.cdist(x, self.centres).square() * -torch.exp(-self.log_sigmas))
