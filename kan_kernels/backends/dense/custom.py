"""A layer on a basis that only Python can evaluate, with autograd for its derivatives."""

import torch
from torch import Tensor
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from kan_kernels.backends.dense.chunks import chunk_size
from kan_kernels.bases.base import Basis


def product(basis: Basis, x: Tensor, coefficients: Tensor) -> Tensor:
    """`(batch, in) -> (batch, out)`, with the whole basis in memory."""
    return _multiply(basis, basis(x), x, coefficients)


def chunked_product(basis: Basis, x: Tensor, coefficients: Tensor) -> Tensor:
    """As `product`, a bounded chunk of rows at a time. Backward builds each chunk's basis again."""
    in_features, count, out_features = coefficients.shape
    chunks = x.split(chunk_size(x, in_features * count, out_features))
    if not torch.is_grad_enabled():
        return torch.cat([product(basis, rows, coefficients) for rows in chunks])
    # By the time of the backward pass, `functional_call` may have put other tensors in the module.
    state = dict((*basis.named_parameters(), *basis.named_buffers()))

    def of_rows(rows: Tensor, coefficients: Tensor) -> Tensor:
        return _multiply(basis, functional_call(basis, state, rows), rows, coefficients)

    parts = [checkpoint(of_rows, rows, coefficients, use_reentrant=False) for rows in chunks]
    return torch.cat(parts)


def _multiply(basis: Basis, values: Tensor, x: Tensor, coefficients: Tensor) -> Tensor:
    shape = (*x.shape, coefficients.shape[1])
    if not isinstance(values, Tensor) or values.shape != shape or values.is_complex():
        got = f"{values.dtype} {tuple(values.shape)}" if isinstance(values, Tensor) else values
        raise ValueError(
            f"{type(basis).__name__} has size {shape[-1]}, so for x of shape {tuple(x.shape)} its "
            f"forward must return a real tensor of shape {shape}; got {got}"
        )
    return values.flatten(1).to(coefficients.dtype) @ coefficients.flatten(0, 1)
