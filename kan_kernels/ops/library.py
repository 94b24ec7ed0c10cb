"""The dispatcher ops of a `FusedOp`: what `torch.compile`, `torch.export` and tracers record."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kan_kernels.backends.tracing import only_kernel_remains
from kan_kernels.ops.call import Call, Tensors
from kan_kernels.ops.reverse import (
    reverse_backward,
    reverse_forward,
    save_backward,
    save_forward,
)

if TYPE_CHECKING:
    from kan_kernels.ops.fused_op import FusedOp

_library = torch.library.Library("kan_kernels", "FRAGMENT")


def register(op: "FusedOp") -> tuple[Any, Any]:
    """Define `<name>` and `<name>_backward`, and return them."""
    inputs = ", ".join(
        f"Tensor? {name[:-1]}" if name.endswith("?") else f"Tensor {name}" for name in op.inputs
    )
    return _register_forward(op, inputs), _register_backward(op, inputs)


def dispatch_backward(call: Call, grad: Tensor, saved: Tensors) -> Tensors:
    return call.op.backward_op(grad, *saved, list(call.options), call.backend, list(call.needs))


def _describe(op: "FusedOp", options: list[int], backend: str, needs: Any = ()) -> Call:
    return Call(op, backend, type(op).options_type(*options), tuple(needs))


def _register_forward(op: "FusedOp", inputs: str) -> Any:
    def run(*arguments: Any) -> Tensor:
        return op.run_forward(arguments[-1], type(op).options_type(*arguments[-2]), arguments[:-2])

    def fake(*arguments: Any) -> Tensor:
        return op.empty_output(_describe(op, *arguments[-2:]).options, *arguments[:-2])

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        save_forward(ctx, _describe(op, *inputs[-2:]), inputs[:-2], output)

    def backward(ctx: Any, grad: Tensor) -> Any:
        return (*reverse_forward(ctx, grad), None, None)

    signature = f"({inputs}, int[] options, str backend) -> Tensor"
    return _define(op.name, signature, run, fake, setup_context, backward)


def _register_backward(op: "FusedOp", inputs: str) -> Any:
    def run(grad: Tensor, *arguments: Any) -> Tensors:
        call = _describe(op, *arguments[-3:])
        return tuple(op.run_backward(call, call.needs, grad, arguments[:-3]))

    def fake(grad: Tensor, *arguments: Any) -> Tensors:
        return tuple(
            value.new_empty(value.shape) if needed else None
            for needed, value in zip(arguments[-1], arguments, strict=False)
        )

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save_backward(ctx, _describe(op, *inputs[-3:]), inputs[:-3])

    def backward(ctx: Any, *directions: Tensor | None) -> Any:
        return (*reverse_backward(ctx, directions), None, None, None)

    saved = f"{inputs}, Tensor output" if op.keeps_output else inputs
    outputs = ", ".join(["Tensor"] * len(op.inputs))
    signature = f"(Tensor grad, {saved}, int[] options, str backend, bool[] needs) -> ({outputs})"
    return _define(f"{op.name}_backward", signature, run, fake, setup_context, backward)


def _define(
    name: str, signature: str, run: Any, fake: Any, setup_context: Any, backward: Any
) -> Any:
    _library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    qualified = f"kan_kernels::{name}"
    torch.library.register_fake(qualified, fake, lib=_library)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context, lib=_library)
    for key in ("AutogradCPU", "AutogradCUDA"):
        general = torch.library.get_kernel(qualified, key)
        _library.impl(name, partial(_past_autograd, run, general), key, with_keyset=True)
    return getattr(torch.ops.kan_kernels, name).default


def _past_autograd(run: Any, general: Any, keys: Any, *arguments: Any) -> Any:
    """Compiled graphs come here with nothing to record. A second dispatch would double the cost."""
    if torch.is_grad_enabled() or not only_kernel_remains(keys.raw_repr()):
        return general.call_boxed(keys, *arguments)
    return run(*arguments)
