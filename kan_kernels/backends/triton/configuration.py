"""Which compiled kernels a call runs."""

import math
from collections.abc import Hashable

from kan_kernels.backends.costs import allows_tf32_products
from kan_kernels.backends.interface import EdgeInputs, EdgeSumInputs, Options, Tensors
from kan_kernels.backends.triton import tiles
from kan_kernels.backends.triton.device import ALIGNMENT
from kan_kernels.backends.triton.form import CHUNK
from kan_kernels.bases.options import EdgeOptions


def configuration(op: str, options: Options, inputs: Tensors) -> Hashable:
    """A key from the shapes. Calls with the same op, options, dtypes and key share kernels."""
    if not isinstance(options, EdgeOptions):
        _, centres, *_ = inputs
        assert centres is not None
        out_features, in_features = centres.shape
        return _kind(out_features), _kind(in_features), in_features > tiles.MOST_RBF_DIFFERENCES
    if op == "basis":
        _, knots = inputs
        assert knots is not None
        count = options.basis_count(knots.shape[1])
        return count > CHUNK, math.gcd(count, CHUNK)
    named = EdgeInputs._make(inputs) if op == "edges" else EdgeSumInputs._make(inputs)
    in_features, count, out_features = named.coefficients.shape
    return (
        min(count, CHUNK + 1),
        _kind(out_features),
        out_features > tiles.MOST_NARROW_OUTPUTS,
        out_features > tiles.MOST_MEDIUM_OUTPUTS,
        tiles.is_long_loop(-(-in_features // tiles.INPUTS), -(-count // CHUNK)),
        allows_tf32_products(),
    )


def _kind(size: int) -> tuple[bool, bool]:
    """What Triton specialises a kernel on."""
    return size == 1, size % ALIGNMENT == 0
