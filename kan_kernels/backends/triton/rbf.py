"""The RBF layer: the centres' tables, and which kernels run on them."""

import torch
from torch import Tensor
from triton import JITFunction

from kan_kernels.backends.interface import RbfFields
from kan_kernels.backends.triton import radial
from kan_kernels.backends.triton.device import aligned, fresh_copy, launch
from kan_kernels.backends.triton.tiles import (
    Tile,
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
        self.profile, self.per_input = options.kernel, log_sigmas.dim() == 2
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
        self.tensors = aligned(x, table, inverse_widths, origin, unit, norms)

    def counts(self, tile: Tile) -> tuple[int, ...]:
        """How many tiles cover the rows, the inputs and the centres."""
        return tuple(map(count_tiles, self.sizes, (tile.rows, tile.inputs, tile.outputs)))

    def run(
        self, kernel: JITFunction, programs: int, tile: Tile, tensors: list[Tensor], *more: int
    ) -> None:
        launch(
            kernel,
            programs,
            self.tensors + aligned(*tensors),
            *(*self.sizes, *more, self.profile, self.per_input),
            *(tile.rows, tile.inputs, tile.outputs),
            **tile.settings,
        )


def forward(options: RbfOptions, x: Tensor, centres: Tensor, log_sigmas: Tensor) -> Tensor:
    layer = _Layer(options, x, centres, log_sigmas)
    y = centres.new_empty(len(x), len(centres))
    rows, _, outputs = layer.counts(layer.tiles.forward)
    layer.run(radial.rbf_kernel, rows * outputs, layer.tiles.forward, [y])
    return y


def backward(
    options: RbfOptions,
    needs: RbfFields[bool],
    grad: Tensor,
    x: Tensor,
    centres: Tensor,
    log_sigmas: Tensor,
    y: Tensor,
) -> list[Tensor | None]:
    layer, y, grad = _Layer(options, x, centres, log_sigmas), y.contiguous(), grad.contiguous()
    grad_x = grad_centres = grad_sigmas = None
    if needs.x:
        tile, grad_x = layer.tiles.input_gradient, x.new_empty(x.shape)
        rows, inputs, _ = layer.counts(tile)
        layer.run(radial.rbf_input_gradient_kernel, rows * inputs, tile, [y, grad, grad_x])
    if needs.centres or needs.log_sigmas:
        tile = layer.tiles.weight_gradient
        _, inputs, outputs = layer.counts(tile)
        parts, steps = split_batch(len(x), tile.rows, inputs * outputs, x.device)
        sums = torch.empty(
            parts, 2, *centres.T.shape, dtype=compute_dtype(x.dtype), device=x.device
        )
        kernel = radial.rbf_weight_gradient_kernel
        layer.run(kernel, parts * inputs * outputs, tile, [y, grad, sums], steps)
        by_centres, by_sigmas = sums.sum(0)
        if needs.centres:
            grad_centres = fresh_copy(by_centres.T, centres.dtype)
        if needs.log_sigmas:
            by_sigmas = by_sigmas.T if layer.per_input else by_sigmas.sum(0)
            grad_sigmas = fresh_copy(by_sigmas, log_sigmas.dtype)
    return [grad_x, grad_centres, grad_sigmas]
