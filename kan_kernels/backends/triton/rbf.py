"""The RBF layer: the centres' tables, and which kernels run on them."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.triton import radial
from kan_kernels.backends.triton.device import contiguous, fresh_copy, launch
from kan_kernels.backends.triton.tiles import (
    Tiles,
    count_tiles,
    expands_distance,
    rbf_tiles,
    split_batch,
)
from kan_kernels.bases.options import RbfOptions, compute_dtype


class _Layer:
    def __init__(self, options: RbfOptions, x: Tensor, centres: Tensor, log_sigmas: Tensor) -> None:
        dtype = compute_dtype(x.dtype)
        self.sizes = (*x.shape, len(centres))
        self.settings = {"PROFILE": options.kernel, "PER_INPUT": log_sigmas.dim() == 2}
        expands = expands_distance(dtype, x.shape[1])
        self.tiles = rbf_tiles(expands)
        table = fresh_copy(centres.T, dtype)
        exponents = -0.5 * log_sigmas.to(dtype).reshape(len(centres), -1).T
        inverse_widths = exponents.exp()
        origin = unit = norms = None
        if expands:
            origin = table.mean(1).nan_to_num(0, 0, 0)
            unit = exponents.mean().nan_to_num(0, 0, 0).exp()  # keeps squares within range
            norms = ((table - origin.unsqueeze(1)) * inverse_widths).square().sum(0)
        self.tensors = contiguous(x, table, inverse_widths, origin, unit, norms)

    def counts(self, tiles: Tiles) -> tuple[int, ...]:
        """How many tiles cover the rows, the inputs and the centres."""
        return tuple(map(count_tiles, self.sizes, tiles[:3]))

    def run(self, kernel: Any, programs: int, tiles: Tiles, *tensors: Tensor, **more: int) -> None:
        arguments = (*self.tensors, *tensors, *self.sizes)
        launch(kernel, programs, *arguments, **more, **self.settings, **tiles._asdict())


def forward(options: RbfOptions, x: Tensor, centres: Tensor, log_sigmas: Tensor) -> Tensor:
    layer = _Layer(options, x, centres, log_sigmas)
    y = centres.new_empty(len(x), len(centres))
    rows, _, outputs = layer.counts(layer.tiles.forward)
    layer.run(radial.rbf_kernel, rows * outputs, layer.tiles.forward, y)
    return y


def backward(
    options: RbfOptions,
    needs: tuple[bool, ...],
    grad: Tensor,
    x: Tensor,
    centres: Tensor,
    log_sigmas: Tensor,
    y: Tensor,
) -> list[Tensor | None]:
    layer = _Layer(options, x, centres, log_sigmas)
    y, grad = contiguous(y, grad)
    found: list[Tensor | None] = [None] * 3
    if needs[0]:
        tiles, grad_x = layer.tiles.input_gradient, x.new_empty(x.shape)
        rows, inputs, _ = layer.counts(tiles)
        layer.run(radial.rbf_input_gradient_kernel, rows * inputs, tiles, y, grad, grad_x)
        found[0] = grad_x
    if needs[1] or needs[2]:
        tiles = layer.tiles.weight_gradient
        _, inputs, outputs = layer.counts(tiles)
        parts, steps = split_batch(len(x), tiles.ROWS, inputs * outputs, x.device)
        sums = torch.empty(
            parts, 2, *centres.T.shape, dtype=compute_dtype(x.dtype), device=x.device
        )
        kernel = radial.rbf_weight_gradient_kernel
        layer.run(kernel, parts * inputs * outputs, tiles, y, grad, sums, steps=steps)
        by_centres, by_sigmas = sums.sum(0)
        if needs[1]:
            found[1] = fresh_copy(by_centres.T, centres.dtype)
        if needs[2]:
            by_sigmas = by_sigmas.T if log_sigmas.dim() == 2 else by_sigmas.sum(0)
            found[2] = fresh_copy(by_sigmas, log_sigmas.dtype)
    return found
