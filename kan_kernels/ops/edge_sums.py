"""Per-edge sums over the batch: `Σ|φ|`, `Σ(φ - pivot)` and `Σ(φ - pivot)²`, as `(3, in, out)`.

The pivot is a value near each edge's own, so that the variance does not cancel. It is a constant:
kernels give no gradient for it.
"""

from typing import Any

from torch import Tensor

from kan_kernels.backends.options import EdgeOptions
from kan_kernels.backends.reference import edge_sums as reference_sums
from kan_kernels.ops.fused_op import FusedOp


class _EdgeSums(FusedOp):
    name = "edge_sums"
    inputs = ("x", "knots", "coefficients", "scale?", "base_weight?", "pivot")
    options_type = EdgeOptions
    reference = reference_sums.forward
    sums_rows = True

    def empty_output(self, options: EdgeOptions, *inputs: Any) -> Tensor:
        pivot: Tensor = inputs[-1]
        return pivot.new_empty(3, *pivot.shape)


edge_sums = _EdgeSums()
