"""The description of a call that travels with its tensors through autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from kan_kernels.ops.fused_op import FusedOp

Tensors = Sequence[Tensor | None]
Needs = tuple[bool, ...]  # per input: whether its gradient is wanted


@dataclass(slots=True)  # not a tuple, which torch.func would take apart
class Call:
    op: "FusedOp"
    backend: str
    options: Any  # the op's named tuple of integers
    needs: Needs = ()  # of a backward call

    def asking(self, needs: Needs) -> "Call":
        return Call(self.op, self.backend, self.options, needs)


def add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    """Sum two terms, where None stands for zero."""
    if left is None or right is None:
        return right if left is None else left
    return left + right
