"""The definitions in plain torch: any device, any order of derivative."""

from torch import Tensor

from kan_kernels.backends.interface import Options

ABSENCE: str | None = None


def decline(op: str, x: Tensor, weights: Tensor, options: Options = ()) -> str | None:
    return None
