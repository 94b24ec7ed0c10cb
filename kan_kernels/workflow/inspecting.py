"""Choose the rows that a model is judged on, and read an edge's values there."""

import numpy as np
from numpy.typing import NDArray

from kan_kernels.data.datasets import Data
from kan_kernels.data.sampling import bounded_rows
from kan_kernels.layers.stack import KANStack, Sample
from kan_kernels.workflow.data import points_for


def get_act(stack: KANStack, x: Data | None = None) -> None:
    """Keep a sample of x, for plots, pruning and formulas to use in place of the one from `fit`.

    Args:
        x: `(rows, in)` points, or a dictionary as from `create_dataset`. The rows that `fit` was
            given keep their labels; other rows have none.

    Example:
        >>> model = kk.KAN([1, 1])
        >>> model.get_act([[2.0], [5.0]])
        >>> model.get_range(0, 0, 0, verbose=False)[:2]
        (2.0, 5.0)
    """
    points, old = points_for(stack, x).detach(), stack.sample
    points = points[bounded_rows(points)]
    if old is None or not old.x.to(points).equal(points):
        stack.sample = Sample(points, None, old is not None and old.classes)


def get_fun(
    stack: KANStack,
    l: int,  # noqa: E741
    i: int,
    j: int,
    x: Data | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """An edge's inputs in increasing order, and its values there, as two `(rows,)` arrays.

    Args:
        l, i, j: the edge. `plot_edge` draws it.
        x: `(rows, in)` points; by default those that `fit` or `get_act` kept.

    Example:
        >>> kk.KAN([2, 1]).get_fun(0, 1, 0, x=[[0.0, 0.5], [0.0, -1.0]])[0]
        array([-1. ,  0.5])
    """
    block = stack.block_with(l, i, j)
    inputs = stack.activations(points_for(stack, x))[l][:, i].double().sort().values
    return inputs.numpy(force=True), block.edge_values(i, inputs)[:, j].numpy(force=True)


def get_range(
    stack: KANStack,
    l: int,  # noqa: E741
    i: int,
    j: int,
    verbose: bool = True,
    x: Data | None = None,
) -> tuple[float, float, float, float]:
    """The lowest and the highest input of an edge, and then its lowest and highest value.

    Args:
        l, i, j: the edge.
        verbose: whether to print them too.
        x: `(rows, in)` points; by default those that `fit` or `get_act` kept.

    Example:
        >>> kk.KAN([1, 1]).get_range(0, 0, 0, verbose=False, x=[[2.0], [5.0]])[:2]
        (2.0, 5.0)
    """
    inputs, values = get_fun(stack, l, i, j, x)
    ends = float(inputs[0]), float(inputs[-1]), float(values.min()), float(values.max())
    if verbose:
        print("x from {:.4g} to {:.4g}, y from {:.4g} to {:.4g}".format(*ends))
    return ends
