"""Triton kernels: matrix products whose operand is built on the chip and never stored."""

import os
from importlib.util import find_spec

import torch
from torch import Tensor

from kan_kernels.backends.costs import card
from kan_kernels.backends.interface import Options

ABSENCE: str | None = None if find_spec("triton") else "Triton is not installed"

# The spellings that Triton accepts. Asking Triton itself would import it.
INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")

MAX_INPUTS = 1 << 23  # offsets within a tile of rows have to fit in 32 bits

_OPS = ("edges", "basis", "edge_sums", "rbf")


def decline(op: str, x: Tensor, weights: Tensor, options: Options = ()) -> str | None:
    if op not in _OPS:
        return f"it has no kernels for {op}"
    if x.shape[1] > MAX_INPUTS:
        return f"it takes at most {MAX_INPUTS} inputs"
    if INTERPRETED and torch.bfloat16 in (x.dtype, weights.dtype):
        return "Triton's interpreter computes bfloat16 wrongly"
    if x.is_cpu:
        return None if INTERPRETED else "CPU tensors need TRITON_INTERPRET=1 before the import"
    if not x.is_cuda:
        return f"x is on {x.device}"
    if torch.version.hip or card(x.device).capability < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return None
