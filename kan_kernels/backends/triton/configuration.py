"""Which compiled kernels a call runs."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from kan_kernels.backends.triton.form import dot_precision
from kan_kernels.bases.options import EdgeOptions, RbfOptions


def configuration(
    op: str, options: EdgeOptions | RbfOptions, inputs: Sequence[Tensor | None]
) -> Hashable:
    """A key that is equal for calls that run the same kernels and tiles. It reads no values."""
    tensors = [tensor for tensor in inputs if tensor is not None]
    kinds = tuple(None if tensor is None else (tensor.dtype, tensor.dim()) for tensor in inputs)
    sizes: Hashable
    if op == "rbf":
        sizes = tensors[1].shape
    elif op == "basis":
        sizes = tensors[1].shape[1]
    else:
        sizes = next(tensor for tensor in tensors if tensor.dim() == 3).shape[1:]
    return op, options, kinds, sizes, dot_precision(torch.float32)
