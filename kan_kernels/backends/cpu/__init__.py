"""Vectorised C++ kernels, built from `csrc/cpu/`."""

from importlib.util import find_spec

from torch import Tensor

from kan_kernels.backends.interface import Options

ABSENCE: str | None = (
    None
    if find_spec("kan_kernels._cpu_baseline")
    else "the package was installed without a C++ compiler, or is imported from an unbuilt clone"
)


def decline(op: str, x: Tensor, weights: Tensor, options: Options = ()) -> str | None:
    return None if x.is_cpu else f"x is on {x.device}"
