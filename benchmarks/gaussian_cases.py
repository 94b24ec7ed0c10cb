"""The cases for FastKAN, (batch, in, out, centres), and RBF layers, (batch, in, centres)."""

import copy

from torch import nn

import kan_kernels as kk
from benchmarks.case import Case, Contender, Setting, compiled
from benchmarks.gaussian_peers import (
    BroadcastRBFLayer,
    CdistRBFLayer,
    ExpandedRBFLayer,
    PlainFastKANLayer,
)
from benchmarks.products import products

_BROADCAST_MOST_VALUES = 5e8


def fastkan(setting: Setting, *shape: int) -> Case:
    batch, in_features, out_features, centres = shape
    layer = kk.FusedFastKANLayer(in_features, out_features, num_grids=centres, **setting.like)
    peers: dict[str, Contender] = {"plain": PlainFastKANLayer(layer)}
    for ending, product in products(setting.device).items():
        peers[f"plain compiled{ending}"] = compiled(PlainFastKANLayer(layer, product))
    linear = nn.Linear(in_features, out_features, **setting.like)
    return Case(str(shape), setting.normal(batch, in_features), layer, peers, {"nn.Linear": linear})


def rbf(setting: Setting, *shape: int, per_input: bool = False) -> Case:
    batch, in_features, centres = shape
    layer = kk.FusedRBFLayer(in_features, centres, per_dimension_sigma=per_input, **setting.like)
    peers: dict[str, Contender] = {"expanded": ExpandedRBFLayer(layer)}
    for ending, product in products(setting.device).items():
        peers[f"expanded compiled{ending}"] = compiled(ExpandedRBFLayer(layer, product))
    if not per_input and setting.dtype.itemsize > 2:
        peers["cdist"] = CdistRBFLayer(layer)
    if batch * in_features * centres <= _BROADCAST_MOST_VALUES:
        peers["broadcast"] = BroadcastRBFLayer(layer)
    linear = nn.Linear(in_features, centres, **setting.like)
    return Case(str(shape), setting.normal(batch, in_features), layer, peers, {"nn.Linear": linear})


def underflow(setting: Setting, *shape: int) -> Case:
    """Widths so small that most outputs would be denormal or zero, beside ordinary ones."""
    batch, in_features, centres = shape
    ordinary = kk.FusedRBFLayer(in_features, centres, **setting.like)
    layer = copy.deepcopy(ordinary)
    layer.log_sigmas.data.fill_(2 * in_features / 92).log_()
    return Case(str(shape), setting.normal(batch, in_features), layer, {}, {"ordinary": ordinary})


def read_out(setting: Setting, *shape: int) -> Case:
    batch, in_features, centres = shape
    network = kk.RBFN([in_features, centres, 1], **setting.like)
    plain = nn.Sequential(ExpandedRBFLayer(network.layers[0]), network.read_out)
    peers = {"expanded": plain, "expanded compiled": compiled(plain)}
    return Case(str(shape), setting.normal(batch, in_features), network, peers)
