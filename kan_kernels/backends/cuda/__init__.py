"""CUDA kernels that gather the few basis functions alive at a point, built from `csrc/cuda/`."""

import functools
from importlib.util import find_spec

import torch
from torch import Tensor

from kan_kernels.backends import costs
from kan_kernels.backends.interface import Options
from kan_kernels.bases.options import GAUSSIAN, EdgeOptions

ABSENCE: str | None = (
    None
    if find_spec("kan_kernels._cuda")
    else "the package was installed without nvcc, or with KAN_KERNELS_CUDA=0"
)

MAX_BASIS_COUNT = 4000  # one edge's gradient has to fit in shared memory
MAX_TURING_BASIS_COUNT = 3000  # cards before sm_80 may have only 64 KiB of it
MAX_WIDTH = 1 << 28  # the bytes in one row have to fit in 32 bits
MAX_RBF_INPUTS = 16  # a centre has to fit in registers


def decline(op: str, x: Tensor, weights: Tensor, options: Options = ()) -> str | None:
    if isinstance(options, EdgeOptions) and options.basis > GAUSSIAN:
        return "it has kernels only for splines and Gaussians"
    if op in ("edges", "edge_sums"):
        if weights.shape[1] > MAX_BASIS_COUNT:
            return f"it takes at most {MAX_BASIS_COUNT} basis functions per edge"
        is_fine = weights.shape[1] > MAX_TURING_BASIS_COUNT
        if is_fine and x.is_cuda and costs.card(x.device).capability < (8, 0):
            return f"on this card it takes at most {MAX_TURING_BASIS_COUNT} basis functions"
        if weights.shape[0] > MAX_WIDTH or weights.shape[2] > MAX_WIDTH:
            return f"it takes at most {MAX_WIDTH} inputs and outputs"
    elif op == "rbf":
        if x.shape[1] > MAX_RBF_INPUTS:
            return f"it takes RBF layers of at most {MAX_RBF_INPUTS} inputs"
    elif op != "basis":
        return f"it has no kernels for {op}"
    return device_obstacle(x.device)


def device_obstacle(device: torch.device) -> str | None:
    if device.type == "cuda":
        return _probe(device.index)
    return f"x is on {device}" if torch.cuda.is_available() else "torch sees no NVIDIA GPU"


@functools.cache
def _probe(index: int) -> str | None:
    if torch.version.hip or not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU"
    from kan_kernels.backends.cuda import native

    try:
        native.launch("probe", index)
    except RuntimeError as error:
        return f"this build does not run on cuda:{index} ({error})"
    return None
