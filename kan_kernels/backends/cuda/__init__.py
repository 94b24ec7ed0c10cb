"""CUDA kernels that gather the few basis functions alive at a point, built from `csrc/cuda/`."""

import functools
from importlib.util import find_spec

import torch
from torch import Tensor

ABSENCE: str | None = (
    None
    if find_spec("kan_kernels._cuda")
    else "the package was installed without nvcc, or with KAN_KERNELS_CUDA=0"
)

MAX_BASIS_COUNT = 4000  # one edge's gradient has to fit in shared memory
MAX_WIDTH = 1 << 28  # the bytes in one row have to fit in 32 bits
MAX_RBF_INPUTS = 16  # a centre has to fit in registers


def decline(op: str, x: Tensor, weights: Tensor) -> str | None:
    if op in ("edges", "edge_sums"):
        if weights.shape[1] > MAX_BASIS_COUNT:
            return f"it takes at most {MAX_BASIS_COUNT} basis functions per edge"
        if weights.shape[0] > MAX_WIDTH or weights.shape[2] > MAX_WIDTH:
            return f"it takes at most {MAX_WIDTH} inputs and outputs"
    elif op == "rbf":
        if x.shape[1] > MAX_RBF_INPUTS:
            return f"it takes RBF layers of at most {MAX_RBF_INPUTS} inputs"
    elif op != "basis":
        return f"it has no kernels for {op}"
    return device_obstacle(x.device)


def beats_triton(op: str, x: Tensor, weights: Tensor) -> bool:
    """Triton pays for every basis function, for whole tensor-core tiles, and more per launch.

    The thresholds are estimates from instruction counts and bandwidths.
    """
    if op != "edges" or weights.dtype is torch.float64:
        return True
    in_features, basis_count, out_features = weights.shape
    if basis_count > (30 if weights.dtype is torch.float32 else 100):
        return True
    if in_features <= 4 or out_features < 16:
        return True
    # A compiled graph must not depend on the batch size.
    return not torch.compiler.is_compiling() and x.numel() * out_features <= 1 << 24


def device_obstacle(device: torch.device) -> str | None:
    if device.type == "cuda":
        return _probe(device.index)
    return f"x is on {device}" if torch.cuda.is_available() else "torch sees no NVIDIA GPU"


# What torch.compiler.assume_constant_result does, without importing the compiler.
device_obstacle._dynamo_marked_constant = True  # type: ignore[attr-defined]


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
