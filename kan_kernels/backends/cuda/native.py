"""The compiled module, and how calls are handed to it."""

import importlib
from importlib.util import find_spec
from types import ModuleType
from typing import overload

import torch
from torch import Tensor

from kan_kernels.bases.options import EdgeOptions

# The same numbers as in csrc/cuda/arrays.h.
DTYPES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}

_NAME = "kan_kernels._cuda"
_ENOUGH_BLOCKS = 1024
_SCRATCH_VALUES = 1 << 23

module: ModuleType | None = importlib.import_module(_NAME) if find_spec(_NAME) else None
current_device = torch.cuda.current_device


def current_stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def launch(kernel: str, device: int, *fields: Tensor | int | None) -> None:
    """Queue a function of the module on torch's current stream of that device."""
    if device == current_device():
        getattr(module, kernel)(0, current_stream(device), *fields)
    else:
        with torch.cuda.device(device):
            getattr(module, kernel)(0, current_stream(device), *fields)


@overload
def contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor: ...
@overload
def contiguous(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None: ...
def contiguous(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The tensor in that dtype, and contiguous so that a gradient made like it is too."""
    if tensor is None or (tensor.dtype is dtype and tensor.is_contiguous()):
        return tensor
    return tensor.to(dtype).contiguous()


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
