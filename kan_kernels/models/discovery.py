"""`discover`: the whole path from data to a formula."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from kan_kernels.data.sampling import seed_or_random
from kan_kernels.layers.library import FunctionLike
from kan_kernels.models.kan import KAN

if TYPE_CHECKING:
    from kan_kernels.symbolic.search.discovery import Discovery


def discover(
    x: Any,
    y: Any = None,
    seed: int | None = None,
    *,
    time_limit: float = 20.0,
    var: Sequence[Any] | None = None,
    lib: Iterable[FunctionLike] | None = None,
    progress: bool = True,
) -> "Discovery[KAN]":
    """Search for a formula that gives y from the columns of x.

    The result has `formula` (SymPy, or None if none fits), `rmse`, `model` and `candidates`.

    Args:
        x: `(rows, columns)` inputs, or a dictionary as from `create_dataset`.
        seed: the same seed gives the same result, unless the time runs out first.
        time_limit: in seconds. The search ends sooner once a formula leaves only noise.
        var: names or symbols for the columns; by default a data frame's, or `x_1` to `x_n`.
        lib: the functions to use, beside arithmetic and powers; by default the whole library.
    """
    from kan_kernels.symbolic.search import discovery  # loads SymPy

    seed = seed_or_random(seed)
    make = functools.partial(KAN, seed=seed, device="cpu", dtype=torch.float64)
    return discovery.discover(make, x, y, seed, time_limit, var, lib, progress)
