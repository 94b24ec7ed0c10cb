"""A sequence of blocks: what the workflow's functions work on."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from kan_kernels.data.tables import as_tensor
from kan_kernels.functional.arguments import check_width
from kan_kernels.layers.block import KANBlock


class Sample(NamedTuple):
    """Some training rows, and their labels where the loss tells what those mean."""

    x: Tensor
    y: Tensor | None = None
    classes: bool = False  # y holds each class's probability


class KANStack(nn.Module):
    """Blocks applied in turn to the columns `input_id` of x.

    `sample` goes with a copy of the model, but never into a pickle or a state dict.
    """

    def __init__(self, blocks: Iterable[KANBlock], seed: int = 0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(blocks)
        self.in_features = self.blocks[0].in_features
        self.input_id = list(range(self.in_features))
        self.feature_names: list[str] | None = None
        self.seed = seed
        self.fit_count = 0
        self.sample: Sample | None = None
        self.prune_report: Any = None
        self._initial_checksum: float | None = None

    @property
    def blocks(self) -> list[KANBlock]:
        return list(self.layers)  # type: ignore[arg-type]

    @property
    def out_features(self) -> int:
        return self.blocks[-1].out_features

    @property
    def edge_count(self) -> int:
        return sum(int(block.active.sum()) for block in self.blocks)

    @property
    def device(self) -> torch.device:
        return self.blocks[0].splines.coefficients.device

    @property
    def dtype(self) -> torch.dtype:
        return self.blocks[0].splines.coefficients.dtype

    def forward(self, x: Any) -> Tensor:
        """`(..., in) -> (..., out)`, in the model's dtype. Arrays and data frames work too."""
        hidden = self.used_columns(x)
        for block in self.layers:
            hidden = block(hidden)
        return hidden

    def used_columns(self, x: Any) -> Tensor:
        if not isinstance(x, Tensor):
            x = as_tensor("x", x, self.feature_names).to(self.device)
        check_width(x, self.in_features)
        columns = x if x.is_floating_point() else x.double()
        uses_all = self.input_id == list(range(self.in_features))
        return columns if uses_all else columns[..., self.input_id]

    def block_with(self, level: int, source: int, target: int) -> KANBlock:
        """The block that holds this edge."""
        if level not in range(len(self.layers)):
            raise IndexError(
                f"there is no layer {level}: they run from 0 to {len(self.layers) - 1}"
            )
        block = self.blocks[level]
        if source not in range(block.in_features) or target not in range(block.sum_count):
            raise IndexError(
                f"there is no edge ({level}, {source}, {target}): layer {level} has "
                f"{block.in_features} inputs and {block.sum_count} sums"
            )
        return block

    @torch.no_grad()
    def activations(self, x: Any) -> list[Tensor]:
        """The values of every level's nodes, from the inputs in use to the outputs."""
        values = [self.used_columns(x)]
        for block in self.layers:
            values.append(block(values[-1]))
        return values

    @property
    def is_untrained(self) -> bool:
        """Whether the weights are still the random ones, which `fit` is free to replace."""
        initial = self._initial_checksum
        return initial is not None and math.isclose(self._checksum(), initial, rel_tol=1e-6)

    @is_untrained.setter
    def is_untrained(self, untrained: bool) -> None:
        self._initial_checksum = self._checksum() if untrained else None

    @contextmanager
    def not_training(self) -> Iterator[None]:
        """Changes to the weights made in this context leave an untrained model untrained."""
        untrained = self.is_untrained
        yield
        self.is_untrained = untrained

    @torch.no_grad()
    def _checksum(self) -> float:
        weights = (weight for block in self.blocks for weight in block.splines.parameters())
        return sum(float(weight.abs().sum(dtype=torch.float64)) for weight in weights)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "sample": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.sample = self.sample
        return twin


Stack = TypeVar("Stack", bound=KANStack)


class UndefinedEdge(ValueError):
    """A symbolic edge's input leaves its function's domain."""


@torch.no_grad()
def check_defined(stack: KANStack, x: Tensor) -> None:
    values = stack.activations(x)
    for level, (block, inputs) in enumerate(zip(stack.blocks, values, strict=False)):
        if values[level + 1].isfinite().all():
            continue
        for source, target, function in block.symbolic.edges:
            column = inputs[:, source]
            if not block.edge_values(source, column)[:, target].isfinite().all():
                raise UndefinedEdge(
                    f"edge ({level}, {source}, {target}) is {function.name}, which is not defined "
                    f"on all its inputs: they run from {column.min():.4g} to {column.max():.4g}"
                )
        raise ValueError(f"layer {level} gives NaN or infinite values on this data")
