"""The arguments that every kernel of a layer of edges starts with: see `csrc/cpu/layer.h`."""

import torch
from torch import Tensor

from kan_kernels.backends.cpu.native import Field, Kernel
from kan_kernels.backends.interface import EdgeFields, EdgeInputs
from kan_kernels.bases.options import EdgeOptions

_STORAGE = {torch.bfloat16: 1, torch.float16: 2}
_LEAST_STORED_OUTPUTS = 16  # shorter rows of half-precision values are quicker to convert first


def launch(
    kernel: Kernel,
    options: EdgeOptions,
    x: Tensor,
    factor: Tensor | None,
    knots: Tensor,
    coefficients: Tensor | None,
    rest: tuple[Field, ...],
) -> None:
    """Run a kernel on a layer. `rest` is its scale and base weight, then the kernel's own."""
    size, storage, outputs = knots.itemsize, 0, 0
    weights: Tensor | int | None = coefficients
    if coefficients is not None:
        outputs = coefficients.shape[2]
        if outputs >= _LEAST_STORED_OUTPUTS and coefficients.dtype in _STORAGE:
            coefficients, storage = coefficients.contiguous(), _STORAGE[coefficients.dtype]
            weights = coefficients.data_ptr()  # the binding would convert a tensor
    sizes = (torch.get_num_threads(), size, storage, x.shape, outputs, knots.shape[1])
    kernel(size, sizes, options, x, factor, knots, weights, rest)


def launch_backward(
    kernel: Kernel,
    options: EdgeOptions,
    needs: EdgeFields[bool],
    inputs: EdgeInputs,
    *extra: Field,
) -> EdgeFields[Tensor | None]:
    """Run a kernel that takes a layer, then `extra`, then the gradients to fill."""
    x, factor, knots, coefficients, scale, base_weight, _ = inputs
    batch, (in_features, count, out_features) = x.shape[0], coefficients.shape
    allocate = knots.new_empty if batch else knots.new_zeros
    by_weights = needs.coefficients or needs.scale or needs.base_weight  # they are made together
    by_x = allocate(*x.shape) if needs.x else None
    by_parameters = (
        allocate(in_features, count, out_features) if by_weights else None,
        allocate(in_features, out_features) if by_weights and scale is not None else None,
        allocate(in_features, out_features) if by_weights and base_weight is not None else None,
        allocate(out_features) if needs.bias else None,
    )
    if batch:
        rest = (scale, base_weight, *extra, by_x, *by_parameters)
        launch(kernel, options, x, factor, knots, coefficients, rest)
    return EdgeFields(by_x, None, None, *by_parameters)
