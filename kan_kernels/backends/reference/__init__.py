"""The definitions in plain torch: any device, any order of derivative."""

from torch import Tensor

ABSENCE: str | None = None


def decline(op: str, x: Tensor, weights: Tensor) -> str | None:
    return None
