"""Matrix products over a bounded chunk of the dense basis at a time, on any device."""

from torch import Tensor

from kan_kernels.backends.interface import Options

ABSENCE: str | None = None


def decline(op: str, x: Tensor, weights: Tensor, options: Options = ()) -> str | None:
    return None
