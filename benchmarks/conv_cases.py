"""The cases for 3 × 3 convolutions, (batch, in, out, side, grid), and their peers."""

from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import kan_kernels as kk
from benchmarks.case import Case, Contender, Setting, compiled, training


class DenseBasisConv(nn.Module):
    """The cubic B-splines of an even grid in closed form, and then one channels-last convolution.

    It has a single weight for each function, so it is spared the work of a spline scale.
    """

    def __init__(self, layer: kk.FusedKANConv2d) -> None:
        super().__init__()
        self.grid_size = layer.grid_size
        weights = torch.cat([layer.coefficients, layer.base_weight.unsqueeze(1)], 1).detach()
        filters = weights.unflatten(2, (3, 3, -1)).permute(4, 1, 0, 2, 3).flatten(1, 2)
        self.filters = nn.Parameter(filters.contiguous(memory_format=torch.channels_last))

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.movedim(1, -1).unsqueeze(-2)
        centres = torch.arange(-1, self.grid_size + 2).to(x).unsqueeze(1)
        steps = ((pixels + 1) * (self.grid_size / 2) - centres).abs()
        splines = (F.relu(2 - steps) ** 3 - 4 * F.relu(1 - steps) ** 3) / 6
        channels = torch.cat([splines, F.silu(pixels)], -2).flatten(-2)
        return F.conv2d(channels.movedim(-1, 1), self.filters, padding=1)


def published(layer: kk.FusedKANConv2d) -> nn.Module:
    """The convkan package's layer with the same weights. It unfolds the patches."""
    from convkan import ConvKAN

    peer = ConvKAN(layer.in_channels, layer.out_channels, 3, padding=1, grid_size=layer.grid_size)
    own = peer.to(layer.coefficients).kan_layer
    by_patch = layer.coefficients.unflatten(2, (9, -1)).permute(3, 0, 2, 1).flatten(1, 2)
    own.spline_weight.data.copy_(by_patch)
    own.spline_scaler.data.fill_(1)
    own.base_weight.data.copy_(layer.base_weight.view(-1, layer.out_channels).T)
    return peer


def conv(setting: Setting, *shape: int, channels_last: bool = True) -> Case:
    batch, in_channels, out_channels, side, grid = shape
    arguments = (in_channels, out_channels, 3, 1, 1)
    layer = kk.FusedKANConv2d(*arguments, bias=False, grid_size=grid, **setting.like)
    # convkan's padding adds φ(0), so the two agree only where that is zero.
    at_zero = kk.bases.BSpline(grid)(torch.zeros(1, **setting.like))
    layer.coefficients.data -= at_zero @ layer.coefficients.data

    peers: dict[str, Contender] = {"dense basis compiled": compiled(DenseBasisConv(layer))}
    if channels_last:
        peers["dense basis"] = DenseBasisConv(layer)
    elif find_spec("convkan"):
        peers["convkan"] = published(layer)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = setting.uniform(batch, in_channels, side, side).contiguous(memory_format=layout)
    plain = nn.Conv2d(*arguments, **setting.like).to(memory_format=layout)
    return Case(str(shape), x, layer, peers, {"nn.Conv2d": plain}, {"training": training})
