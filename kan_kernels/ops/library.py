"""The dispatcher's operators for an op: what `torch.compile`, `torch.export` and tracers record.

Their schemas are a saved format, since exported programs hold calls of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.interface import Tensors
from kan_kernels.ops.interface import AnyCall, AnyOp, Call
from kan_kernels.ops.reverse import (
    Context,
    reverse_backward,
    reverse_forward,
    save_backward,
    save_forward,
)

_library = torch.library.Library("kan_kernels", "FRAGMENT")


def register(op: AnyOp) -> tuple[Callable[..., Tensor], Callable[..., Tensors]]:
    """Define the operators `<name>` and `<name>_backward`, and return them."""
    inputs = ", ".join(
        f"Tensor? {name[:-1]}" if name.endswith("?") else f"Tensor {name}" for name in op.inputs
    )
    _define_forward(op, inputs)
    _define_backward(op, inputs)
    namespace = torch.ops.kan_kernels
    return getattr(namespace, op.name).default, getattr(namespace, f"{op.name}_backward").default


def _define_forward(op: AnyOp, input_schema: str) -> None:
    def unpack(arguments: Sequence[Any]) -> tuple[AnyCall, Tensors]:
        *inputs, options, backend = arguments
        return Call(op, backend, op.make_options(options)), inputs

    def run(*arguments: object) -> Tensor:
        call, inputs = unpack(arguments)
        return op.run_forward(call.backend, call.options, inputs)

    def fake(*arguments: object) -> Tensor:
        call, inputs = unpack(arguments)
        weights = op.check(call.options, inputs)
        shape, dtype = op.output_layout(call.options, inputs)
        return weights.new_empty(shape, dtype=dtype)

    def setup_context(ctx: Context, inputs: Sequence[object], output: Tensor) -> None:
        save_forward(ctx, *unpack(inputs), output)

    def backward(ctx: Context, grad: Tensor) -> Tensors:
        return (*reverse_forward(ctx, grad), None, None)

    schema = f"({input_schema}, int[] options, str backend) -> Tensor"
    _define(op.name, schema, run, fake, setup_context, backward)


def _define_backward(op: AnyOp, input_schema: str) -> None:
    def unpack(arguments: Sequence[Any]) -> tuple[AnyCall, Tensor, Tensors]:
        grad, *saved, options, backend, needs = arguments
        return Call(op, backend, op.make_options(options), tuple(needs)), grad, saved

    def run(*arguments: object) -> Tensors:
        call, grad, saved = unpack(arguments)
        return tuple(op.run_backward(call, call.needs, grad, saved))

    def fake(*arguments: object) -> Tensors:
        call, grad, saved = unpack(arguments)
        op.check_backward(call.options, call.needs, grad, saved)
        return tuple(
            value.new_empty(value.shape) if needed and value is not None else None
            for needed, value in zip(call.needs, saved, strict=False)
        )

    def setup_context(ctx: Context, inputs: Sequence[object], output: Tensors) -> None:
        call, grad, saved = unpack(inputs)
        save_backward(ctx, call, (grad, *saved))

    def backward(ctx: Context, *directions: Tensor | None) -> Tensors:
        return (*reverse_backward(ctx, directions), None, None, None)

    saved = f"{input_schema}, Tensor output" if op.keeps_output else input_schema
    outputs = ", ".join(["Tensor"] * len(op.inputs))
    schema = f"(Tensor grad, {saved}, int[] options, str backend, bool[] needs) -> ({outputs})"
    _define(f"{op.name}_backward", schema, run, fake, setup_context, backward)


def _define(
    name: str,
    schema: str,
    run: Callable[..., object],
    fake: Callable[..., object],
    setup_context: Callable[..., None],
    backward: Callable[..., Tensors],
) -> None:
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    qualified = f"kan_kernels::{name}"
    torch.library.register_fake(qualified, fake, lib=_library)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context, lib=_library)
