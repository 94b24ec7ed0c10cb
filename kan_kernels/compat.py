"""Every private name of torch that this package uses. `tests/test_compat.py` checks each one."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

_Module = TypeVar("_Module", bound="ConvertedModule")


class ConvertedModule(nn.Module):
    """A module that has a say in the dtype of its buffers when `.to()` or `.half()` converts it."""

    def buffer_dtypes(self, buffers: dict[str, Tensor], dtype: torch.dtype) -> list[torch.dtype]:
        """The dtype that each of these floating-point buffers takes in a module of `dtype`."""
        return [dtype] * len(buffers)

    def _apply(self: _Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Module:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        cast = {name: old for name, old in before.items() if old.dtype != getattr(self, name).dtype}
        if cast:
            like = getattr(self, next(iter(cast)))
            dtypes = self.buffer_dtypes(cast, like.dtype)
            for (name, old), dtype in zip(cast.items(), dtypes, strict=True):
                setattr(self, name, old.to(like.device, dtype))
        return self


def has_own_hooks(module: nn.Module) -> bool:
    """Whether a forward or backward hook is registered on this very module."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Whether a forward or backward hook is registered for all modules."""
    return bool(nn.modules.module._has_any_global_hook())


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The live table of a module's parameters, which does not keep the module itself alive."""
    return module._parameters
