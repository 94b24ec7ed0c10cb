"""Every private name of torch that this package uses. torch offers no public way to ask these.

`tests/test_compat.py` tests each one by itself, and that no other module names any.
"""

import ctypes
from collections.abc import Callable
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active, _functorch, _len_torch_dispatch_stack
from torch._C._autograd import _profiler_enabled
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad
from torch.autograd.graph import Node

Transform = Literal["Vmap", "Grad", "Jvp", "Functionalize"]
_Module = TypeVar("_Module", bound="ConvertedModule")


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a dispatch mode or the profiler is watching the operators that run."""
    return bool(_len_torch_dispatch_stack() or _profiler_enabled())


def active_transforms() -> list[Transform]:
    """The `torch.func` transforms around this call, the outermost first."""
    return [layer.key().name for layer in _functorch.get_interpreter_stack() or []]  # type: ignore[misc]


def is_differentiated(tensor: Tensor) -> bool:
    """Whether any level of transforms, or plain autograd beneath them, differentiates by it."""
    if not _are_functorch_transforms_active():
        return tensor.requires_grad or forward_ad.unpack_dual(tensor).tangent is not None
    layer = retrieve_current_functorch_interpreter()
    if _functorch.maybe_get_level(tensor) == layer.level():
        is_forward = layer.key() == _functorch.TransformType.Jvp
        if tensor.requires_grad or (
            is_forward and forward_ad.unpack_dual(tensor).tangent is not None
        ):
            return True
        tensor = _functorch.get_unwrapped(tensor)
    with layer.lower():
        return is_differentiated(tensor)


def next_node_number() -> int:
    """The number that autograd will give the next node that this thread makes."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def running_node_number() -> int | None:
    """The number of the node whose backward pass this thread is running, if it is running one."""
    node: Node | None = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def stable_function_address(name: str) -> int:
    """Where a function of torch's stable C interface lies, in the libraries that it has loaded."""
    address = ctypes.cast(ctypes.CDLL(torch._C.__file__)[name], ctypes.c_void_p).value
    assert address is not None
    return address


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
