"""When a layer of edges may run with the steps around it in one call of the C++ kernels."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kan_kernels.backends import choice
from kan_kernels.backends.interface import EdgeInputs, KernelCall
from kan_kernels.backends.tracing import is_autocast, is_plain_eager
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.compat import is_transformed
from kan_kernels.ops.edges import edges
from kan_kernels.ops.interface import Call


def shortcut_call(
    options: EdgeOptions, layer: EdgeInputs, others: tuple[Tensor | None, ...]
) -> Call[EdgeOptions] | None:
    """Check the layer and describe its call; or None, if anything has to be cast or recorded."""
    x, knots, coefficients = layer.x, layer.knots, layer.coefficients
    if is_transformed() or not (x.is_cpu and is_plain_eager(layer + others)) or is_autocast(x):
        return None
    if not (x.dtype is knots.dtype is coefficients.dtype and x.itemsize >= 4):
        return None
    edges.check(options, layer)
    backend, call = choice.request(knots), KernelCall(edges.name, options, x, coefficients, layer)
    return Call(edges, backend, options) if choice.is_cpu_kernel(backend, call) else None


def are_vectors(tensors: Iterable[Tensor | None], size: int, dtype: torch.dtype) -> bool:
    """Whether each that is there has so many values of that dtype, on the CPU."""
    shape = (size,)
    for each in tensors:
        if each is not None and not (each.dtype is dtype and each.shape == shape and each.is_cpu):
            return False
    return True
