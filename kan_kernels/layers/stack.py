"""A sequence of blocks: what the workflow's functions work on."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from kan_kernels.data.tables import Table
from kan_kernels.layers.base import check_editable
from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.model import Model
from kan_kernels.layers.state import Facts, Tensors


class Sample(NamedTuple):
    """Some training rows, and their labels where the loss tells what those mean."""

    x: Tensor
    y: Tensor | None = None
    classes: bool = False  # y holds each class's probability


class KANStack(Model):
    """Blocks applied in turn to the columns `input_id` of x.

    `sample` goes with a copy of the model, but never into a pickle or a state dict.
    """

    def __init__(self, blocks: Iterable[KANBlock], seed: int = 0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(blocks)
        self.in_features = self.blocks[0].in_features
        self.input_id = list(range(self.in_features))
        self.seed = seed
        self.sample: Sample | None = None
        self.prune_report: object = None

    @property
    def blocks(self) -> list[KANBlock]:
        return list(self.layers)  # type: ignore[arg-type]

    @property
    def out_features(self) -> int:
        return self.blocks[-1].out_features

    @property
    def edge_count(self) -> int:
        return sum(int(block.active.sum()) for block in self.blocks)

    def forward(self, x: Table) -> Tensor:
        """`(..., in) -> (..., out)`, in the model's dtype. Arrays and data frames work too."""
        hidden = self.used_columns(x)
        for block in self.layers:
            hidden = block(hidden)
        return hidden

    def used_columns(self, x: Table) -> Tensor:
        """The columns of `(..., in)` inputs that the first block reads."""
        columns = self.read(x)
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
    def activations(self, x: Table) -> list[Tensor]:
        """The `(..., nodes)` values of every level, from the inputs in use to the outputs.

        Args:
            x: `(..., in)` inputs.

        Example:
            >>> [level.shape[1] for level in kk.KAN([2, 5, 1]).activations(torch.rand(9, 2))]
            [2, 5, 1]
        """
        values = [self.used_columns(x)]
        for block in self.layers:
            values.append(block(values[-1]))
        return values

    def facts(self) -> Facts:
        return {**super().facts(), "in_features": self.in_features, "input_id": self.input_id}

    def check_facts(self, facts: Facts, tensors: Tensors) -> None:
        super().check_facts(facts, tensors)
        columns, count = facts["input_id"], self.blocks[0].in_features
        inside = {column for column in columns if column in range(facts["in_features"])}
        if not len(inside) == len(columns) == count:
            raise RuntimeError(
                f"size mismatch for input_id: the checkpoint reads the columns {columns} of "
                f"{facts['in_features']}, but the first layer has {count} inputs"
            )

    def restore(self, facts: Facts, tensors: Tensors) -> None:
        if (facts["in_features"], facts["feature_names"]) != (self.in_features, self.feature_names):
            self.sample = None  # its rows are from another table
        super().restore(facts, tensors)
        self.in_features, self.input_id = facts["in_features"], facts["input_id"]

    def upgrade_pickle(self) -> None:
        self.is_fitted = vars(self).pop("_initial_checksum") is None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "sample": None}

    def __deepcopy__(self, memo: dict[int, object]) -> "KANStack":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.sample = self.sample
        return twin


Stack = TypeVar("Stack", bound=KANStack)


def check_plain_weights(stack: KANStack) -> None:
    """Raise before an edit whose new weights torch would overwrite on the next call."""
    for block in stack.blocks:
        check_editable(block.splines, *KANBlock.spline_weights)


class UndefinedEdge(ValueError):
    """A symbolic edge's input leaves its function's domain."""


@torch.no_grad()
def check_defined(stack: KANStack, x: Tensor) -> None:
    """Raise, naming the edge or the layer, unless the model is finite on these rows."""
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
