"""Each row's derivatives by its own inputs, for a function that treats the rows apart."""

from collections.abc import Callable

import torch
from torch import Tensor


def batch_jacobian(
    func: Callable[[Tensor], Tensor], x: Tensor, create_graph: bool = False, mode: str = "scalar"
) -> Tensor:
    """The first derivatives at every row, in one backward pass for each output.

    Args:
        func: maps `(rows, in)` to `(rows, out)` or `(rows,)`. Row n must depend on `x[n]` alone.
        x: `(rows, in)` points.
        create_graph: whether the result can be differentiated again, or trained on.
        mode: "scalar" gives `(rows, in)` for a single output, and "vector" `(rows, out, in)`.

    Example:
        >>> kk.batch_jacobian(lambda x: x.prod(1), torch.tensor([[2.0, 3.0]]))
        tensor([[3., 2.]])
    """
    if mode not in ("scalar", "vector"):
        raise ValueError(f'mode must be "scalar" or "vector", got {mode!r}')
    if x.dim() != 2:
        raise ValueError(f"x must have shape (rows, in), got {tuple(x.shape)}")

    def totals(points: Tensor) -> Tensor:
        y = func(points)
        if y.dim() not in (1, 2) or len(y) != len(x):
            raise ValueError(f"func must give ({len(x)}, out) values, got {tuple(y.shape)}")
        if mode == "scalar" and y.shape[1:] not in ((), (1,)):
            raise ValueError(
                f'func has {y.shape[1]} outputs: choose one, or give batch_jacobian mode="vector"'
            )
        return y.sum(0).reshape(-1)

    jacobian = torch.autograd.functional.jacobian(totals, x, create_graph)
    return jacobian[0] if mode == "scalar" else jacobian.transpose(0, 1)


def batch_hessian(
    model: Callable[[Tensor], Tensor], x: Tensor, create_graph: bool = False
) -> Tensor:
    """The second derivatives of a single output at every row, as `(rows, in, in)`.

    Args:
        model: maps `(rows, in)` to `(rows, 1)` or `(rows,)`. Row n must depend on `x[n]` alone.
        x: `(rows, in)` points.
        create_graph: whether the result can be differentiated again, or trained on.

    Example:
        >>> kk.batch_hessian(lambda x: x.prod(1), torch.tensor([[2.0, 3.0]])).tolist()
        [[[0.0, 1.0], [1.0, 0.0]]]
    """
    return batch_jacobian(
        lambda points: batch_jacobian(model, points, True), x, create_graph, "vector"
    )
