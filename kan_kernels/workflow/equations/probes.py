"""Hooks that watch how residuals use a model: at which inputs, and to which order of derivative."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from kan_kernels.compat import is_transformed
from kan_kernels.layers.spline import SplineLayer
from kan_kernels.workflow.equations.taps import Tap
from kan_kernels.workflow.equations.terms import Batch, Term

_PIECEWISE_LINEAR = (nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.Hardtanh)

Change = Callable[[nn.Module, Tensor, Tensor], Tensor]  # (module, x, y) -> y


@contextmanager
def watching(
    modules: Iterable[nn.Module], change: Change, outermost: bool = False
) -> Iterator[None]:
    """Pass every call of these modules, or only those inside none of the others, to `change`."""
    depth = 0

    def enter(*_: object) -> None:
        nonlocal depth
        depth += 1

    def leave(module: nn.Module, args: tuple[object, ...], y: object) -> object:
        nonlocal depth
        depth -= 1
        if not (args and isinstance(args[0], Tensor) and isinstance(y, Tensor)):
            return y
        return y if outermost and depth else change(module, args[0], y)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        yield


class InputLog:
    """A `Change` that keeps each module's `(rows, in)` inputs, and changes nothing."""

    def __init__(self) -> None:
        self._parts: dict[nn.Module, list[Tensor]] = defaultdict(list)
        self._points: Tensor | None = None

    def __call__(self, module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        width = x.shape[-1] if x.dim() else 1
        if not is_transformed():
            self._parts[module].append(x.detach().reshape(-1, width))
        elif self._points is not None and self._points.shape[1:] == (width,):
            self._parts[module].append(self._points)  # torch.func lets no tensor out
        return y

    def evaluate(self, term: Term, batch: Batch) -> Tensor:
        self._points = batch.points
        return term(batch).detach()

    def inputs(self) -> dict[nn.Module, Tensor]:
        """Of the modules that were called, always with the same width."""
        return {
            module: torch.cat(parts)
            for module, parts in self._parts.items()
            if len({part.shape[1] for part in parts}) == 1
        }


def derivative_order(term: Term, batch: Batch) -> int | None:
    """How often the residual differentiates the model, or None if it does so with `torch.func`.

    Raises:
        ValueError: if some part of the model is too rough for that.
    """
    anchor = batch.points.new_zeros((), requires_grad=True)
    taps: list[tuple[nn.Module, Tap]] = []
    is_hidden = False

    def attach(module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        nonlocal is_hidden
        is_hidden |= is_transformed()
        if is_transformed() or not (x.requires_grad and y.is_floating_point()):
            return y
        taps.append((module, Tap(x, anchor)))
        return taps[-1][1].attach(x.clone(), y)  # a later layer may work in place

    with watching(term.model.modules(), attach):
        term(batch)
    for module, tap in taps:
        _check_smooth(term, module, tap.order)
    return None if is_hidden else max((tap.order for _, tap in taps), default=0)


def _check_smooth(term: Term, module: nn.Module, order: int) -> None:
    problem = f"{term.name} takes derivatives of order {order}, but the model"
    if isinstance(module, SplineLayer) and module.spline_order <= order:
        raise ValueError(
            f"{problem}'s splines have degree {module.spline_order}, which is too rough: they are "
            f"not that often continuously differentiable. Use k (spline_order) of at least "
            f"{order + 1}; 5 is the highest and the best. Or use BasisKANLayer on a smooth basis."
        )
    if isinstance(module, _PIECEWISE_LINEAR) and order > 1:
        raise ValueError(
            f"{problem} has a {type(module).__name__}, which is too rough: its second derivative "
            "is zero. Use a smooth activation, such as nn.Tanh."
        )
