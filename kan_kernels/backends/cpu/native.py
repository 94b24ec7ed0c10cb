"""The compiled module for this processor."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from kan_kernels.backends.cpu import ABSENCE
from kan_kernels.compat import stable_function_address

Kernel = Callable[..., None]  # a function of the module; csrc/binding.h describes its arguments
Field = torch.Tensor | int | tuple[object, ...] | None  # one of those

_SUPPORTED = {"AVX2": ("baseline", "avx2"), "AVX512": ("baseline", "avx2", "avx512")}


def instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, the best last. `ATEN_CPU_CAPABILITY` can lower it."""
    return _SUPPORTED.get(torch.backends.cpu.get_cpu_capability(), ("baseline",))


def load(instruction_set: str) -> ModuleType:
    return with_torchs_threads(importlib.import_module(f"kan_kernels._cpu_{instruction_set}"))


def with_torchs_threads(module: ModuleType) -> ModuleType:
    module.use_thread_pool(0, stable_function_address("torch_parallel_for"))
    return module


module: Any = None if ABSENCE else load(instruction_sets()[-1])
