"""Layers on a basis that only Python can evaluate, with autograd for its derivatives."""

import torch
from torch import Tensor
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from kan_kernels.backends.dense.chunks import chunk_size
from kan_kernels.backends.dense.conv import parts
from kan_kernels.backends.geometry import Geometry, to_images, to_rows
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


def convolution(basis: Basis, x: Tensor, coefficients: Tensor, geometry: Geometry) -> Tensor:
    """`(batch, in, *size) -> (batch, out, *size)`, with the whole basis in memory."""
    return _convolve(basis, None, x, coefficients, geometry)


def chunked_convolution(
    basis: Basis, x: Tensor, coefficients: Tensor, geometry: Geometry
) -> Tensor:
    """As `convolution`, a bounded chunk at a time. Backward builds each chunk's basis again."""
    state = dict((*basis.named_parameters(), *basis.named_buffers()))
    found = list(parts(x, coefficients, geometry))
    # The gradient of a split is one tensor, where each slice's would be as large as x.
    sizes = [part.inputs.stop - part.inputs.start for part in found]
    sums: dict[int, Tensor] = {}  # by their first output channel
    for part, channels, own in zip(
        found, x.split(sizes, 1), coefficients.split(sizes), strict=True
    ):
        y = torch.cat(
            [
                checkpoint(_convolve, basis, state, images, own, part.geometry, use_reentrant=False)
                for images in channels.split(part.images)
            ]
        )
        first = part.outputs.start
        sums[first] = sums[first] + y if first in sums else y
    return torch.cat(list(sums.values()), 1)


def _convolve(
    basis: Basis,
    state: dict[str, Tensor] | None,
    x: Tensor,
    coefficients: Tensor,
    geometry: Geometry,
) -> Tensor:
    rows = to_rows(x)
    values = basis(rows) if state is None else functional_call(basis, state, rows)
    images = to_images(_checked(basis, values, rows, coefficients), x.shape[0], x.shape[2:])
    return geometry.convolve(images, geometry.to_filters(coefficients))


def _multiply(basis: Basis, values: Tensor, x: Tensor, coefficients: Tensor) -> Tensor:
    return _checked(basis, values, x, coefficients).flatten(1) @ coefficients.flatten(0, 1)


def _checked(basis: Basis, values: Tensor, x: Tensor, coefficients: Tensor) -> Tensor:
    """What the basis gave for x, in the coefficients' dtype."""
    shape = (*x.shape, coefficients.shape[1])
    if not isinstance(values, Tensor) or values.shape != shape or values.is_complex():
        got = f"{values.dtype} {tuple(values.shape)}" if isinstance(values, Tensor) else values
        raise ValueError(
            f"{type(basis).__name__} has size {shape[-1]}, so for x of shape {tuple(x.shape)} its "
            f"forward must return a real tensor of shape {shape}; got {got}"
        )
    return values.to(coefficients.dtype)
