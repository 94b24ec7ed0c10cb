"""`y[b,i] = factor[b,i] φ[group of i](x[b,i])`, where a group is a run of consecutive inputs.

The inputs are those of `edges`, with a row of knots, a row of coefficients and a base weight for
each group, and no scale or bias. The C++ back end has kernels for it. For any other, each group is
a layer of one edge, whose samples are all of the group's values.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from kan_kernels.backends import choice
from kan_kernels.backends.cpu import groups as kernels
from kan_kernels.backends.interface import (
    NO_EDGE_GRADIENTS,
    EdgeFields,
    EdgeInputs,
    KernelCall,
    Needs,
    Tensors,
)
from kan_kernels.bases.activation import base_activation
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.ops.basis import basis
from kan_kernels.ops.checks import check_tensor, check_weights, check_x_like
from kan_kernels.ops.edges import EdgeRules, check_factor, edge_multiply_adds, edges
from kan_kernels.ops.interface import Call, Layout


class GroupsOp(EdgeRules[EdgeOptions]):
    name = "groups"
    make_options = EdgeOptions._make

    def check(self, options: EdgeOptions, inputs: Tensors) -> Tensor:
        x, factor, knots, coefficients, scale, base_weight, bias = EdgeInputs._make(inputs)
        if coefficients.dim() != 2 or scale is not None or bias is not None:
            raise ValueError("groups take coefficients of shape (groups, n), and no scale or bias")
        count, _ = check_weights(options, knots, coefficients.detach().unsqueeze(2), None, None)
        like = (coefficients.dtype, coefficients.device)
        if base_weight is not None:
            check_tensor("base_weight", base_weight, (count,), *like)
        if x.dim() != 2 or x.shape[1] < count:
            raise ValueError(f"x must have rows of at least {count} features, one per group")
        check_x_like(x, *like)
        check_factor(options, x, factor)
        return coefficients

    def output_layout(self, options: EdgeOptions, inputs: Tensors) -> Layout:
        z = EdgeInputs._make(inputs)
        return Layout(z.x.shape, z.coefficients.dtype)

    def reference(self, options: EdgeOptions, inputs: Tensors) -> Tensor:
        return _map_groups(lambda edge: edges.reference(options, edge), EdgeInputs._make(inputs))

    def multiply_adds(self, options: EdgeOptions, inputs: Tensors) -> int:
        z = EdgeInputs._make(inputs)
        return edge_multiply_adds(options, z.x.numel(), z.coefficients.unsqueeze(2), z.base_weight)

    def run_forward(self, backend: str, options: EdgeOptions, inputs: Tensors) -> Tensor:
        self.check(options, inputs)
        z = EdgeInputs._make(inputs)
        if _has_own_kernel(backend, options, z):
            return kernels.forward(options, *inputs)
        return _map_groups(lambda edge: edges.run_forward(backend, options, edge), z)

    def run_kernel_backward(
        self, call: Call[EdgeOptions], needs: Needs, grad: Tensor, saved: Tensors
    ) -> Tensors:
        weights, z = self.check_backward(call.options, needs, grad, saved), EdgeInputs._make(saved)
        needs = EdgeFields._make(needs)
        if _has_own_kernel(call.backend, call.options, z):
            return kernels.backward(call.options, needs, grad, *saved)
        of_edge, parts = Call(edges, call.backend, call.options), _split(grad, len(weights))
        found = [
            edges.run_backward(of_edge, needs, part.reshape(-1, 1), edge)
            for part, edge in zip(parts, _edges(z), strict=True)
        ]
        by = EdgeFields[tuple[Tensor, ...]]._make(zip(*found, strict=True))
        return NO_EDGE_GRADIENTS._replace(
            x=_joined(by.x, parts) if needs.x else None,
            coefficients=torch.cat(by.coefficients).squeeze(2) if needs.coefficients else None,
            base_weight=torch.cat(by.base_weight).squeeze(1) if needs.base_weight else None,
        )

    def sample_gradients(
        self, call: Call[EdgeOptions], samples: int, grad: Tensor, saved: Tensors
    ) -> Tensors | None:
        """Each group's basis values times the output's gradient, summed over a sample's share."""
        self.check_backward(call.options, call.needs, grad, saved)
        z, wanted = EdgeInputs._make(saved), EdgeFields[bool]._make(call.needs)
        count, dtype = len(z.knots), z.knots.dtype
        x, grad = z.x.to(dtype), grad.to(dtype) * (1 if z.factor is None else z.factor)

        def by_group(values: Tensor) -> Tensor:
            """`(batch, in, ...) -> (samples, groups, ...)`."""
            totals = _split(values.unflatten(0, (samples, -1)).sum(1), count)
            return torch.stack([part.sum(1) for part in totals], 1).to(z.coefficients.dtype)

        found = NO_EDGE_GRADIENTS
        if wanted.coefficients:
            sizes = group_sizes(x.shape[1], count)
            knots = torch.cat([row.expand(n, -1) for row, n in zip(z.knots, sizes, strict=True)])
            values = basis(call.backend, call.options, x, knots)
            found = found._replace(coefficients=by_group(values * grad.unsqueeze(2)))
        if wanted.base_weight:
            found = found._replace(base_weight=by_group(base_activation(call.options, x) * grad))
        return found


def group_sizes(inputs: int, count: int) -> list[int]:
    """As `torch.tensor_split` cuts them."""
    size, larger = divmod(int(inputs), count)
    return [size + (group < larger) for group in range(count)]


def _has_own_kernel(backend: str, options: EdgeOptions, z: EdgeInputs) -> bool:
    backend = choice.AUTO if backend == choice.AUTOTUNE else backend  # it has no rival to time
    return choice.is_cpu_kernel(backend, KernelCall(GroupsOp.name, options, z.x, z.coefficients, z))


def _split(values: Tensor, count: int) -> Sequence[Tensor]:
    return values.split(group_sizes(values.shape[1], count), 1)


def _joined(columns: Sequence[Tensor], parts: Sequence[Tensor]) -> Tensor:
    """Each group's column of values, back in the group's place."""
    return torch.cat([c.view(part.shape) for c, part in zip(columns, parts, strict=True)], 1)


def _edges(z: EdgeInputs) -> Iterator[EdgeInputs]:
    """Each group as a layer of one edge."""
    count = len(z.knots)
    x, factor = _split(z.x, count), None if z.factor is None else _split(z.factor, count)
    for group in range(count):
        own = slice(group, group + 1)
        yield EdgeInputs(
            x[group].reshape(-1, 1),
            None if factor is None else factor[group].reshape(-1, 1),
            z.knots[own],
            z.coefficients[own].unsqueeze(2),
            None,
            None if z.base_weight is None else z.base_weight[own].unsqueeze(1),
            None,
        )


def _map_groups(layer: Callable[[EdgeInputs], Tensor], z: EdgeInputs) -> Tensor:
    return _joined([layer(edge) for edge in _edges(z)], _split(z.x, len(z.knots)))


groups = GroupsOp()
