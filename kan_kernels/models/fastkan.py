"""A network of FastKAN layers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from kan_kernels.data.archive import Header
from kan_kernels.data.sampling import seeded
from kan_kernels.layers.base import Device, Generator
from kan_kernels.layers.fastkan import FusedFastKANLayer
from kan_kernels.models.network import Network, drawing_device
from kan_kernels.workflow.storage import DTYPES, named_activation


class FastKAN(Network):
    """`FusedFastKANLayer`s, one after another: `(..., width[0]) -> (..., width[-1])`.

    Args:
        width: the sizes of the levels, from the inputs to the outputs.
        seed: fixes the starting weights and every later fit. None draws it from torch's generator.
        options: go to each layer.

    Example:
        >>> kk.FastKAN([4, 16, 2], num_grids=5)(torch.rand(10, 4)).shape
        torch.Size([10, 2])
    """

    kind = "FastKAN"

    def __init__(
        self,
        width: Sequence[int],
        *,
        seed: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(width, 2, seed, dtype)
        options |= {
            "device": drawing_device(device),
            "dtype": dtype,
            "generator": seeded(self.seed),
        }
        self.layers = nn.Sequential(
            *(FusedFastKANLayer(*sizes, **options) for sizes in pairwise(self.width))
        )
        self.finish_building(device)

    def standard_forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def reset_layers(self, generator: Generator) -> None:
        for layer in self._fastkan_layers():
            layer.reset_parameters(generator)

    def architecture(self) -> Header:
        layers = self._fastkan_layers()
        first, normalised = layers[0], {layer.layernorm is not None for layer in layers}
        options = {
            "bias": first.bias is not None,
            "num_grids": first.num_grids,
            "grid_range": first.grid_range,
            "layernorm": normalised.pop() if len(normalised) == 1 else "auto",
            "base_activation": named_activation(first.base_activation, 0),
        }
        return {**super().architecture(), "options": options}

    @classmethod
    def from_architecture(cls, header: Header, tensors: dict[str, Tensor]) -> "FastKAN":
        model, dtype = cls.__new__(cls), DTYPES[header["dtype"]]
        FastKAN.__init__(
            model, header["width"], seed=0, device="cpu", dtype=dtype, **header["options"]
        )
        return model

    def _fastkan_layers(self) -> list[FusedFastKANLayer]:
        return [layer for layer in self.layers if isinstance(layer, FusedFastKANLayer)]
