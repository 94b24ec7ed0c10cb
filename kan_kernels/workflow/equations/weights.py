"""A module's trained parameters as one vector."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Weights:
    """The parameters with these names, laid end to end."""

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        self.named = {name: model.get_parameter(name) for name in names}
        self.parameters = list(self.named.values())
        ends = list(itertools.accumulate((p.numel() for p in self.parameters), initial=0))
        self.spans = dict(
            zip(self.parameters, itertools.starmap(slice, itertools.pairwise(ends)), strict=True)
        )
        self.size = ends[-1]

    def get(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters])

    @torch.no_grad()
    def set(self, vector: Tensor) -> None:
        for parameter, span in self.spans.items():
            parameter.copy_(vector[span].view(parameter.shape))


@contextmanager
def differentiable(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Parameters are frozen during a solve, so that kernels skip their gradients. Undo that."""
    for parameter in parameters:
        parameter.requires_grad_(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(False)


def pull_back(
    values: Tensor,
    inputs: list[nn.Parameter] | list[Tensor],
    cotangent: Tensor,
    graph: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of `cotangent · values`; zeros for the inputs that the values do not use."""
    if not values.requires_grad:
        return tuple(map(torch.zeros_like, inputs))
    with torch.enable_grad():  # passing the cotangent to `grad` would import SymPy, for a second
        total = (values * cotangent).sum()
    return torch.autograd.grad(
        total, inputs, retain_graph=True, create_graph=graph, materialize_grads=True
    )


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
