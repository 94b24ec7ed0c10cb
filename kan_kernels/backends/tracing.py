"""What torch is doing around the current call. Most uses of its private interfaces are here."""

import functools
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _functorch,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.autograd import forward_ad
from torch.compiler import is_compiling

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_autocast(x: Tensor) -> bool:
    return (
        torch._C._is_any_autocast_enabled()
        and not x.is_meta
        and torch.is_autocast_enabled(x.device.type)
    )


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if is_autocast(x) else nullcontext()


def is_plain_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors hold real memory and nothing needs to see the call in the dispatcher."""
    try:
        for tensor in tensors:
            if tensor is None:
                continue
            # Autograd's symbolic zeros have a null address, and batched tensors have none.
            if type(tensor) not in PLAIN_TYPES or not tensor.data_ptr() or tensor.is_neg():
                return False
    except RuntimeError:
        return False
    return not (
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _is_tracing()
        or _profiler_enabled()
    )


@functools.cache
def only_kernel_remains(raw_keys: int) -> bool:
    """Whether a set of dispatch keys holds nothing between autograd and the device's kernel."""
    keys = torch.DispatchKeySet.from_raw_repr(raw_keys) & torch._C._after_autograd_keyset
    return keys.highestPriorityTypeId() in (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)


def wants_gradient(node: Any) -> bool:
    """Whether the backward pass under way has any use for a gradient that is sent to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # its answer for a leaf that `autograd.grad` returns the gradient of
        return True


def needs_plain_torch(knots: Tensor | None) -> str | None:
    """Why no fused kernel can give the right answer here, if none can."""
    if knots is not None and knots.requires_grad and torch.is_grad_enabled():
        return "the knots require a gradient"
    if is_compiling():
        if is_transformed():
            return "torch.func and forward-mode duals cannot be compiled around a fused kernel"
    elif is_transformed():
        return _transform_obstacle(knots)
    elif not _is_tracing():
        return None
    return "ONNX needs standard operators" if torch.onnx.is_in_onnx_export() else None


def _transform_obstacle(knots: Tensor | None) -> str | None:
    kinds = [layer.key() for layer in _functorch.get_interpreter_stack() or []]
    if _functorch.TransformType.Functionalize in kinds:
        return "torch.func.functionalize does not support custom derivatives"
    if kinds.count(_functorch.TransformType.Jvp) > 1:
        return "torch drops terms from nested forward-mode derivatives of custom functions"
    return (
        "the knots are differentiated" if knots is not None and _is_differentiated(knots) else None
    )


def _is_differentiated(tensor: Tensor) -> bool:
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
        return _is_differentiated(tensor)
