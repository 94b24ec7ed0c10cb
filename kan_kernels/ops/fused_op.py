"""What makes a pair of kernels behave like a native torch operator.

For `y = F(z)`, a back end gives F and the backward kernel `B(g, z) = J(z)ᵀ g`. An op adds two
formulas, written with differentiable calls: `tangent(z, ż) = J(z) ż`, and `curvature(g, z, ż)`,
the gradient of `g · J(z) ż` by z. A Hessian is symmetric, so these close both modes:

    F in reverse: B            F forward: tangent
    B in reverse: tangent for g, curvature for z
    B forward:    B(ġ, z) + curvature
"""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from kan_kernels.backends.choice import kernels
from kan_kernels.backends.tracing import is_plain_eager, is_transformed
from kan_kernels.ops import autograd, library
from kan_kernels.ops.call import Call, Needs, Tensors
from kan_kernels.ops.pull_back import pull_back


class FusedOp:
    """Subclass it, and make one instance: that registers `torch.ops.kan_kernels.<name>`."""

    name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]  # optional ones end in "?"
    options_type: ClassVar[Callable[..., Any]]
    reference: ClassVar[Callable[..., Tensor]]
    row_inputs: ClassVar[int] = 1  # so many leading inputs have one row per sample
    sums_rows: ClassVar[bool] = False  # whether the output sums over samples instead of having rows
    keeps_output: ClassVar[bool] = False  # whether backward kernels take y after the inputs

    def __init__(self) -> None:
        self.forward_op, self.backward_op = library.register(self)

    def empty_output(self, options: Any, *inputs: Any) -> Tensor:
        """An uninitialised tensor of the output's shape and dtype."""
        raise NotImplementedError

    def tangent(self, call: Call, inputs: Tensors, directions: Tensors) -> Tensor:
        """`J(z) ż`. A direction of None is zero; at least one is not None."""
        raise NotImplementedError

    def curvature(
        self, call: Call, needs: Needs, grad: Tensor, inputs: Tensors, directions: Tensors
    ) -> Tensors:
        """The gradient of `grad · J(z) ż` by each needed input; None stands for zero."""
        return pull_back(lambda *moved: self.tangent(call, moved, directions), inputs, needs, grad)

    def run_forward(self, backend: str, options: Any, inputs: Tensors) -> Tensor:
        return kernels(backend, self.name).forward(options, *inputs)

    def run_backward(self, call: Call, needs: Needs, grad: Tensor, saved: Tensors) -> Tensors:
        return kernels(call.backend, self.name).backward(call.options, needs, grad, *saved)

    def __call__(self, backend: str, options: Any, *inputs: Tensor | None) -> Tensor:
        """F, by the cheapest route that whatever surrounds the call can follow."""
        if backend == "reference":
            return type(self).reference(options, *inputs)
        if not is_compiling():
            if is_transformed():
                return autograd.TransformedForward.apply(*inputs, Call(self, backend, options))
            if is_plain_eager(inputs):
                if not is_grad_enabled():
                    return self.run_forward(backend, options, inputs)
                return autograd.apply_eager_forward(*inputs, Call(self, backend, options))
        return self.forward_op(*inputs, list(options), backend)

    def gradients(self, call: Call, needs: Needs, grad: Tensor, saved: Tensors) -> Tensors:
        """B, likewise. `saved` holds the inputs, then the output if the op keeps it."""
        if not is_compiling():
            if is_transformed():
                return autograd.TransformedBackward.apply(grad, *saved, call.asking(needs))
            if is_plain_eager((grad, *saved)):
                if not is_grad_enabled():
                    return self.run_backward(call, needs, grad, saved)
                return autograd.apply_eager_backward(grad, *saved, call.asking(needs))
        return library.dispatch_backward(call.asking(needs), grad, saved)
