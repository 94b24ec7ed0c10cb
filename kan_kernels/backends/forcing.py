"""`use_backend` and `autotune`: what a thread has asked of the choice of back ends."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.compiler import is_compiling

from kan_kernels.backends.registry import BACKENDS
from kan_kernels.compat import next_node_number, running_node_number

_CHANGES_KEPT = 4096  # far more than one step makes, and a bound on the memory of a long run


class _Change(NamedTuple):
    node: int  # the number of the first autograd node that was made after it
    name: str | None


class _Settings(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.set_during: int | None = None  # the node in whose backward pass `name` was set
        self.changes: deque[_Change] = deque(maxlen=_CHANGES_KEPT)
        self.tunes = False


_thread = _Settings()


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run this thread's layers on one back end. A call that it cannot serve raises.

    Backward, and recomputation under activation checkpointing, stay on the back end of their
    forward pass. For recomputation on a GPU, call `backward` inside the block.

    Args:
        name: "reference", "dense", "cpu", "triton" or "cuda"; None is the automatic choice.

    Example:
        >>> with kk.use_backend("dense"):
        ...     y = kk.FusedKANLayer(3, 2)(torch.randn(5, 3))
    """
    if name is not None and name not in BACKENDS:
        raise ValueError(f"name must be None or one of {tuple(BACKENDS)}, got {name!r}")
    outer = _thread.name, _thread.set_during
    _set(name, running_node_number())
    try:
        # Autograd would run a GPU's backward pass on another thread, which knows of no block.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _set(*outer)


@contextmanager
def autotune() -> Iterator[None]:
    """Choose back ends by timing them on this machine, as `cudnn.benchmark` does.

    Inside the block, the first call of each size runs every back end that can serve it a few times.
    The winner then serves that size for the rest of the process, after the block too. Batch sizes
    are grouped by the next power of two. `use_backend` takes precedence.

    Example:
        >>> layer, x = kk.FusedKANLayer(8, 8), torch.randn(100, 8)
        >>> with kk.autotune():
        ...     layer(x).sum().backward()
    """
    outer, _thread.tunes = _thread.tunes, True
    try:
        yield
    finally:
        _thread.tunes = outer


def is_tuning() -> bool:
    return _thread.tunes


def forced_backend() -> str | None:
    """The back end that a layer which is called now must run on, if any."""
    if is_compiling() or not _thread.changes:
        return _thread.name
    node = running_node_number()
    if node is None or node == _thread.set_during:
        return _thread.name
    # A layer that is called during a backward pass is being recomputed, so it goes by the setting
    # under which the running node was made.
    return next((name for first, name in reversed(_thread.changes) if first <= node), None)


def _set(name: str | None, during: int | None) -> None:
    _thread.name, _thread.set_during = name, during
    changes, node = _thread.changes, next_node_number()
    if changes and changes[-1].node == node:  # no node was made under the last setting
        changes.pop()
    if not changes or changes[-1].name != name:
        changes.append(_Change(node, name))
