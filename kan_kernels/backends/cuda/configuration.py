"""Which compiled kernels a call runs."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from kan_kernels.bases.options import EdgeOptions, RbfOptions

# The sizes at which csrc/cuda/ changes to another kernel.
_PACK = 4  # outputs that a thread takes at once, in a layer of more than two packs
_LONG_COLUMN = 1024  # basis functions, above which the weights' gradient stops taking pairs


def configuration(
    op: str, options: EdgeOptions | RbfOptions, inputs: Sequence[Tensor | None]
) -> Hashable:
    """A key that is equal for calls that run the same kernels. It reads no values."""
    tensors = [tensor for tensor in inputs if tensor is not None]
    kinds = tuple(None if tensor is None else (tensor.dtype, tensor.dim()) for tensor in inputs)
    sizes: Hashable = None
    if op == "rbf":
        sizes = (tensors[0].shape[1] - 1).bit_length()  # a centre is padded to a power of two
    elif op != "basis":
        _, count, outputs = next(tensor for tensor in tensors if tensor.dim() == 3).shape
        sizes = (count > _LONG_COLUMN, outputs % _PACK, min((outputs - 1) // _PACK, 2))
    return op, options, kinds, sizes
