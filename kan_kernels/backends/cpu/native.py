"""The compiled module for this processor."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from kan_kernels.backends.cpu import ABSENCE

Kernel = Callable[..., None]  # a function of the module; csrc/binding.h describes its arguments

_SUPPORTED = {"AVX2": ("baseline", "avx2"), "AVX512": ("baseline", "avx2", "avx512")}


def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, the best last. `ATEN_CPU_CAPABILITY` can lower it."""
    return _SUPPORTED.get(torch.backends.cpu.get_cpu_capability(), ("baseline",))


def load(instruction_set: str) -> ModuleType:
    return importlib.import_module(f"kan_kernels._cpu_{instruction_set}")


module: Any = None if ABSENCE else load(instruction_sets()[-1])
