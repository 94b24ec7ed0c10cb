"""What every layer needs in order to stand where an `nn.Linear` stood."""

from typing import Any, NoReturn

import torch
from torch import nn

from kan_kernels.bases.arguments import positive_int
from kan_kernels.compat import has_global_hooks, has_own_hooks, own_parameters
from kan_kernels.layers.state import StatefulModule
from kan_kernels.ops.checks import FLOAT_DTYPES

Device = torch.device | str | int | None
Generator = torch.Generator | None


class FusedLayer(StatefulModule):
    """A map from `(..., in_features)` to `(..., out_features)`. See `StatefulModule` for state."""

    def __init__(self, in_features: int, out_features: int, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.in_features = positive_int("in_features", in_features)
        self.out_features = positive_int("out_features", out_features)
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype must be float32, float64, bfloat16 or float16, got {dtype}")

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class NoWeight:
    """The `.weight` of a layer whose parent looks at that attribute before calling the layer.

    `nn.TransformerEncoder` and its layers hand `linear1.weight` to a fused path that would skip
    the splines, unless the object defines `__torch_function__`. Computing with it is an error.
    """

    _WHY = (
        "a kan_kernels layer has no weight matrix, so its parent must call it rather than compute "
        "with its .weight; keep torch's own layer in this place"
    )

    def __init__(self, layer: nn.Module) -> None:
        self.parameters = own_parameters(layer)  # holding the layer would make a cycle

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device") and self.parameters:  # models read these to cast their input
            return getattr(next(iter(self.parameters.values())), name)
        raise AttributeError(f"{self._WHY} (it asked for .weight.{name})")

    @classmethod
    def __torch_function__(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(cls._WHY)


def _stop_fast_path(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, nn.TransformerEncoderLayer) and isinstance(child, FusedLayer):
        vars(child)["weight"] = NoWeight(child)
        if not hasattr(child, "bias"):
            vars(child)["bias"] = None


nn.modules.module.register_module_module_registration_hook(_stop_fast_path)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module would run `kind.forward` and nothing else."""
    overridden = type(module).forward is not kind.forward or "forward" in vars(module)
    return not (overridden or has_own_hooks(module) or has_global_hooks())


def is_editable(module: nn.Module, *names: str) -> bool:
    """Whether these weights are Parameters or absent, and not computed from others on each call."""
    return all(isinstance(getattr(module, name), nn.Parameter | None) for name in names)


def check_editable(module: nn.Module, *names: str) -> None:
    if not is_editable(module, *names):
        raise ValueError(
            "this would write weights that torch computes from others: first remove the "
            f"parametrizations and pruning masks from {type(module).__name__}"
        )


def empty_parameter(*shape: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


def new_linear(
    inputs: int, outputs: int, bias: bool, device: Device, dtype: torch.dtype | None
) -> nn.Linear:
    """An `nn.Linear` whose weights are unset, so that making it draws no random numbers."""
    linear = nn.Linear(inputs, outputs, bias, "meta", dtype)
    for name, meta in list(linear.named_parameters()):
        setattr(linear, name, empty_parameter(*meta.shape, device=device, dtype=dtype))
    return linear


@torch.no_grad()
def reset_linear(linear: nn.Linear, generator: Generator) -> None:
    """Draw the starting values of an `nn.Linear`, from this generator."""
    bound = linear.in_features**-0.5
    for parameter in linear.parameters():
        parameter.uniform_(-bound, bound, generator=generator)
