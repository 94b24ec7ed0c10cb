"""Which compiled kernels a call runs."""

from collections.abc import Hashable

from kan_kernels.backends.interface import EdgeInputs, EdgeSumInputs, Options, Tensors

# The sizes at which csrc/cuda/ changes to another kernel.
_PACK = 4  # outputs that a thread takes at once, in a layer of more than two packs
_LONG_COLUMN = 1024  # basis functions, above which the weights' gradient stops taking pairs


def configuration(op: str, options: Options, inputs: Tensors) -> Hashable:
    """A key from the shapes. Calls with the same op, options, dtypes and key share kernels."""
    if op == "basis":
        return None
    if op == "rbf":
        x, *_ = inputs
        assert x is not None
        return (x.shape[1] - 1).bit_length()  # a centre is padded to a power of two
    named = EdgeInputs._make(inputs) if op == "edges" else EdgeSumInputs._make(inputs)
    _, count, outputs = named.coefficients.shape
    return count > _LONG_COLUMN, outputs % _PACK, min((outputs - 1) // _PACK, 2)
