"""Lets a call skip the checks that tensors of the same shapes, dtypes and devices have passed.

The checks take longer than a small layer's kernel does.
"""

from typing import Any

from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling

from kan_kernels.backends.cpu import native
from kan_kernels.backends.tracing import PLAIN_TYPES, is_transformed

_MOST_LAYOUTS = 1024


def layout_of(tensors: tuple[Any, ...]) -> bytes | None:
    """All that the checks read of these optional tensors, or None if something else may matter."""
    if is_compiling() or is_transformed() or _is_any_autocast_enabled() or native.module is None:
        return None
    return native.module.layout(PLAIN_TYPES, tensors)


def remember(passed: dict[bytes, Any], layout: bytes, outcome: Any) -> None:
    if len(passed) >= _MOST_LAYOUTS:
        passed.clear()
    passed[layout] = outcome
