"""The back ends by name."""

import functools
import importlib

from torch import Tensor

from kan_kernels.backends import cpu, cuda, dense, reference, triton
from kan_kernels.backends.interface import Kernels, Options

BACKENDS = {"reference": reference, "dense": dense, "cpu": cpu, "triton": triton, "cuda": cuda}


def refusal(name: str, op: str, x: Tensor, weights: Tensor, options: Options = ()) -> str | None:
    """Why that back end cannot serve such a call, if it cannot."""
    backend = BACKENDS[name]
    return backend.ABSENCE or backend.decline(op, x, weights, options)


@functools.cache
def kernels(name: str, op: str) -> Kernels:
    """Import on first use: Triton alone takes longer to load than the rest of the package."""
    return importlib.import_module(f"kan_kernels.backends.{name}.{op}")
