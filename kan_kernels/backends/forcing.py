"""`use_backend`, and which back end it forces right now."""

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.compiler import is_compiling

_next_node_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]

NAMES = ("reference", "cpu", "triton", "cuda")


@dataclass
class _Block:
    """One `with use_backend` block, and the autograd nodes that were made inside it."""

    name: str | None
    backward_pass: int  # the pass during which it was entered, or -1
    first_node: int
    end_node: float = math.inf


class _Open(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.block: _Block | None = None


_open = _Open()
_recent: deque[_Block] = deque(maxlen=4096)


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run this thread's layers on "reference", "cpu", "triton" or "cuda"; None is automatic.

    A call that the back end cannot serve raises. Backward, and recomputation under activation
    checkpointing, stay on the back end of their forward pass, after the block has ended too.
    """
    if name is not None and name not in NAMES:
        raise ValueError(f"name must be None or one of {NAMES}, got {name!r}")
    block = _Block(name, torch._C._current_graph_task_id(), _next_node_number())
    outer = _open.name, _open.block
    _open.name, _open.block = name, block
    _recent.append(block)
    try:
        yield
    finally:
        _open.name, _open.block = outer
        block.end_node = _next_node_number()
        if block.end_node == block.first_node and _recent[-1] is block:
            _recent.pop()  # it made no node, so nothing can be recomputed from it


def forced_backend() -> str | None:
    if is_compiling() or not _recent:
        return _open.name
    node = torch._C._current_autograd_node()
    block = _open.block
    if node is None or (block and block.backward_pass == torch._C._current_graph_task_id()):
        return _open.name
    # A forward call inside a backward pass is a recomputation: it belongs to the block that made
    # the node which asks for it.
    number = node._sequence_nr()
    for block in reversed(tuple(_recent)):
        if block.first_node <= number < block.end_node:
            return block.name
    return None
