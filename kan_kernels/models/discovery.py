"""`discover`: the whole path from data to a formula."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from kan_kernels.data.datasets import Data
from kan_kernels.data.sampling import seed_or_random
from kan_kernels.data.tables import Table
from kan_kernels.layers.library import FunctionLike
from kan_kernels.models.kan import KAN

if TYPE_CHECKING:
    from sympy import Expr

    from kan_kernels.symbolic.search.results import Discoveries, Discovery


def discover(
    x: Data,
    y: Table | None = None,
    seed: int | None = None,
    *,
    sigma: Table | float | None = None,
    time_limit: float = 20.0,
    var: Sequence["str | Expr"] | None = None,
    lib: Iterable[FunctionLike] | None = None,
    progress: bool = True,
) -> "Discovery[KAN] | Discoveries[KAN]":
    """Search for a formula that gives y from the columns of x, and say how far to trust it.

    Args:
        x: `(rows, columns)` inputs with at least five rows, or a dictionary as from
            `create_dataset`.
        y: `(rows,)` labels, or `(rows, outputs)` for one formula for each output.
        seed: the same seed gives the same result, unless the time runs out first.
        sigma: the labels' error bars, as standard deviations: one number, `(rows,)`, or y's shape.
            Without them, the search tells additive from proportional noise itself.
        time_limit: in seconds, for each output. The search ends sooner once it is sure.
        var: names or symbols for the columns; by default a data frame's, or `x_1` to `x_n`.
        lib: the functions to use, beside arithmetic and powers; by default the whole library.
        progress: whether to show a progress bar and print the outcome.

    Returns:
        A `Discovery`, with `formula`, `status`, `constants`, `rivals`, `model` and `message`. With
        several outputs, a tuple of them, whose attributes are lists.

    Example:
        >>> x = np.random.default_rng(0).uniform(1, 5, (50, 2))
        >>> found = kk.discover(x, 3 * x[:, 0] / x[:, 1] ** 2, var=["q", "r"], progress=False)
        >>> found.formula, found.status
        (3*q/r**2, 'exact')
    """
    from kan_kernels.symbolic.search import discovery  # loads SymPy

    seed = seed_or_random(seed)
    make = functools.partial(KAN, seed=seed, device="cpu", dtype=torch.float64)
    table = discovery.read_table(x, y, sigma, seed)
    return discovery.discover(make, table, time_limit, var, lib, progress)
