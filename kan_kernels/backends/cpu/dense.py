"""Wide bfloat16 layers as matrix products, over a bounded chunk of the dense basis at a time.

A processor's bfloat16 instructions can outrun the float32 kernels even with the basis's zeros.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.backends.cpu import basis, native
from kan_kernels.bases.options import GAUSSIAN, LINEAR_SPLINE, SILU, EdgeOptions

_VALUES_AT_ONCE = 1 << 22
_LEAST_ROWS, _LEAST_OUTPUTS = 64, 256
_GAUSSIAN_WINDOW = 10
_MOST_STEPS_OUTSIDE = 16  # further out, a continued basis is too large to round: it would cancel

# How many dense multiply-adds, their basis included, take as long as one in the float32 kernels.
if "avx512" not in native.instruction_sets():
    SPEED = 0.0
elif torch.cpu._is_amx_tile_supported():
    SPEED = 4.0  # an estimate
else:
    SPEED = 1.3 * torch.cpu._is_avx512_bf16_supported()


def wins(
    options: EdgeOptions, x: Tensor, factor: Tensor | None, knots: Tensor, coefficients: Tensor
) -> bool:
    _, count, out_features = coefficients.shape
    window = min(count, _GAUSSIAN_WINDOW) if options.basis == GAUSSIAN else options.degree + 1
    if (
        count + 1 > SPEED * (window + 1)
        or out_features < _LEAST_OUTPUTS
        or len(x) < _LEAST_ROWS
        or options.derivative
        or factor is not None
    ):
        return False
    if options.basis != LINEAR_SPLINE:
        return True
    grid = knots[:, options.degree : -options.degree]
    below = grid[:, 0] - x.amin(0) <= _MOST_STEPS_OUTSIDE * (grid[:, 1] - grid[:, 0])
    above = x.amax(0) - grid[:, -1] <= _MOST_STEPS_OUTSIDE * (grid[:, -1] - grid[:, -2])
    return bool((below & above).all())


def forward(options: EdgeOptions, x: Tensor, _: None, knots: Tensor, *weights: Any) -> Tensor:
    coefficients, scale, base_weight, bias = weights
    matrix, size = _matrix(coefficients, scale)
    y = matrix.new_empty(len(x), matrix.shape[1])
    for rows, into in zip(x.split(size), y.split(size), strict=True):
        torch.mm(_basis(options, rows, knots), matrix, out=into)
    if base_weight is not None:
        y.addmm_(_activated(options, x), base_weight)
    return y if bias is None else y.add_(bias)


def backward(
    options: EdgeOptions, needs: tuple[bool, ...], grad: Tensor, *inputs: Any
) -> list[Tensor | None]:
    x, _, knots, coefficients, scale, base_weight, _ = inputs
    matrix, size = _matrix(coefficients, scale if needs[0] else None)
    grad = grad.contiguous()
    found: list[Any] = [None] * 7
    by_x, by_matrix = [], None
    for rows, rows_grad in zip(x.split(size), grad.split(size), strict=True):
        if needs[0]:
            by_basis = (rows_grad @ matrix.T).view(*rows.shape, -1)
            by_x.append(basis.backward(options, needs, by_basis, rows.float(), knots)[0])
        if needs[3] or needs[4]:
            part = (_basis(options, rows, knots).T @ rows_grad).view_as(coefficients)
            by_matrix = part if by_matrix is None else by_matrix.float().add_(part)

    if needs[0]:
        found[0] = torch.cat(by_x)  # type: ignore[arg-type]
    if needs[0] and base_weight is not None:
        by_base = grad @ base_weight.T
        is_silu = options.activation == SILU
        found[0] += torch.ops.aten.silu_backward(by_base.to(x.dtype), x) if is_silu else by_base
    if by_matrix is not None:
        found[4] = (by_matrix * coefficients).sum(1) if needs[4] else None
        found[3] = by_matrix if scale is None else by_matrix.mul_(scale.unsqueeze(1))
    found[5] = _activated(options, x).T @ grad if needs[5] else None
    found[6] = grad.sum(0) if needs[6] else None
    return native.as_needed(found, needs, inputs)


def _matrix(coefficients: Tensor, scale: Tensor | None) -> tuple[Tensor, int]:
    """The weights as `(in · basis, out)`, and how many rows make a chunk."""
    matrix = (coefficients if scale is None else coefficients * scale.unsqueeze(1)).flatten(0, 1)
    return matrix, max(_VALUES_AT_ONCE // len(matrix), _LEAST_ROWS)


def _basis(options: EdgeOptions, rows: Tensor, knots: Tensor) -> Tensor:
    return basis.forward(options, rows, knots).bfloat16().flatten(1)


def _activated(options: EdgeOptions, x: Tensor) -> Tensor:
    return (F.silu(x) if options.activation == SILU else x).bfloat16()
