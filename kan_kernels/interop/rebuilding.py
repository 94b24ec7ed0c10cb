"""Build the KAN layer that a state dict came from, for the place of a given plain layer."""

import ast
from typing import Any

import torch
from torch import nn

from kan_kernels.bases.base import Basis
from kan_kernels.bases.registry import FUSED_BASES
from kan_kernels.layers.basis import BasisKANLayer
from kan_kernels.layers.conv import FusedKANConv1d, FusedKANConv2d, FusedKANConv3d
from kan_kernels.layers.huggingface import as_linear, conv1d_classes
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.layers.state import RECORD_KEY, Tensors, read_record

_CONVOLUTIONS = {
    each.torch_class: each for each in (FusedKANConv1d, FusedKANConv2d, FusedKANConv3d)
}


class NeedsCode(Exception):
    """The state dict does not tell how to build its layer."""


def rebuild_layer(old: nn.Module | None, tensors: Tensors) -> nn.Module | None:
    """The layer, without its weights, or None if its sizes are not those of `old`."""
    if old is not None and type(old) in conv1d_classes():
        old = as_linear(old)
    if not isinstance(old, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        raise NeedsCode("the model has no linear layer or convolution of that name")
    if RECORD_KEY not in tensors:
        raise NeedsCode("version 0.1.0 saved it without its options")
    options, _ = read_record(tensors[RECORD_KEY])
    coefficients = tensors.get("coefficients")
    is_linear = isinstance(old, nn.Linear)
    if coefficients is None or coefficients.dim() != 3 or is_linear == ("kernel_size" in options):
        raise NeedsCode(f"it is no spline or basis layer for an nn.{type(old).__name__}")
    activation = options["base_activation"]
    if not (activation is None or (isinstance(activation, str) and activation.isidentifier())):
        raise NeedsCode("its base_activation is your own")

    options |= {"bias": "bias" in tensors, "device": old.weight.device, "dtype": old.weight.dtype}
    options["generator"] = torch.Generator(old.weight.device)  # leaves torch's generator alone
    if options.get("basis"):
        options["basis"] = _basis(options["basis"])
    else:
        options |= _spline_options(coefficients.shape[1], tensors)
    layer: nn.Module
    if isinstance(old, nn.Linear):
        kind = BasisKANLayer if options.get("basis") else FusedKANLayer
        layer = kind(old.in_features, old.out_features, **options)
    else:
        layer = _CONVOLUTIONS[type(old)](old.in_channels, old.out_channels, **options)
    return layer if layer.get_parameter("coefficients").shape == coefficients.shape else None


def _spline_options(count: int, tensors: Tensors) -> dict[str, Any]:
    """A layer has G + k coefficients and G + 2k + 1 knots for each input."""
    knots = tensors["knots"]
    degree = knots.shape[1] - count - 1
    ends = (float(knots[:, degree].min()), float(knots[:, count].max()))
    return {"grid_size": count - degree, "spline_order": degree, "grid_range": ends}


def _basis(description: str) -> Basis:
    """One of our own bases from its repr, which is parsed but never run."""
    kinds: dict[str, Any] = {kind.__name__: kind for kind in FUSED_BASES.values()}
    name = description.partition("(")[0]
    if name not in kinds:
        raise NeedsCode(f"its basis {name} is your own")
    call = ast.parse(description, mode="eval").body
    assert isinstance(call, ast.Call)
    return kinds[name](**{str(word.arg): ast.literal_eval(word.value) for word in call.keywords})
