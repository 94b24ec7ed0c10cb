"""The arguments of each op's kernels, by name, and one call of a kernel."""

from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor
from typing_extensions import NamedTuple  # typing's own can be generic only from Python 3.11

T = TypeVar("T")
Tensors = Sequence[Tensor | None]
Needs = tuple[bool, ...]  # for each input, whether its gradient is wanted
Options = tuple[int, ...]  # one of the named tuples in bases/options.py


class EdgeInputs(NamedTuple):
    x: Tensor  # (batch, in), in the weights' dtype, or in float32 under autocast
    factor: Tensor | None  # like x; only a differentiated layer has one
    knots: Tensor  # (in, knots), in the dtype that the kernels compute in
    coefficients: Tensor  # (in, basis, out)
    scale: Tensor | None  # (in, out)
    base_weight: Tensor | None  # (in, out)
    bias: Tensor | None  # (out,)


class Scaling(NamedTuple):
    """What a block puts around its layer: `offset + gain · edges((x - shift) / divisor)`."""

    shift: Tensor | None  # (in,), or None if x is normalised already
    divisor: Tensor | None  # (in,); None if the shift is
    mask: Tensor  # (in, out), true for the edges that count
    gain: Tensor  # (out,)
    offset: Tensor  # (out,)


class Norm(NamedTuple):
    """A LayerNorm over a layer's inputs."""

    weight: Tensor
    bias: Tensor
    epsilon: float


class BasisInputs(NamedTuple):
    x: Tensor
    knots: Tensor


class EdgeSumInputs(NamedTuple):
    x: Tensor
    knots: Tensor
    coefficients: Tensor
    scale: Tensor | None
    base_weight: Tensor | None
    pivot: Tensor  # (in, out), in the knots' dtype


class RbfInputs(NamedTuple):
    x: Tensor  # (batch, in)
    centres: Tensor  # (out, in)
    log_sigmas: Tensor  # (out,) or (out, in)


# Each of the next holds one thing for every input of an op: a need, a gradient or a direction.


class EdgeFields(NamedTuple, Generic[T]):
    x: T
    factor: T
    knots: T
    coefficients: T
    scale: T
    base_weight: T
    bias: T


class BasisFields(NamedTuple, Generic[T]):
    x: T
    knots: T


class EdgeSumFields(NamedTuple, Generic[T]):
    x: T
    knots: T
    coefficients: T
    scale: T
    base_weight: T
    pivot: T


class RbfFields(NamedTuple, Generic[T]):
    x: T
    centres: T
    log_sigmas: T


NO_EDGE_NEEDS = EdgeFields[bool]._make([False] * len(EdgeFields._fields))
NO_EDGE_GRADIENTS = EdgeFields[Tensor | None]._make([None] * len(EdgeFields._fields))


class Kernels(Protocol):
    """A back end's module for one op."""

    def forward(self, options: Options, *inputs: Tensor | torch.dtype | None) -> Tensor: ...

    def backward(
        self, options: Options, needs: Needs, grad: Tensor, *saved: Tensor | None
    ) -> Tensors: ...


class KernelCall(NamedTuple):
    """One call of a forward kernel or, if it has a `grad`, of a backward one."""

    op: str
    options: Options
    x: Tensor
    weights: Tensor  # the main parameter, whose shape and dtype stand for the size of the layer
    inputs: Tensors  # all of them; for a backward kernel, then the output if the op keeps it
    needs: Needs = ()
    grad: Tensor | None = None
    dtype: torch.dtype | None = None  # of a dense basis, if it is not to have x's

    def forward(self, kernels: Kernels) -> Tensor:
        if self.dtype is None:
            return kernels.forward(self.options, *self.inputs)
        return kernels.forward(self.options, *self.inputs, self.dtype)

    def backward(self, kernels: Kernels) -> Tensors:
        assert self.grad is not None
        return kernels.backward(self.options, self.needs, self.grad, *self.inputs)

    def run(self, kernels: Kernels) -> Tensors:
        return [self.forward(kernels)] if self.grad is None else self.backward(kernels)

    def signature(self) -> tuple[object, ...]:
        """All that tells this call from another with the same sizes, but for the values."""
        dtypes = tuple(None if each is None else (each.dtype, each.dim()) for each in self.inputs)
        return self.op, self.options, self.needs, self.dtype, self.x.device, dtypes


def as_needed(gradients: Tensors, needs: Needs, inputs: Tensors) -> list[Tensor | None]:
    """Only the gradients that were asked for, each in its input's dtype."""
    return [
        (found if found.dtype is like.dtype else found.to(like.dtype))
        if needed and found is not None and like is not None
        else None
        for found, needed, like in zip(gradients, needs, inputs, strict=True)
    ]
