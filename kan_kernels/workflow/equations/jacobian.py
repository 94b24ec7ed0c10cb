"""The Jacobian of a term's residuals by a module's weights.

Row n depends on point n alone, so one backward pass for each component holds every row's gradient,
as long as nothing sums over the rows. There are three ways to keep them apart, fastest first:

1. Hooks. Known layers get a tap, and any other module gets one copy of its weights for each row.
2. `vmap(grad(...))` over single points, for residuals that call the model on other rows than x's.
3. One pass for each weight. It always works, and suits a few unknown constants.

Each term is compared with plain autograd once, and a parameter takes the first way that agrees.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from kan_kernels.backends.forcing import use_backend
from kan_kernels.data.sampling import seeded
from kan_kernels.workflow.equations.layer_gradients import KNOWN_LAYERS, add_gradients
from kan_kernels.workflow.equations.taps import Sensitivity, Tap
from kan_kernels.workflow.equations.terms import Batch, Term
from kan_kernels.workflow.equations.weights import Weights, differentiable, pull_back

_FEW_WEIGHTS = 8  # so many are cheaper by one pass each than by mapping a module over the rows
_CHECKED_ROWS = 32  # a wrong method is wrong in nearly every row
_JOLT = 1e-3  # of each weight: far above rounding, and unlikely to leave a residual's domain

# It adds the named parameters' part to a (weights, components, rows) Jacobian, and returns the
# names that it could reach.
Method = Callable[[Term, Batch, Weights, list[str], Tensor], list[str]]


class TermJacobian:
    """Computes one term's Jacobian, by the fastest method that is right for each parameter."""

    def __init__(self, term: Term, batch: Batch, weights: Weights) -> None:
        self.term = term
        self.methods: dict[Method, list[str]] = {}
        index = torch.arange(min(batch.size, _CHECKED_ROWS), device=batch.points.device)
        batch, start = batch.subset(index, term.fixed is not None), weights.get()
        # Weights that start at zero would hide other weights' gradients from the comparison.
        noise = torch.randn(len(start), generator=seeded(0), device="cpu").to(start)
        weights.set(start + _JOLT * noise * start.abs().where(start != 0, 1))
        self._choose_methods(batch, weights)
        weights.set(start)

    @property
    def slow_names(self) -> list[str]:
        """The parameters that take one pass for each of their entries."""
        return self.methods.get(_by_columns, [])

    def _choose_methods(self, batch: Batch, weights: Weights) -> None:
        with differentiable(weights.parameters):
            values = self.term(batch)
            probe = torch.randn(values.shape, generator=seeded(0), device="cpu").to(values)
            total = (values * probe).sum()
            gradients = torch.autograd.grad(total, weights.parameters, allow_unused=True)
        expected = {n: g for n, g in zip(weights.named, gradients, strict=True) if g is not None}
        tolerance = torch.finfo(values.dtype).eps ** 0.5
        floor = tolerance * max((float(g.abs().max()) for g in expected.values()), default=0)
        for method in (_by_hooks, _by_vmap):
            if sum(g.numel() for g in expected.values()) <= _FEW_WEIGHTS * (method is _by_vmap):
                break
            jacobian = values.new_zeros(weights.size, *values.T.shape)
            try:
                served = method(self.term, batch, weights, list(expected), jacobian)
            except RuntimeError:  # what torch.func raises at the calls that it cannot follow
                continue
            found = jacobian.flatten(1) @ probe.T.flatten()
            for name in served:
                gradient = expected[name].flatten()
                error = (found[weights.spans[weights.named[name]]] - gradient).abs().max()
                if error <= tolerance * (gradient.abs().max() + floor):
                    self.methods.setdefault(method, []).append(name)
                    del expected[name]
        if expected:
            self.methods[_by_columns] = list(expected)

    def fill(self, batch: Batch, weights: Weights, jacobian: Tensor) -> None:
        """Add the derivatives to `jacobian`, which is `(weights, components, rows)`."""
        for method, names in self.methods.items():
            method(self.term, batch, weights, names, jacobian)


class _LayerCall(NamedTuple):
    layer: nn.Module
    tap: Tap
    mask: Tensor | None


