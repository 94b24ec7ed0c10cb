"""The one place that chooses a back end."""

import functools
import importlib
import warnings
from types import ModuleType

import torch
from torch import Tensor

from kan_kernels.backends import cpu, cuda, reference, triton
from kan_kernels.backends.forcing import forced_backend
from kan_kernels.backends.tracing import needs_plain_torch

BACKENDS = {"reference": reference, "cpu": cpu, "triton": triton, "cuda": cuda}


def choose(
    op: str, x: Tensor, weights: Tensor, knots: Tensor | None = None, obstacle: str | None = None
) -> str:
    """Name the back end for a call of `op` on `(batch, in)` rows.

    `weights` is the op's main parameter: its shape and dtype stand for the size of the job.
    `obstacle` is the caller's own reason, if it has one, why only the reference will do.
    """
    forced = forced_backend()
    if forced == "reference":
        return forced
    obstacle = obstacle or needs_plain_torch(knots)
    if forced is not None:
        reason = refusal(forced, op, x, weights) or obstacle
        if reason:
            raise RuntimeError(f"the {forced!r} back end cannot serve this call: {reason}")
        return forced
    if obstacle:
        return "reference"
    if x.is_cpu:
        if cpu.ABSENCE is None:
            return "cpu"
        if not torch.compiler.is_compiling():
            _warn_of_slow_cpu()
    elif x.is_cuda:
        for name in ("cuda", "triton") if cuda.beats_triton(op, x, weights) else ("triton", "cuda"):
            if refusal(name, op, x, weights) is None:
                return name
    return "reference"


def refusal(name: str, op: str, x: Tensor, weights: Tensor) -> str | None:
    backend = BACKENDS[name]
    return backend.ABSENCE or backend.decline(op, x, weights)


@functools.cache
def kernels(name: str, op: str) -> ModuleType:
    """Import on first use: Triton alone takes longer to load than the rest of the package."""
    return importlib.import_module(f"kan_kernels.backends.{name}.{op}")


@functools.cache
def _warn_of_slow_cpu() -> None:
    warnings.warn(
        f"kan_kernels runs CPU tensors on its slower plain-torch reference: {cpu.ABSENCE}.",
        stacklevel=2,
    )
