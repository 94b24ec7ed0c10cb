"""Look inside a model: an edge's values on chosen rows, and the shape of the loss."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kan_kernels.data.datasets import Data
from kan_kernels.data.sampling import bounded_rows
from kan_kernels.functional.derivatives import batch_hessian, batch_jacobian
from kan_kernels.layers.stack import KANStack, Sample
from kan_kernels.workflow.data import points_for

_MOST_HESSIAN_WEIGHTS = 10_000  # it takes a backward pass for each, and then 0.8 GB in float64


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


def get_derivative(
    model: nn.Module, inputs: Tensor, labels: Tensor, derivative: str = "hessian"
) -> Tensor:
    """The derivatives of the mean squared error by a module's n parameters, frozen ones too.

    The Hessian's eigenvalues show how many directions the data determines.

    Args:
        model: any module. Its parameters count in the order of `parameters()`.
        inputs, labels: `(rows, in)` points, and their `(rows, out)` or `(rows,)` labels.
        derivative: "hessian" gives `(1, n, n)`, for n up to 10,000. "jacobian" gives `(1, n)`.

    Example:
        >>> kk.get_derivative(nn.Linear(1, 1), torch.tensor([[3.0]]), torch.zeros(1)).tolist()
        [[[18.0, 6.0], [6.0, 2.0]]]
    """
    if derivative not in ("hessian", "jacobian"):
        raise ValueError(f'derivative must be "hessian" or "jacobian", got {derivative!r}')
    weights = dict(model.named_parameters())
    sizes = [weight.numel() for weight in weights.values()]
    if derivative == "hessian" and sum(sizes) > _MOST_HESSIAN_WEIGHTS:
        raise ValueError(f"a Hessian takes {_MOST_HESSIAN_WEIGHTS} parameters, not {sum(sizes)}")

    def loss(flat: Tensor) -> Tensor:
        parts = zip(weights.items(), flat[0].split(sizes), strict=True)
        values = {name: part.view_as(weight) for (name, weight), part in parts}
        outputs = torch.func.functional_call(model, values, (inputs,))
        if labels.shape not in (outputs.shape, outputs.squeeze(-1).shape):
            raise ValueError(
                f"labels must have shape {tuple(outputs.shape)}, got {tuple(labels.shape)}"
            )
        return (outputs - labels.view_as(outputs)).square().mean()[None]

    start = nn.utils.parameters_to_vector(weights.values()).detach()[None]
    return (batch_hessian if derivative == "hessian" else batch_jacobian)(loss, start)
