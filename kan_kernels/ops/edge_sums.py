"""Per-edge sums over the batch: `Σ|φ|`, `Σ(φ - pivot)` and `Σ(φ - pivot)²`, as `(3, in, out)`.

The pivot is a value near each edge's own, so that the variance does not cancel. It is a constant:
kernels give no gradient for it.
"""

from functools import partial

import torch
from torch import Tensor

from kan_kernels.backends.interface import EdgeSumFields, EdgeSumInputs, Tensors
from kan_kernels.backends.reference import edge_sums as reference_sums
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.ops.checks import check_edges, check_tensor
from kan_kernels.ops.edges import edge_multiply_adds
from kan_kernels.ops.fused_op import FusedOp
from kan_kernels.ops.interface import Call, Layout
from kan_kernels.ops.vjp import vjp


class EdgeSumsOp(FusedOp[EdgeOptions]):
    name = "edge_sums"
    inputs = ("x", "knots", "coefficients", "scale?", "base_weight?", "pivot")
    make_options = EdgeOptions._make
    make_needs = EdgeSumFields._make
    sums_rows = True

    def check(self, options: EdgeOptions, inputs: Tensors) -> Tensor:
        z = EdgeSumInputs._make(inputs)
        edges = check_edges(options, z.x, z.knots, z.coefficients, z.scale, z.base_weight)
        check_tensor("pivot", z.pivot, edges, z.knots.dtype, z.x.device)
        if options.derivative:
            raise ValueError("edge_sums takes no derivative")
        return z.coefficients

    def output_layout(self, options: EdgeOptions, inputs: Tensors) -> Layout:
        pivot = EdgeSumInputs._make(inputs).pivot
        return Layout((3, *pivot.shape), pivot.dtype)

    def reference(self, options: EdgeOptions, inputs: Tensors) -> Tensor:
        return reference_sums.forward(options, *EdgeSumInputs._make(inputs))

    def multiply_adds(self, options: EdgeOptions, inputs: Tensors) -> int:
        z = EdgeSumInputs._make(inputs)
        return edge_multiply_adds(options, z.x.numel(), z.coefficients, z.base_weight)

    def jvp(self, call: Call[EdgeOptions], inputs: Tensors, directions: Tensors) -> Tensor:
        """In plain torch: only second and forward-mode derivatives of the statistics come here."""
        moved = tuple(direction is not None for direction in directions)
        by_input = [direction for direction in directions if direction is not None]
        reference = partial(reference_sums.forward, call.options)

        def paired(grad: Tensor) -> Tensor:  # linear in grad, with the result as its gradient
            with torch.enable_grad():
                found = [g for g in vjp(reference, inputs, moved, grad) if g is not None]
                return torch.stack(
                    [(g * d).sum() for g, d in zip(found, by_input, strict=True)]
                ).sum()

        pivot = EdgeSumInputs._make(inputs).pivot
        zeros = pivot.new_zeros(3, *pivot.shape)
        (found,) = vjp(paired, [zeros], (True,), by_input[0].new_ones(()))
        assert found is not None
        return found


edge_sums = EdgeSumsOp()
