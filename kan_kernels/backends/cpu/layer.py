"""The arguments that every kernel of a layer of edges starts with: see `csrc/cpu/layer.h`."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.options import EdgeOptions

_STORAGE = {torch.float32: 0, torch.float64: 0, torch.bfloat16: 1, torch.float16: 2}
_LEAST_STORED_OUTPUTS = 16  # shorter rows of half-precision values are quicker to convert first


def launch(
    kernel: Any, options: EdgeOptions, layer: tuple[Any, ...], rest: tuple[Tensor | None, ...]
) -> None:
    """`layer` is x, factor, knots, coefficients, scale and base weight; `rest` the kernel's own."""
    x, factor, knots, coefficients, scale, base_weight = layer
    dtype, storage, out_features, stored = knots.dtype, 0, 0, None
    if coefficients is not None:
        out_features = coefficients.shape[2]
        if out_features < _LEAST_STORED_OUTPUTS and coefficients.dtype is not dtype:
            coefficients = coefficients.to(dtype)
        coefficients = coefficients.contiguous()
        storage, stored = _STORAGE[coefficients.dtype], coefficients.data_ptr()
    tensors = (x, factor, knots, scale, base_weight, *rest)
    copies: list[Tensor] = []
    kernel(
        torch.get_num_threads(), dtype.itemsize, storage, *x.shape, out_features, knots.shape[1],
        *options, stored, *native.addresses(dtype, tensors, copies),
    )  # fmt: skip


def launch_backward(
    kernel: Any,
    options: EdgeOptions,
    needs: tuple[bool, ...],
    inputs: tuple[Any, ...],
    *extra: Tensor,
) -> list[Tensor | None]:
    """Run a kernel that takes a layer, then `extra`, then the gradients to fill."""
    x, _, knots, coefficients, scale, base_weight, _ = inputs
    batch, in_features = x.shape
    _, count, out_features = coefficients.shape
    allocate = knots.new_empty if batch else knots.new_zeros
    by_weights = needs[3] or needs[4] or needs[5]  # the kernel makes these three together
    found = [
        allocate(batch, in_features) if needs[0] else None,
        allocate(in_features, count, out_features) if by_weights else None,
        allocate(in_features, out_features) if by_weights and scale is not None else None,
        allocate(in_features, out_features) if by_weights and base_weight is not None else None,
        allocate(out_features) if needs[6] else None,
    ]
    if batch:
        launch(kernel, options, inputs[:6], (*extra, *found))
    found[1:1] = None, None
    return native.as_needed(found, needs, inputs)
