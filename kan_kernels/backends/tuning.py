"""Picks back ends by timing them, for `autotune`."""

import math
import time

import torch

from kan_kernels.backends.interface import KernelCall
from kan_kernels.backends.registry import kernels

_ROUNDS = 5  # the least of so many times is little disturbed by other work
_HOPELESS = 3  # times the leader's time, beyond which noise is no explanation

winners: dict[tuple[object, ...], str] = {}


def size_class(call: KernelCall) -> tuple[object, ...]:
    """The calls that share a winner: the same layer, and batches within a factor of two."""
    batch, *row = call.x.shape
    return *call.signature(), call.weights.shape, *row, (batch - 1).bit_length()


def tune(call: KernelCall, candidates: list[str]) -> str:
    """Time the candidates in turns, and record and return the fastest."""
    best = dict.fromkeys(candidates, math.inf)
    for turn in range(_ROUNDS):
        if len(best) == 1:
            break
        best = {name: min(least, _seconds(name, call)) for name, least in best.items()}
        if turn:  # the first turn pays for compiling and allocating
            limit = _HOPELESS * min(best.values())
            best = {name: least for name, least in best.items() if least <= limit}
    winners[size_class(call)] = winner = min(best, key=best.__getitem__)
    return winner


def _seconds(name: str, call: KernelCall) -> float:
    def now() -> float:
        if not call.x.is_cpu:
            torch.accelerator.synchronize(call.x.device)
        return time.perf_counter()

    start = now()
    call.run(kernels(name, call.op))
    return now() - start
