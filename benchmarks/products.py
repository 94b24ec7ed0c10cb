"""The two libraries that a plain-torch layer can send its matrix product to."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from kan_kernels.functional.products import onednn_linear

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # with the arguments of F.linear


def products(device: str) -> dict[str, Product]:
    """Each with the ending that it adds to a peer's name."""
    return {"": F.linear, ", oneDNN": onednn_linear} if device == "cpu" else {"": F.linear}
