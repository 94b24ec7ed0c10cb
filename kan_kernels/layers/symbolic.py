"""The edges of a layer that are fixed to a formula."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kan_kernels.layers.library import SymbolicFunction


class SymbolicEdge(NamedTuple):
    source: int
    target: int
    function: SymbolicFunction


class SymbolicEdges(nn.Module):
    """`c·f(a·x + b) + d` on each listed edge; row n of `affine` is edge n's `(a, b, c, d)`."""

    affine: nn.Parameter | None

    def __init__(self) -> None:
        super().__init__()
        self.edges: list[SymbolicEdge] = []
        self.register_parameter("affine", None)

    def entries(self) -> list[tuple[SymbolicEdge, Tensor]]:
        if self.affine is None:
            return []
        return list(zip(self.edges, self.affine.detach(), strict=True))

    def assign(self, entries: Iterable[tuple[SymbolicEdge, Tensor]]) -> None:
        """Replace all edges. `affine` becomes a new Parameter."""
        ordered = sorted(entries, key=lambda entry: entry[0][:2])
        trainable = self.affine is None or self.affine.requires_grad
        self.edges = [edge for edge, _ in ordered]
        rows = [row for _, row in ordered]
        self.affine = nn.Parameter(torch.stack(rows), trainable) if rows else None

    @property
    def sources(self) -> list[int]:
        return [edge.source for edge in self.edges]

    @property
    def targets(self) -> list[int]:
        return [edge.target for edge in self.edges]

    def forward(self, x: Tensor) -> Tensor:
        """Every edge's value: `(..., in) -> (..., edges)`."""
        assert self.affine is not None
        a, b, c, d = self.affine.unbind(1)
        return c * self.functions_at(a * x[..., self.sources] + b) + d

    def functions_at(self, arguments: Tensor) -> Tensor:
        columns = zip(self.edges, arguments.unbind(-1), strict=True)
        return torch.stack([edge.function.apply(column) for edge, column in columns], -1)

    def extra_repr(self) -> str:
        return ", ".join(f"{i}->{j}: {function.name}" for i, j, function in self.edges)
