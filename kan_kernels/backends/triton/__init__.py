from torch import Tensor

ABSENCE: str | None = "it has no kernels"


def decline(op: str, x: Tensor, weights: Tensor) -> str | None:
    return ABSENCE
