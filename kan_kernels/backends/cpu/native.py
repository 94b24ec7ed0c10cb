"""The compiled module for this processor, and how its results are handed back."""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.cpu import ABSENCE

_SUPPORTED = {"AVX2": ("baseline", "avx2"), "AVX512": ("baseline", "avx2", "avx512")}


def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, the best last. `ATEN_CPU_CAPABILITY` can lower it."""
    return _SUPPORTED.get(torch.backends.cpu.get_cpu_capability(), ("baseline",))


def load(instruction_set: str) -> ModuleType:
    return importlib.import_module(f"kan_kernels._cpu_{instruction_set}")


module: Any = None if ABSENCE else load(instruction_sets()[-1])


def as_needed(
    gradients: list[Any], needs: tuple[bool, ...], inputs: tuple[Any, ...]
) -> list[Tensor | None]:
    """Only the gradients that were asked for, each in its input's dtype."""
    return [
        (found if found.dtype is like.dtype else found.to(like.dtype)) if needed else None
        for found, needed, like in zip(gradients, needs, inputs, strict=True)
    ]
