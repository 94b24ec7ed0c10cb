"""How many rows the dense back end takes at once, and in which dtype it multiplies."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kan_kernels.bases.options import compute_dtype

CPU_VALUES = 1 << 21  # in one chunk, which then stays in the last-level cache
GPU_VALUES = 1 << 26  # enough to fill a large card, and to hide the launches
_ENOUGH_ROWS = 4096  # for a product to run at full speed


def chunk_size(x: Tensor, values_per_row: int, out_features: int = 1) -> int:
    """Every chunk reads all the weights, so a chunk may always hold as many values as they do."""
    budget = CPU_VALUES if x.is_cpu else GPU_VALUES
    return max(budget // values_per_row, min(out_features, _ENOUGH_ROWS))


def chunks(x: Tensor, values_per_row: int, out_features: int = 1) -> Iterator[slice]:
    """Slices that cover x's rows; at least one."""
    size = chunk_size(x, values_per_row, out_features)
    return (slice(start, start + size) for start in range(0, max(x.shape[0], 1), size))


def product_dtype(weights: Tensor) -> torch.dtype:
    """The weights' dtype, or float32 on a processor that would only emulate it."""
    if weights.is_cpu and not (weights.dtype is torch.bfloat16 and cpu_multiplies_bfloat16()):
        return compute_dtype(weights.dtype)
    return weights.dtype


def cpu_multiplies_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
