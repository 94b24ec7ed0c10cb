"""What an op is, for the code that differentiates, batches and registers any of them.

For `y = F(z)`, a back end gives a forward kernel F and a backward kernel `B(g, z) = J(z)ᵀ g`. An op
adds two formulas, written with differentiable calls: `jvp(z, ż) = J(z) ż`, and `hvp(g, z, ż)`, the
gradient of `g · J(z) ż` by z. A Hessian is symmetric, so these give every order in both modes:

    F in reverse mode: B                      F in forward mode: jvp
    B in reverse mode: jvp for g, hvp for z   B in forward mode: B(ġ, z) + hvp
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from kan_kernels.backends.interface import Needs, Options, Tensors

OptionsT = TypeVar("OptionsT", bound=Options)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Op(ABC, Generic[OptionsT]):
    """A pair of kernels and its derivative rules. In `inputs` and `directions`, None is zero."""

    name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]  # the optional ones end in "?"
    make_options: Callable[[Iterable[int]], OptionsT]
    make_needs: Callable[[Iterable[bool]], Needs]  # gives them the inputs' names
    row_inputs: ClassVar[int] = 1  # so many leading inputs have one row per sample
    sums_rows: ClassVar[bool] = False  # whether the output sums over samples instead of having rows
    keeps_output: ClassVar[bool] = False  # whether backward kernels take y after the inputs

    forward_op: Callable[..., Tensor]  # the two operators in `torch.ops.kan_kernels`
    backward_op: Callable[..., Tensors]

    @abstractmethod
    def check(self, options: OptionsT, inputs: Tensors) -> Tensor:
        """Raise unless a kernel can take these arguments, and return the main parameter."""

    @abstractmethod
    def output_layout(self, options: OptionsT, inputs: Tensors) -> Layout: ...

    @abstractmethod
    def reference(self, options: OptionsT, inputs: Tensors) -> Tensor:
        """The definition in plain torch."""

    @abstractmethod
    def multiply_adds(self, options: OptionsT, inputs: Tensors) -> int:
        """How many the forward kernel's products take."""

    @abstractmethod
    def jvp(self, call: "Call[OptionsT]", inputs: Tensors, directions: Tensors) -> Tensor:
        """`J(z) ż`. At least one direction is not None."""

    @abstractmethod
    def hvp(
        self,
        call: "Call[OptionsT]",
        needs: Needs,
        grad: Tensor,
        inputs: Tensors,
        directions: Tensors,
    ) -> Tensors:
        """The gradient of `grad · J(z) ż` by each needed input."""

    def sample_gradients(
        self, call: "Call[OptionsT]", samples: int, grad: Tensor, saved: Tensors
    ) -> Tensors | None:
        """Each needed weight's gradient for each of so many equal runs of rows, along a new axis.

        The other inputs get None. The result is None if one kernel call for each run is better.
        """
        return None

    @abstractmethod
    def run_forward(self, backend: str, options: OptionsT, inputs: Tensors) -> Tensor:
        """Check the arguments and run the forward kernel, unseen by autograd."""

    @abstractmethod
    def run_backward(
        self, call: "Call[OptionsT]", needs: Needs, grad: Tensor, saved: Tensors
    ) -> Tensors:
        """Check the arguments and run the backward kernel, unseen by autograd.

        `saved` holds the inputs, then the output if the op keeps it.
        """

    @abstractmethod
    def check_backward(
        self, options: OptionsT, needs: Needs, grad: Tensor, saved: Tensors
    ) -> Tensor:
        """As `check`, for the backward kernel."""

    @abstractmethod
    def __call__(self, backend: str, options: OptionsT, *inputs: Tensor | None) -> Tensor:
        """Run the forward kernel, by the cheapest route that autograd and tracers can follow."""

    @abstractmethod
    def gradients(
        self, call: "Call[OptionsT]", needs: Needs, grad: Tensor, saved: Tensors
    ) -> Tensors:
        """Run the backward kernel, by the cheapest route that autograd and tracers can follow."""


@dataclass(slots=True)  # not a tuple, which torch.func would take apart
class Call(Generic[OptionsT]):
    """The description of a call, which travels with its tensors through autograd."""

    op: Op[OptionsT]
    backend: str  # as requested: see backends/choice.py
    options: OptionsT
    needs: Needs = ()  # of a backward call

    def asking(self, needs: Needs) -> "Call[OptionsT]":
        return Call(self.op, self.backend, self.options, needs)

    def dispatch_backward(self, grad: Tensor, saved: Tensors) -> Tensors:
        return self.op.backward_op(grad, *saved, list(self.options), self.backend, list(self.needs))


AnyOp = Op[Any]
AnyCall = Call[Any]


def add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    """Sum two terms, where None stands for zero."""
    if left is None or right is None:
        return right if left is None else left
    return left + right
