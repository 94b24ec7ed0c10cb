"""A layer of edges: allocates what `edge_plans.py` asks for, and launches its kernels."""

import torch
from torch import Tensor

from kan_kernels.backends.interface import EdgeFields
from kan_kernels.backends.triton.device import aligned
from kan_kernels.backends.triton.edge_plans import Signature, plan_backward, plan_forward
from kan_kernels.backends.triton.form import dot_precision
from kan_kernels.backends.triton.layout import Sizes
from kan_kernels.bases.options import EdgeOptions


def forward(
    options: EdgeOptions,
    x: Tensor,
    factor: Tensor | None,
    knots: Tensor,
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    call = _signature(options, x, factor, knots, coefficients, scale, base_weight, bias)
    plan = plan_forward(call)
    y = coefficients.new_empty((call.sizes.batch, call.sizes.out_features))
    packed = x.new_empty(plan.footprint.weights, dtype=call.operand)
    # The extra columns and their weights have any size, which float16 cannot hold.
    extras = (knots if call.operand is torch.float16 else packed).new_empty(plan.footprint.extras)
    tables = knots.new_empty(plan.footprint.tables)
    with torch.cuda.device_of(x):
        plan.pack(*aligned(knots, coefficients, scale, base_weight, bias), packed, extras, tables)
        # With one part no sums are written, so any tensor of their dtype will do.
        sums = knots.new_empty(plan.parts * y.numel()) if plan.parts > 1 else tables
        plan.multiply(*aligned(x, factor, knots), packed, extras, tables, y, sums)
        if plan.parts > 1:
            plan.sum_parts(sums, y)
    return y


def backward(
    options: EdgeOptions,
    needs: EdgeFields[bool],
    grad: Tensor,
    x: Tensor,
    factor: Tensor | None,
    knots: Tensor,
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
    bias: Tensor | None,
) -> list[Tensor | None]:
    wants_weights = needs.coefficients or needs.scale or needs.base_weight or needs.bias
    weights = (coefficients, scale, base_weight, bias)
    call = _signature(options, x, factor, knots, *weights, grad)
    plan = plan_backward(call, needs.x, wants_weights)
    packed = x.new_empty(plan.footprint.weights, dtype=call.operand)
    tables, sums = knots.new_empty(plan.footprint.tables), knots.new_empty(plan.sums)
    # The same compiled kernels serve every request. Without programs, an empty tensor is enough.
    grad_x = x.new_empty(x.shape if needs.x else (0,))
    gradients = [
        None if weight is None else weight.new_empty(weight.shape if wants_weights else (0,))
        for weight in weights
    ]
    *layer, base_weight, upstream = aligned(
        x, factor, knots, coefficients, scale, base_weight, grad
    )
    with torch.cuda.device_of(x):
        plan.weight_gradient(*layer, base_weight, upstream, packed, tables, sums)
        plan.input_gradient(*layer, upstream, packed, tables, sums, grad_x, *gradients)
    found = [grad_x, None, None, *gradients]
    return [gradient if need else None for gradient, need in zip(found, needs, strict=True)]


def _signature(
    options: EdgeOptions,
    x: Tensor,
    factor: Tensor | None,
    knots: Tensor,
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
    *others: Tensor | None,
) -> Signature:
    in_features, functions, out_features = coefficients.shape
    tensors = (x, factor, knots, coefficients, scale, base_weight, *others)
    # Only plain basis values are at most 1 in size, where half precision holds them well.
    operand = coefficients.dtype if options.derivative == 0 and factor is None else knots.dtype
    return Signature(
        options,
        Sizes(x.shape[0], in_features, out_features, knots.shape[1], functions),
        tuple([None if tensor is None else tensor.dtype for tensor in tensors]),
        base_weight is not None,
        operand,
        dot_precision(operand),
        x.device,
    )
