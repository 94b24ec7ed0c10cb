"""The base branch's activation."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.bases.options import IDENTITY, SILU

Activation = str | Callable[[Tensor], Tensor] | None

_FUSED = {"silu": SILU, "identity": IDENTITY}

_NAMED: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "identity": torch.positive,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "gelu": F.gelu,
    "mish": F.mish,
    "softplus": F.softplus,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def check_activation(activation: object) -> None:
    known = activation in _NAMED if isinstance(activation, str) else callable(activation)
    if isinstance(activation, type) or not (known or activation is None):
        raise ValueError(
            f"base_activation must be None, a function, a module instance or one of "
            f"{', '.join(_NAMED)}; got {activation!r}"
        )


def fused_activation(activation: Activation) -> int | None:
    """Its number in the kernels, or None if it has to run as a separate matrix product."""
    return _FUSED.get(activation) if isinstance(activation, str) else None


def activate(activation: Activation, x: Tensor) -> Tensor:
    check_activation(activation)
    if activation is None:
        raise ValueError("base_weight was given, but base_activation is None")
    if isinstance(activation, str):
        return _NAMED[activation](x)
    # An in-place activation would overwrite the caller's x, which the splines read too.
    return activation(x.clone() if getattr(activation, "inplace", False) else x)
