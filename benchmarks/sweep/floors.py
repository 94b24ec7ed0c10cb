"""The least time that this processor could take, from its measured arithmetic and copy rates."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch

from benchmarks.measure import Job

_ROUNDS = 200_000
_COPY_BYTES = 128 << 20
_VECTORS = {"AVX512": (64, "-mavx512f"), "AVX2": (32, "-mavx2 -mfma")}


@functools.cache
def _library() -> ctypes.CDLL:
    size, flags = _VECTORS.get(torch.backends.cpu.get_cpu_capability(), (16, ""))
    with tempfile.TemporaryDirectory() as folder:
        path, source = f"{folder}/peak.so", Path(__file__).with_name("multiply_add.cpp")
        options = f"-O2 -shared -fPIC -fopenmp -ffp-contract=fast -DVECTOR_BYTES={size} {flags}"
        subprocess.run(["g++", *options.split(), source, "-o", path], check=True)
        library = ctypes.CDLL(path)
    library.run.argtypes, library.run.restype = [ctypes.c_int64] * 2, ctypes.c_int64
    return library


@functools.cache
def _buffers() -> torch.Tensor:
    return torch.ones(2, _COPY_BYTES // 8)


def probes() -> dict[str, Job]:
    """Jobs to time in turn with the contenders, since the rates drift as theirs do."""
    return {
        "multiply-adds": lambda: _library().run(_ROUNDS, torch.get_num_threads()),
        "copy": lambda: _buffers()[0].copy_(_buffers()[1]),
    }


def floor_ms(
    ms: dict[str, float], multiply_adds: float, dtype: torch.dtype, size: float
) -> tuple[float, str]:
    """The larger of the two floors for a job that moves `size` bytes, and which it is."""
    lanes = 0.5 if dtype is torch.float64 else 1
    arithmetic = ms["multiply-adds"] * multiply_adds / (lanes * probes()["multiply-adds"]())
    return max((arithmetic, "arithmetic"), (ms["copy"] * size / _COPY_BYTES, "memory"))
