"""What every layer needs in order to stand where an `nn.Linear` stood."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kan_kernels.data.checks import positive_int
from kan_kernels.functional.arguments import FLOAT_DTYPES

Device = torch.device | str | int | None


class FusedLayer(nn.Module):
    """Keeps its buffers, which hold grids, in at least float32, and loads all or nothing."""

    def __init__(self, in_features: int, out_features: int, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.in_features = positive_int("in_features", in_features)
        self.out_features = positive_int("out_features", out_features)
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype must be float32, float64, bfloat16 or float16, got {dtype}")

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def tensors(self, names: tuple[str, ...]) -> Sequence[Any]:
        """These attributes. `nn.Module.__getattr__` alone would take longer than a small kernel."""
        if not is_compiling():
            try:
                return operator.itemgetter(*names)(self._buffers | self._parameters)
            except KeyError:  # a parametrization, say, has put something else in one's place
                pass
        return [getattr(self, name) for name in names]

    def check_buffer(self, name: str, value: Tensor) -> None:
        """Raise ValueError if a loaded buffer of the right shape cannot be used."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, after in list(self.named_buffers(recurse=False)):
            if after.dtype in (torch.float16, torch.bfloat16):
                setattr(self, name, before[name].to(after.device, torch.float32))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # torch copies whichever tensors fit, which would pair one grid with another's weights.
        for name, own in (*self.named_buffers(), *self.named_parameters()):
            value = state_dict.get(prefix + name)
            if not isinstance(value, Tensor):
                continue
            if value.shape != own.shape:
                raise RuntimeError(
                    f"size mismatch for {prefix}{name}: the checkpoint has shape "
                    f"{tuple(value.shape)}, but {type(self).__name__}({self.extra_repr()}) has "
                    f"{tuple(own.shape)}"
                )
            if name in self._buffers and not value.is_meta:
                self.check_buffer(prefix + name, value.to(own.dtype))
        super()._load_from_state_dict(state_dict, prefix, *rest)


class NoWeight:
    """The `.weight` of a layer whose parent looks at that attribute before calling the layer.

    `nn.TransformerEncoder` and its layers hand `linear1.weight` to a fused path that would skip
    the splines, unless the object defines `__torch_function__`. Computing with it is an error.
    """

    _WHY = (
        "a kan_kernels layer has no weight matrix, so its parent must call it rather than compute "
        "with its .weight; keep an nn.Linear in this place"
    )

    def __init__(self, layer: nn.Module) -> None:
        self.parameters = layer._parameters  # holding the layer would make a cycle

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device") and self.parameters:  # models read these to cast their input
            return getattr(next(iter(self.parameters.values())), name)
        raise AttributeError(f"{self._WHY} (it asked for .weight.{name})")

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(cls._WHY)


def _stop_fast_path(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, nn.TransformerEncoderLayer) and isinstance(child, FusedLayer):
        vars(child)["weight"] = NoWeight(child)
        if not hasattr(child, "bias"):
            vars(child)["bias"] = None


nn.modules.module.register_module_module_registration_hook(_stop_fast_path)


def empty_parameter(*shape: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
