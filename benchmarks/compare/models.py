"""Each family of network, and its twin in plain torch with the same starting weights."""

import bisect
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

import kan_kernels as kk
from benchmarks.gaussian_peers import ExpandedRBFLayer, PlainFastKANLayer
from benchmarks.spline_peers import ClosedFormKANLayer, DenseKANLayer

FAMILIES = ("MLP", "KAN", "FastKAN", "MRBFN")
_PLAIN = {
    kk.FusedKANLayer: DenseKANLayer,
    kk.FusedFastKANLayer: PlainFastKANLayer,
    kk.FusedRBFLayer: ExpandedRBFLayer,
}


def build(
    family: str,
    width: Sequence[int],
    grid: int,
    fused: bool = True,
    seed: int = 0,
    closed_form: bool = False,
) -> nn.Sequential:
    """With `closed_form`, the plain KAN takes the form that is fastest under `torch.compile`."""
    torch.manual_seed(seed)
    layers: list[nn.Module]
    if family == "MLP":
        layers = [part for sizes in pairwise(width) for part in (nn.Linear(*sizes), nn.SiLU())][:-1]
    elif family == "KAN":
        layers = [
            kk.FusedKANLayer(*sizes, grid_size=grid, grid_range=(-2, 2))
            for sizes in pairwise(width)
        ]
    elif family == "FastKAN":
        layers = list(kk.FastKAN(width, num_grids=grid + 3).layers)
    else:
        network = kk.MRBFN(width)
        layers = [*network.layers, network.read_out]
    if not fused:
        plain = _PLAIN | ({kk.FusedKANLayer: ClosedFormKANLayer} if closed_form else {})
        layers = [plain[type(layer)](layer) if type(layer) in plain else layer for layer in layers]
    return nn.Sequential(*layers)


def parameter_count(family: str, width: Sequence[int], grid: int) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build(family, width, grid).parameters())


def width_for_count(family: str, width: Sequence[int], grid: int, count: int) -> list[int]:
    """Scale the hidden sizes until the network has about `count` parameters."""

    def scaled(first: int) -> list[int]:
        return [width[0], *(max(1, size * first // width[1]) for size in width[1:-1]), width[-1]]

    def size(first: int) -> int:
        return parameter_count(family, scaled(first), grid)

    above = bisect.bisect_left(range(count + 1), count, lo=1, key=size)
    return scaled(min(max(above - 1, 1), above, key=lambda first: abs(size(first) - count)))
