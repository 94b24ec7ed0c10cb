"""The compiled module, and how calls are handed to it."""

import importlib
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from kan_kernels.bases.options import EdgeOptions

# The same numbers as in csrc/cuda/arrays.h.
DTYPES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}

_NAME = "kan_kernels._cuda"
_ENOUGH_BLOCKS = 1024
_SCRATCH_VALUES = 1 << 23

module: Any = importlib.import_module(_NAME) if find_spec(_NAME) else None
current_device = torch.cuda.current_device
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # not in CPU builds


def launch(kernel: str, device: int, *fields: Tensor | int | None) -> None:
    """Queue a function of the module on torch's current stream of that device."""
    if device == current_device():
        getattr(module, kernel)(0, current_stream(device), *fields)
    else:
        with torch.cuda.device(device):
            getattr(module, kernel)(0, current_stream(device), *fields)


def dense(dtype: torch.dtype, *tensors: Tensor | None) -> list[Any]:
    """The tensors in one dtype, and contiguous so that gradients made like them are too."""
    return [
        t if t is None or (t.dtype is dtype and t.is_contiguous()) else t.to(dtype).contiguous()
        for t in tensors
    ]


def samples(options: EdgeOptions, x: Tensor, knots: Tensor) -> tuple[Tensor | int, ...]:
    """The fields of `Samples` in csrc/cuda/points.h."""
    return *options, *x.shape, knots.shape[1], DTYPES[x.dtype], x, knots


def count_chunks(batch: int, tile_rows: int, blocks_each: int, values_each: int) -> int:
    """Into how many chunks to split the batch, each with its own blocks and partial sums.

    Enough to fill a large GPU, within a bound on the scratch memory. The shapes alone decide, so
    the order of every sum is the same on each run.
    """
    wanted = min(_ENOUGH_BLOCKS // blocks_each, _SCRATCH_VALUES // values_each)
    return min(max(wanted, 1), -(-batch // tile_rows))
