"""Reverse-mode differentiation of a formula from inside a derivative rule."""

from collections.abc import Callable

import torch
from torch import Tensor

from kan_kernels.backends.interface import Needs, Tensors
from kan_kernels.compat import is_transformed


def vjp(function: Callable[..., Tensor], inputs: Tensors, needs: Needs, grad: Tensor) -> Tensors:
    """The partial derivatives of `grad · function(*inputs)` by the needed inputs."""
    chosen = {place: x for place, x in enumerate(inputs) if needs[place] and x is not None}

    def of_needed(*needed: Tensor) -> Tensor:
        by_place = dict(zip(chosen, needed, strict=True))
        return function(*(by_place.get(place, value) for place, value in enumerate(inputs)))

    found = None
    if not is_transformed():  # torch.func is slower, and refuses to run under checkpointing
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            # A view of its own keeps apart an input that another one was computed from.
            own = [x.view_as(x) for x in chosen.values()]
            own = [x if x.requires_grad else x.detach().requires_grad_() for x in own]
            y = of_needed(*own)
        if y.requires_grad:  # autograd's own batching, `vectorize=True`, hides the graph
            found = torch.autograd.grad(
                y, own, grad, create_graph=differentiable, allow_unused=True
            )
    if found is None:
        found = torch.func.vjp(of_needed, *chosen.values())[1](grad)
    by_place = dict(zip(chosen, found, strict=True))
    return [by_place.get(place) for place in range(len(needs))]
