"""A network of FastKAN layers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from kan_kernels.layers.base import Device
from kan_kernels.layers.fastkan import FusedFastKANLayer
from kan_kernels.models.network import Network


class FastKAN(Network):
    """`FusedFastKANLayer`s between the sizes in `width`; `options` go to each of them."""

    def __init__(
        self,
        width: Sequence[int],
        *,
        seed: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(width, 2, dtype)
        with self.building(seed, device):
            self.layers = nn.Sequential()
            for inputs, outputs in pairwise(self.width):
                self.layers.append(FusedFastKANLayer(inputs, outputs, dtype=dtype, **options))

    def standard_forward(self, x: Tensor) -> Tensor:
        return self.layers(x)
