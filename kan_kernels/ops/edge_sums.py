"""Per-edge sums over the batch: `Σ|φ|`, `Σ(φ - pivot)` and `Σ(φ - pivot)²`, as `(3, in, out)`.

The pivot is a value near each edge's own, so that the variance does not cancel. It is a constant:
kernels give no gradient for it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.reference import edge_sums as reference_sums
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.ops.call import Call
from kan_kernels.ops.fused_op import FusedOp
from kan_kernels.ops.pull_back import pull_back


class _EdgeSums(FusedOp):
    name = "edge_sums"
    inputs = ("x", "knots", "coefficients", "scale?", "base_weight?", "pivot")
    options_type = EdgeOptions
    reference = reference_sums.forward
    sums_rows = True

    def empty_output(self, options: EdgeOptions, *inputs: Any) -> Tensor:
        pivot: Tensor = inputs[-1]
        return pivot.new_empty(3, *pivot.shape)

    def tangent(self, call: Call, inputs: Any, directions: Any) -> Tensor:
        """In plain torch: only second and forward-mode derivatives of the statistics come here."""
        moved = tuple(direction is not None for direction in directions)
        by_input = [direction for direction in directions if direction is not None]
        reference = partial(reference_sums.forward, call.options)

        def paired(grad: Tensor) -> Tensor:  # linear in grad, with the tangent as its gradient
            with torch.enable_grad():
                found = [g for g in pull_back(reference, inputs, moved, grad) if g is not None]
                return torch.stack(
                    [(g * d).sum() for g, d in zip(found, by_input, strict=True)]
                ).sum()

        zeros = self.empty_output(call.options, *inputs).zero_()
        (found,) = pull_back(paired, [zeros], (True,), by_input[0].new_ones(()))
        assert found is not None
        return found


edge_sums = _EdgeSums()
