"""What makes a pair of kernels behave like a native torch operator."""

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from kan_kernels.backends import choice
from kan_kernels.backends.interface import KernelCall, Needs, Tensors
from kan_kernels.backends.tracing import is_plain_eager
from kan_kernels.compat import is_transformed
from kan_kernels.ops import autograd, flops, library
from kan_kernels.ops.checks import check_tensor
from kan_kernels.ops.interface import Call, Op, OptionsT
from kan_kernels.ops.vjp import vjp


class FusedOp(Op[OptionsT]):
    """Subclass it, and make one instance: that registers `torch.ops.kan_kernels.<name>`.

    A call takes one of three routes: straight to the kernel, through an autograd function, or
    through the dispatcher. All end in `run_forward` or `run_backward`, which check the arguments.
    """

    def __init__(self) -> None:
        self.forward_op, self.backward_op = library.register(self)
        flops.register(self)

    def hvp(
        self, call: Call[OptionsT], needs: Needs, grad: Tensor, inputs: Tensors, directions: Tensors
    ) -> Tensors:
        return vjp(lambda *moved: self.jvp(call, moved, directions), inputs, needs, grad)

    def check_backward(
        self, options: OptionsT, needs: Needs, grad: Tensor, saved: Tensors
    ) -> Tensor:
        inputs = saved[: len(self.inputs)]
        weights = self.check(options, inputs)
        shape, dtype = self.output_layout(options, inputs)
        check_tensor("the output's gradient", grad, shape, dtype, weights.device)
        if self.keeps_output:
            check_tensor("the output", saved[-1], shape, dtype, weights.device)  # type: ignore[arg-type]
        for name, needed, value in zip(self.inputs, needs, inputs, strict=True):
            if needed and value is None:
                raise ValueError(f"{name[:-1]} is None, so it has no gradient")
            if needed and name == "knots":
                raise RuntimeError('only the "reference" back end differentiates by the knots')
        return weights

    def run_forward(self, backend: str, options: OptionsT, inputs: Tensors) -> Tensor:
        weights = self.check(options, inputs)
        call = KernelCall(self.name, options, inputs[0], weights, inputs)  # type: ignore[arg-type]
        return choice.kernels_for(backend, call).forward(options, *inputs)

    def run_backward(
        self, call: Call[OptionsT], needs: Needs, grad: Tensor, saved: Tensors
    ) -> Tensors:
        weights = self.check_backward(call.options, needs, grad, saved)
        needs = self.make_needs(needs)
        kernel_call = KernelCall(self.name, call.options, saved[0], weights, saved, needs, grad)  # type: ignore[arg-type]
        return kernel_call.backward(choice.kernels_for(call.backend, kernel_call))

    def __call__(self, backend: str, options: OptionsT, *inputs: Tensor | None) -> Tensor:
        if backend == "reference":
            self.check(options, inputs)
            return self.reference(options, inputs)
        if not is_compiling():
            if is_transformed():
                return autograd.TransformedForward.apply(*inputs, Call(self, backend, options))
            if is_plain_eager(inputs):
                if not is_grad_enabled():
                    return self.run_forward(backend, options, inputs)
                return autograd.Forward.apply(*inputs, Call(self, backend, options))
        return self.forward_op(*inputs, list(options), backend)

    def gradients(
        self, call: Call[OptionsT], needs: Needs, grad: Tensor, saved: Tensors
    ) -> Tensors:
        if not is_compiling():
            if is_transformed():
                return autograd.TransformedBackward.apply(grad, *saved, call.asking(needs))
            if is_plain_eager((grad, *saved)):
                if not is_grad_enabled():
                    return self.run_backward(call, needs, grad, saved)
                return autograd.Backward.apply(grad, *saved, call.asking(needs))
        return call.asking(needs).dispatch_backward(grad, saved)
