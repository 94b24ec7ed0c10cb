"""The two libraries that a plain-torch layer can send its matrix product to."""

import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # with the arguments of F.linear


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` as a 1 × 1 convolution. torch gives that to oneDNN, which can be twice as fast."""
    image = rows.reshape(1, -1, math.gcd(len(rows), 64), rows.shape[1]).movedim(-1, 1)
    return F.conv2d(image, weight[..., None, None], bias).movedim(1, -1).flatten(0, 2)


def products(device: str) -> dict[str, Product]:
    """Each with the ending that it adds to a peer's name."""
    return {"": F.linear, ", oneDNN": onednn_linear} if device == "cpu" else {"": F.linear}
