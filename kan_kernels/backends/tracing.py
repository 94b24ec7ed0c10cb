"""What torch is doing around the current call. Most uses of its private interfaces are here."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

_PLAIN_TYPES = {Tensor, torch.nn.Parameter}
_has_storage = torch._C._has_storage


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors hold real memory and nothing needs to see the call in the dispatcher."""
    for tensor in tensors:
        if tensor is not None and not (type(tensor) in _PLAIN_TYPES and _has_storage(tensor)):
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    )


def needs_plain_torch(knots: Tensor | None) -> str | None:
    """Why no fused kernel can give the right answer here, if none can."""
    if knots is not None and knots.requires_grad and torch.is_grad_enabled():
        return "the knots require a gradient"
    if torch.compiler.is_compiling():
        if is_transformed():
            return "torch.func and forward-mode duals cannot be compiled around a fused kernel"
    elif is_transformed():
        return _transform_obstacle(knots)
    elif not torch._C._is_tracing():
        return None
    return "ONNX needs standard operators" if torch.onnx.is_in_onnx_export() else None


def _transform_obstacle(knots: Tensor | None) -> str | None:
    stack = _functorch.get_interpreter_stack() or []
    if any(layer.key() == _functorch.TransformType.Functionalize for layer in stack):
        return "torch.func.functionalize does not support custom derivatives"
    forward_levels = [
        layer.level() for layer in stack if layer.key() == _functorch.TransformType.Jvp
    ]
    if len(forward_levels) > 1:
        return "torch drops terms from nested forward-mode derivatives of custom functions"
    if knots is None:
        return None
    differentiated = not stack and forward_ad.unpack_dual(knots).tangent is not None
    while _functorch.is_functorch_wrapped_tensor(knots):
        differentiated |= _functorch.maybe_get_level(knots) in forward_levels
        knots = _functorch.get_unwrapped(knots)
        differentiated |= knots.requires_grad
    return "the knots are differentiated" if differentiated else None
