"""The spline convolutions of torch-conv-kan."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from kan_kernels.functional.activations import Activation
from kan_kernels.layers.conv import FusedKANConv1d, FusedKANConv2d, FusedKANConv3d

_CLASSES = {1: FusedKANConv1d, 2: FusedKANConv2d, 3: FusedKANConv3d}
_PARTS = (
    "base_conv", "spline_conv", "layer_norm", "prelus", "dropout", "base_activation", "grid",
    "grid_size", "grid_range", "spline_order",
)  # fmt: skip


class PerGroup(nn.ModuleList):
    """Applies each of its modules to an equal share of the channels."""

    def forward(self, images: Tensor) -> Tensor:
        shares = images.chunk(len(self), 1)
        return torch.cat([module(share) for module, share in zip(self, shares, strict=True)], 1)


def from_torch_conv_kan(layer: Any) -> nn.Sequential:
    """A `KANConv1DLayer`, `KANConv2DLayer` or `KANConv3DLayer` of torch-conv-kan, on fused kernels.

    Args:
        layer: the module itself, since its state dict records neither its stride nor its grid.

    Returns:
        A KAN convolution, and then copies of the layer's normalisation, PReLU and any dropout.

    Example:
        >>> from kan_convs import KANConv2DLayer  # doctest: +SKIP
        >>> fused = kk.interop.from_torch_conv_kan(KANConv2DLayer(3, 8, 3))  # doctest: +SKIP
    """
    missing = [name for name in _PARTS if not hasattr(layer, name)]
    if missing:
        raise TypeError(
            f"layer must be a spline convolution of torch-conv-kan, such as a KANConv2DLayer, but "
            f"this {type(layer).__name__} has no {', '.join(missing)}"
        )
    first, groups = layer.base_conv[0], len(layer.base_conv)
    weight = first.weight
    conv = _CLASSES[len(first.kernel_size)](
        groups * first.in_channels, groups * first.out_channels, first.kernel_size, first.stride,
        first.padding, first.dilation, groups, False, "zeros", "meta", weight.dtype,
        grid_size=layer.grid_size, spline_order=layer.spline_order, grid_range=layer.grid_range,
        outside="taper",
    ).to_empty(device=weight.device)  # fmt: skip
    conv.base_activation = _activation(layer.base_activation)
    coefficients, base_weight = (
        conv.from_filters(torch.cat([each.weight for each in convs]))
        for convs in (layer.spline_conv, layer.base_conv)
    )
    own = {
        "knots": layer.grid.expand(conv.in_channels, -1),
        "coefficients": coefficients,
        "spline_scale": torch.ones_like(base_weight[:, 0]),
        "base_weight": base_weight[:, 0],
    }
    conv.load_state_dict(own, strict=False)  # a module as the activation keeps its own state
    conv.get_parameter("spline_scale").requires_grad_(False)

    pairs = [nn.Sequential(*pair) for pair in zip(layer.layer_norm, layer.prelus, strict=True)]
    after = [*pairs[0]] if groups == 1 else [PerGroup(pairs)]
    after += [] if layer.dropout is None else [layer.dropout]
    result = nn.Sequential(conv.train(layer.training), *copy.deepcopy(after))
    result.training = layer.training  # `train()` would thaw a normalisation that was frozen
    return result


def _activation(module: nn.Module) -> Activation:
    """By name where the kernels have it."""
    named: dict[type, str] = {nn.SiLU: "silu", nn.Identity: "identity"}
    return named.get(type(module)) or copy.deepcopy(module)
