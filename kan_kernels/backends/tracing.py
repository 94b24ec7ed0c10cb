"""What torch is doing around the current call, and what that rules out."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.overrides import has_torch_function

from kan_kernels.compat import active_transforms, is_differentiated, is_observed, is_transformed

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def is_autocast(x: Tensor) -> bool:
    if x.is_cpu:
        return torch.is_autocast_enabled("cpu")
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if is_autocast(x) else nullcontext()


def is_capturing(x: Tensor) -> bool:
    """Whether work on x's device is being recorded into a CUDA graph, and so must not wait."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def is_recorded() -> bool:
    """Whether a compiler, a tracer or a transform is recording this call."""
    return is_compiling() or is_tracing() or is_transformed()


def is_plain_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors hold real memory and nothing needs to see the call in the dispatcher."""
    try:
        for tensor in tensors:
            if tensor is None:
                continue
            # Autograd's symbolic zeros have a null address, and batched tensors have none.
            if type(tensor) not in _PLAIN_TYPES or not tensor.data_ptr() or tensor.is_neg():
                return False
    except RuntimeError:
        return False
    return not (is_observed() or has_torch_function(tensors) or is_tracing())


def is_final(tensors: Iterable[Tensor | None]) -> bool:
    """Whether nothing records what is computed from these tensors now, autograd included."""
    recorded = torch.is_grad_enabled() or is_compiling() or is_transformed()
    return not recorded and is_plain_eager(tensors)


def is_exported() -> bool:
    """Whether this call is being recorded into a program that may run elsewhere, on other sizes."""
    return torch.compiler.is_exporting() or is_tracing()


def is_exporting_onnx() -> bool:
    return (is_compiling() or is_tracing()) and torch.onnx.is_in_onnx_export()


def needs_plain_torch(knots: Tensor | None) -> str | None:
    """Why no fused kernel can give the right answer here, if none can."""
    if knots is not None and knots.requires_grad and torch.is_grad_enabled():
        return "the knots require a gradient"
    if is_compiling():
        if is_transformed():
            return "torch.func and forward-mode duals cannot be compiled around a fused kernel"
    elif is_transformed():
        return _transform_obstacle(knots)
    elif not is_tracing():
        return None
    return "ONNX needs standard operators" if torch.onnx.is_in_onnx_export() else None


def _transform_obstacle(knots: Tensor | None) -> str | None:
    transforms = active_transforms()
    if "Functionalize" in transforms:
        return "torch.func.functionalize does not support custom derivatives"
    if transforms.count("Jvp") > 1:
        return "torch drops terms from nested forward-mode derivatives of custom functions"
    if knots is not None and is_differentiated(knots):
        return "the knots are differentiated"
    return None
