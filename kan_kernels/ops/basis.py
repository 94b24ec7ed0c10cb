"""The dense basis, differentiated any number of times: `(batch, in) -> (batch, in, basis)`."""

from typing import Any

from torch import Tensor

from kan_kernels.backends.reference import basis as reference_basis
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.ops.call import Call, Needs, Tensors
from kan_kernels.ops.fused_op import FusedOp


class _Basis(FusedOp):
    name = "basis"
    inputs = ("x", "knots")
    options_type = EdgeOptions
    reference = reference_basis.forward

    def empty_output(self, options: EdgeOptions, *inputs: Any) -> Tensor:
        x, knots = inputs
        return x.new_empty(*x.shape, options.basis_count(knots.shape[1]))

    def tangent(self, call: Call, inputs: Tensors, directions: Any) -> Tensor:
        dx: Tensor = directions[0]
        return dx.unsqueeze(-1) * self(call.backend, call.options.differentiated(), *inputs)

    def curvature(
        self, call: Call, needs: Needs, grad: Tensor, inputs: Tensors, directions: Any
    ) -> Tensors:
        higher = Call(self, call.backend, call.options.differentiated())
        return directions[0] * self.gradients(higher, needs, grad, inputs)[0], None


basis = _Basis()
