"""The edges of a layer that are fixed to a formula."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kan_kernels.layers.library import BUILT_IN_NAMES, LIBRARY, SymbolicFunction
from kan_kernels.layers.state import ResizableModule, fingerprint, same_fingerprint

SavedEdge = tuple[int, int, str, list[float] | None]  # source, target, name and fingerprint


class SymbolicEdge(NamedTuple):
    source: int
    target: int
    function: SymbolicFunction


class MissingFunction(ValueError):
    """A saved edge names a function that this process lacks."""


class SymbolicEdges(ResizableModule):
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

    def drop_removed(self) -> None:
        """Forget the edges that are zero everywhere. `affine` becomes a new Parameter."""
        self.assign(
            (edge, row) for edge, row in self.entries() if edge.function.name != "0" or row.any()
        )

    def describe(self) -> list[SavedEdge]:
        """The edges as JSON can hold them. A function that is not built in gets a fingerprint."""
        return [
            (int(source), int(target), function.name, _own_fingerprint(function))
            for source, target, function in self.edges
        ]

    def resolve(self, saved: Iterable[SavedEdge]) -> list[SymbolicEdge]:
        """The edges that `describe` described, with functions from here or from the library."""
        known = [*(edge.function for edge in self.edges), *LIBRARY.values()]
        edges = []
        for source, target, name, values in saved:
            named = [function for function in known if function.name == name]
            if not named:
                raise MissingFunction(f"it uses the function {name!r}; call add_symbolic first")
            same = [f for f in named if same_fingerprint(_own_fingerprint(f) or [], values or [])]
            if not same:
                raise MissingFunction(f"it was saved with a different function named {name!r}")
            edges.append(SymbolicEdge(source, target, same[0]))
        return edges

    def resize(self, edges: list[SymbolicEdge], like: Tensor) -> None:
        """Take on these edges before their numbers are loaded. `affine` stays if its shape can."""
        if len(edges) != len(self.edges):
            self.assign((edge, like.new_zeros(4)) for edge in edges)
        self.edges = edges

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


def _own_fingerprint(function: SymbolicFunction) -> list[float] | None:
    built_in = function.is_registered and function.name in BUILT_IN_NAMES
    return None if built_in else fingerprint(function.apply)
