"""The one place that launches kernels."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from triton import JITFunction

ALIGNMENT = 16  # bytes; Triton compiles a kernel anew for a pointer that has less


class Launch:
    """A kernel with all its arguments but the tensors, which come first.

    Triton takes longer to work out which compiled kernel a call needs than to launch it. So only
    the first call asks, and later ones must pass aligned tensors of the same dtypes. They run on
    the current stream of the current device.
    """

    def __init__(
        self, kernel: "JITFunction", programs: int, *constants: object, **settings: int
    ) -> None:
        self._kernel, self._constants = kernel, constants
        self._settings = settings | {"enable_fp_fusion": True}  # no longer Triton 3.10's default
        self._grid = (programs, 1, 1)  # one axis, since the others end at 65535
        self._compiled: Callable[..., None] | None = None

    def __call__(self, *tensors: Tensor | None) -> None:
        if self._compiled is not None:
            self._compiled(*tensors, *self._constants)
        elif self._grid[0]:
            compiled = self._kernel[self._grid](*tensors, *self._constants, **self._settings)
            if compiled is not None:  # the interpreter compiles nothing
                self._compiled = compiled[self._grid]


def launch(
    kernel: "JITFunction",
    programs: int,
    tensors: list[Tensor | None],
    *constants: object,
    **settings: int,
) -> None:
    """Run a kernel once, on the current stream of the first tensor's device."""
    with torch.cuda.device_of(tensors[0]):
        Launch(kernel, programs, *constants, **settings)(*tensors)


def aligned(*tensors: Tensor | None) -> list[Tensor | None]:
    """The tensors, or copies of those that are not contiguous and aligned."""
    return [
        tensor
        if tensor is None or (tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT)
        else fresh_copy(tensor, tensor.dtype)
        for tensor in tensors
    ]


def fresh_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
