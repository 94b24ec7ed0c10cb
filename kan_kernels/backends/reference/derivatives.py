"""What any kernel call should return, from the definitions and autograd alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from kan_kernels.backends.interface import EdgeInputs, KernelCall, Tensors
from kan_kernels.backends.reference import basis, edge_sums, edges, rbf
from kan_kernels.bases.options import EdgeOptions

_DEFINITIONS: dict[str, tuple[Callable[..., Tensor], int]] = {  # and how many inputs each takes
    "edges": (edges.forward, 7),
    "basis": (basis.forward, 2),
    "edge_sums": (edge_sums.forward, 6),
    "rbf": (rbf.forward, 3),
}


@torch.enable_grad()
def exact_results(call: KernelCall) -> Tensors:
    """The output or the needed gradients, in float64 on the CPU."""
    definition, input_count = _DEFINITIONS[call.op]
    inputs = [
        None if each is None else each.detach().to("cpu", torch.float64, copy=True).requires_grad_()
        for each in call.inputs[:input_count]
    ]
    if isinstance(call.options, EdgeOptions) and call.options.derivative:
        y = _differentiated(call.op, call.options, inputs)
    else:
        y = definition(call.options, *inputs)
    if call.grad is None:
        return [y.detach()]
    needed = [each for each, needs in zip(inputs, call.needs, strict=True) if needs]
    found = iter(torch.autograd.grad(y, needed, call.grad.to(y), materialize_grads=True))  # type: ignore[arg-type]
    return [next(found) if needs else None for needs in call.needs]


def _differentiated(op: str, options: EdgeOptions, inputs: Tensors) -> Tensor:
    plain = options._replace(derivative=0)
    if op == "basis":
        x, knots = inputs
        assert x is not None and knots is not None
        return _derivative(basis.forward(plain, x, knots), x, options.derivative)
    x, factor, knots, coefficients, scale, base_weight, bias = EdgeInputs._make(inputs)
    phi = edge_sums.values(plain, x, knots, coefficients, scale, base_weight)
    phi = _derivative(phi, x, options.derivative)
    y = (phi if factor is None else phi * factor.unsqueeze(2)).sum(1)
    return y if bias is None else y + bias


def _derivative(values: Tensor, x: Tensor, order: int) -> Tensor:
    """Differentiate `(batch, in, n)` values, each of which depends on one entry of x."""
    for _ in range(order):
        # A gradient is linear in what it is given, so its own gradient by that is the derivative.
        given = torch.ones_like(values, requires_grad=True)
        (by_x,) = torch.autograd.grad(values, x, given, create_graph=True)
        (values,) = torch.autograd.grad(by_x.sum(), given, create_graph=True)
        values = values + 0 * x.unsqueeze(2)  # a constant must stay in the graph
    return values
