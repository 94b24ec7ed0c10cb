"""What the kernels need to know of a GPU, and the one place that launches them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Card(NamedTuple):
    multiprocessors: int
    generation: int  # the major compute capability


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":  # the interpreter: few programs, but enough to split a batch
        return Card(2, 9)
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.major)


def launch(kernel: Any, programs: int, *arguments: Any, **settings: Any) -> None:
    """Run on the current stream of the first argument's device.

    The grid has one axis, since the others end at 65535.
    """
    if programs:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*arguments, **settings)


def contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def fresh_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
