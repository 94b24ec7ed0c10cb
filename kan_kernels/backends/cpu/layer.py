"""The arguments that every kernel of a layer of edges starts with: see `csrc/cpu/layer.h`."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.bases.options import EdgeOptions

_STORAGE = {torch.bfloat16: 1, torch.float16: 2}
_LEAST_STORED_OUTPUTS = 16  # shorter rows of half-precision values are quicker to convert first


def launch(kernel: Any, options: EdgeOptions, tensors: tuple[Any, ...]) -> None:
    """`tensors` are x, factor, knots, coefficients, scale, base weight, and the kernel's own."""
    x, knots, coefficients = tensors[0], tensors[2], tensors[3]
    size, storage, outputs = knots.itemsize, 0, 0
    if coefficients is not None:
        outputs = coefficients.shape[2]
        if outputs >= _LEAST_STORED_OUTPUTS and coefficients.dtype in _STORAGE:
            coefficients, storage = coefficients.contiguous(), _STORAGE[coefficients.dtype]
            tensors = (*tensors[:3], coefficients.data_ptr(), *tensors[4:])
    threads = torch.get_num_threads()
    kernel(size, threads, size, storage, x.shape, outputs, knots.shape[1], options, tensors)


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
        launch(kernel, options, (*inputs[:6], *extra, *found))
    found[1:1] = None, None
    return native.as_needed(found, needs, inputs)