def _by_hooks(
    term: Term, batch: Batch, weights: Weights, names: list[str], jacobian: Tensor
) -> list[str]:
    wanted, rows = {weights.named[name] for name in names}, len(batch.points)
    anchor = jacobian.new_zeros((), requires_grad=True)
    calls: list[_LayerCall] = []
    copies: dict[nn.Parameter, Tensor] = {}
    mapping: set[nn.Module] = set()

    def tap(layer: nn.Module, args: tuple[Tensor], kwargs: dict[str, Tensor], y: Tensor) -> Tensor:
        if not args or args[0].dim() != 2 or len(args[0]) != rows:
            return y
        calls.append(_LayerCall(layer, Tap(args[0], anchor), kwargs.get("mask")))
        return calls[-1].tap.attach(args[0], y)

    def map_rows(
        module: nn.Module, args: tuple[Tensor], kwargs: dict[str, Tensor], y: Tensor
    ) -> Tensor:
        if module in mapping or not all(
            isinstance(x, Tensor) and x.shape[:1] == (rows,) for x in (*args, y)
        ):
            return y
        own = {name: p for name, p in module.named_parameters() if p in wanted}
        for parameter in own.values():
            copies.setdefault(parameter, parameter.expand(rows, *parameter.shape).requires_grad_())

        def one_row(values: dict[str, Tensor], *row: Tensor) -> Tensor:
            output: Tensor = functional_call(module, values, tuple(x[None] for x in row), kwargs)
            return output[0]

        mapping.add(module)
        with use_backend("reference"):  # kernels would take one call for each row's weights
            outputs: Tensor = vmap(one_row)({name: copies[p] for name, p in own.items()}, *args)
        mapping.remove(module)
        return outputs

    with ExitStack() as hooks:
        for module in dict.fromkeys(_hooked_modules(term.model, wanted)):
            hook = tap if _is_known(module) else map_rows
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True, prepend=True))
        values = term(batch)

    def rows_last(tensor: Tensor) -> Tensor:
        return batch.select(tensor.detach()).flatten(1).T.contiguous()

    for component, cotangent in enumerate(torch.eye(values.shape[1]).to(values)):
        for call in calls:
            call.tap.found = []
        _, *by_copy = pull_back(values, [anchor, *copies.values()], cotangent.expand_as(values))
        part = jacobian[:, component]
        for parameter, gradient in zip(copies, by_copy, strict=True):
            part[weights.spans[parameter]] += rows_last(gradient.reshape(rows, -1))
        for layer, (x, found), mask in ((c.layer, (c.tap.x, c.tap.found), c.mask) for c in calls):
            if found:
                sensitivities = [
                    Sensitivity(order, None if a is None else rows_last(a), rows_last(b))
                    for order, a, b in found
                ]
                gradients = {
                    name: part[weights.spans[parameter]].view(*parameter.shape, -1)
                    for name, parameter in layer.named_parameters(recurse=False)
                    if parameter in wanted
                }
                add_gradients(layer, rows_last(x), mask, sensitivities, gradients)
    reached = {*copies, *(p for call in calls for p in call.layer.parameters(recurse=False))}
    return [name for name in names if weights.named[name] in reached]


def _is_known(module: nn.Module) -> bool:
    return type(module) in KNOWN_LAYERS


def _hooked_modules(module: nn.Module, wanted: set[nn.Parameter]) -> Iterator[nn.Module]:
    own = sum(p.numel() for p in module.parameters(recurse=False) if p in wanted)
    is_mapped = own > _FEW_WEIGHTS and not _is_known(module)
    if is_mapped or (own and _is_known(module)):
        yield module
    if not is_mapped:
        for child in module.children():
            yield from _hooked_modules(child, wanted)


class _Residual(nn.Module):
    """A residual as a module, whose weights `functional_call` can replace."""

    def __init__(self, term: Term) -> None:
        super().__init__()
        self.model, self.term = term.model, term

    def forward(self, x: Tensor) -> Tensor:
        return self.term.residual(self.model, x)


def _by_vmap(
    term: Term, batch: Batch, weights: Weights, names: list[str], jacobian: Tensor
) -> list[str]:
    residual = _Residual(term)
    values = {f"model.{name}": weights.named[name].detach() for name in names}

    def entry(component: int, values: dict[str, Tensor], x: Tensor, row: Tensor) -> Tensor:
        result: Tensor = functional_call(residual, values, x[None])
        result = result.reshape(len(result), -1)[:, component]
        # Measurements that the residual holds itself broadcast one point to all rows.
        return result[0] if len(result) == 1 else result.gather(0, row[None])[0]

    points = batch.select(batch.points)
    rows = batch.select(torch.arange(len(batch.points), device=points.device))
    for component in range(jacobian.shape[1]):
        # x is differentiated too, since the residual needs it to require a gradient.
        by_row = vmap(grad(partial(entry, component), argnums=(0, 1)), in_dims=(None, 0, 0))
        for name, gradient in by_row(values, points, rows)[0].items():
            span = weights.spans[weights.named[name.removeprefix("model.")]]
            jacobian[span, component] += gradient.reshape(len(points), -1).T
    return names


def _by_columns(
    term: Term, batch: Batch, weights: Weights, names: list[str], jacobian: Tensor
) -> list[str]:
    parameters = [weights.named[name] for name in names]
    with differentiable(parameters):
        values = term(batch)
        cotangent = torch.zeros_like(values, requires_grad=True)
        gradients = pull_back(values, parameters, cotangent, graph=True)
        # Each gradient is linear in the cotangent, with a column of the Jacobian as its slope.
        for parameter, gradient in zip(parameters, gradients, strict=True):
            columns = jacobian[weights.spans[parameter]]
            for column, entry in zip(columns, gradient.flatten(), strict=True):
                column += pull_back(entry, [cotangent], torch.ones_like(entry))[0].T.detach()
    return names
