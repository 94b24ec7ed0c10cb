"""The dense basis, differentiated any number of times: `(batch, in) -> (batch, in, basis)`."""

from torch import Tensor

from kan_kernels.backends.interface import BasisFields, BasisInputs, Needs, Tensors
from kan_kernels.backends.reference import basis as reference_basis
from kan_kernels.bases.options import EdgeOptions, compute_dtype
from kan_kernels.ops.checks import check_basis, check_float, check_rows, check_tensor
from kan_kernels.ops.fused_op import FusedOp
from kan_kernels.ops.interface import Call, Layout


class BasisOp(FusedOp[EdgeOptions]):
    name = "basis"
    inputs = ("x", "knots")
    make_options = EdgeOptions._make
    make_needs = BasisFields._make

    def check(self, options: EdgeOptions, inputs: Tensors) -> Tensor:
        x, knots = BasisInputs._make(inputs)
        in_features, _ = check_basis(options, knots)
        check_float("x", x)
        check_rows(x, in_features, x.dtype, knots.device)
        check_tensor("knots", knots, knots.shape, compute_dtype(x.dtype), x.device)
        return knots

    def output_layout(self, options: EdgeOptions, inputs: Tensors) -> Layout:
        x, knots = BasisInputs._make(inputs)
        return Layout((*x.shape, options.basis_count(knots.shape[1])), x.dtype)

    def reference(self, options: EdgeOptions, inputs: Tensors) -> Tensor:
        return reference_basis.forward(options, *BasisInputs._make(inputs))

    def multiply_adds(self, options: EdgeOptions, inputs: Tensors) -> int:
        return 0  # as for torch's own pointwise operators

    def jvp(self, call: Call[EdgeOptions], inputs: Tensors, directions: Tensors) -> Tensor:
        dx = BasisInputs._make(directions).x
        return dx.unsqueeze(-1) * self(call.backend, call.options.differentiated(), *inputs)

    def hvp(
        self,
        call: Call[EdgeOptions],
        needs: Needs,
        grad: Tensor,
        inputs: Tensors,
        directions: Tensors,
    ) -> Tensors:
        higher = Call(self, call.backend, call.options.differentiated())
        by_x, _ = self.gradients(higher, needs, grad, inputs)
        assert by_x is not None
        return BasisInputs._make(directions).x * by_x, None


basis = BasisOp()
