"""`vmap` rules: one larger call where only rows vary, otherwise one call per mapped entry.

A backward kernel sums the weights' gradients over all rows. Where each entry needs its own, as in
`vmap(grad(...))`, the op's `sample_gradients` makes them all at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.interface import Tensors
from kan_kernels.ops.interface import AnyCall

Dims = Sequence[int | None]


def forward(call: AnyCall, size: int, inputs: Tensors, dims: Dims) -> Tensor:
    op = call.op
    has_rows = [place < op.row_inputs for place in range(len(inputs))]
    if not op.sums_rows and _only_rows_vary(dims, has_rows):
        folded, rows = _fold(size, inputs, dims, has_rows)
        return op(call.backend, call.options, *folded).unflatten(0, (size, rows))
    return torch.stack(
        [op(call.backend, call.options, *_entry(inputs, dims, index)) for index in range(size)]
    )


def backward(call: AnyCall, size: int, tensors: Tensors, dims: Dims) -> Tensors:
    """`tensors` holds the output's gradient, then what the forward pass saved."""
    op, needs = call.op, call.needs
    has_rows = [not op.row_inputs < place <= len(needs) for place in range(len(tensors))]
    if not op.sums_rows and _only_rows_vary(dims, has_rows):
        (grad, *saved), rows = _fold(size, tensors, dims, has_rows)
        assert grad is not None
        by_rows, by_weights = needs[: op.row_inputs], needs[op.row_inputs :]
        found: Tensors | None = [None] * len(needs)
        if any(by_weights):
            found = op.sample_gradients(call, size, grad, saved) if size * rows else None
        if found is not None:
            if any(by_rows):
                wanted = op.make_needs((*by_rows, *(False for _ in by_weights)))
                whole = op.gradients(call, wanted, grad, saved)[: op.row_inputs]
                parts = [None if g is None else g.unflatten(0, (size, rows)) for g in whole]
                found = [*parts, *found[op.row_inputs :]]
            return found
    entries = (_entry(tensors, dims, index) for index in range(size))
    columns: Any = zip(
        *(op.gradients(call, needs, grad, rest) for grad, *rest in entries), strict=True
    )
    return [None if column[0] is None else torch.stack(column) for column in columns]


def _only_rows_vary(dims: Dims, has_rows: list[bool]) -> bool:
    return all(rows or dim is None for dim, rows in zip(dims, has_rows, strict=True))


def _fold(size: int, tensors: Tensors, dims: Dims, has_rows: list[bool]) -> tuple[list[Any], int]:
    """Merge the mapped dimension into the rows. Also returns the rows of one entry."""
    folded, row_count = [], 0
    for tensor, dim, rows in zip(tensors, dims, has_rows, strict=True):
        if rows and tensor is not None:
            tensor = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            row_count = tensor.shape[1]
            tensor = tensor.flatten(0, 1)
        folded.append(tensor)
    return folded, row_count


def _entry(tensors: Tensors, dims: Dims, index: int) -> list[Any]:
    return [
        tensor if tensor is None or dim is None else tensor.select(dim, index)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]
