"""A layer of edges: which kernels run, and on what."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kan_kernels.backends.triton import packing, products
from kan_kernels.backends.triton.device import contiguous, launch
from kan_kernels.backends.triton.form import CHUNK, Form, dot_precision, plain_form, slope_form
from kan_kernels.backends.triton.tiles import (
    Tiles,
    count_tiles,
    launch_settings,
    layer_tiles,
    padded,
    split_batch,
)
from kan_kernels.bases.options import EdgeOptions

_TRITON_DTYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}


class _Sizes(NamedTuple):
    """In the order of the packing kernels' arguments."""

    in_features: int
    out_features: int
    knot_count: int
    functions: int
    chunks: int
    in_padded: int
    out_padded: int

    @property
    def lines(self) -> int:
        return self.chunks * self.in_padded * CHUNK

    @property
    def packing_programs(self) -> int:
        tile: int = packing.INPUTS.value * packing.OUTPUTS.value
        return self.in_padded * self.out_padded // tile


class _Layer:
    """One call's tensors, and the arithmetic that suits them."""

    def __init__(self, options: EdgeOptions, *inputs: Any) -> None:
        self.options = options
        self.x, self.factor, self.knots, *self.weights = contiguous(*inputs)
        coefficients, _, base_weight, _ = self.weights
        self.has_base = base_weight is not None
        self.in_features, self.count, self.out_features = coefficients.shape
        dtype = coefficients.dtype
        # Only plain basis values lie between 0 and 1, where half precision holds them well.
        plain = options.derivative == 0 and self.factor is None
        self.operand = dtype if plain else self.knots.dtype
        # The extra columns and their weights have any size, which float16 cannot hold.
        self.extra_operand = torch.float32 if self.operand is torch.float16 else self.operand
        self.precision = dot_precision(self.operand)
        self.tiles = layer_tiles(self.operand, self.out_features, self.x.device)

    def output(self) -> Tensor:
        tiles, (form, chunks) = self.tiles.forward, self._plain_form()
        sizes, batch = self._sizes(chunks, tiles), len(self.x)
        packed = self.x.new_empty(sizes.out_padded, sizes.lines, dtype=self.operand)
        extras = self.x.new_empty(
            sizes.out_padded, sizes.in_padded * form.extras, dtype=self.extra_operand
        )
        self._pack(form, sizes, self.weights[3], packed, extras)
        y = self.weights[0].new_empty(batch, self.out_features)
        programs = count_tiles(batch, tiles.ROWS) * sizes.out_padded // tiles.OUTPUTS
        self._multiply(products.forward_kernel, programs, form, tiles, sizes, packed, extras, y)
        return y

    def input_gradient(self, grad: Tensor) -> Tensor:
        tiles = self.tiles.input_gradient
        form, chunks = slope_form(self.options, self.count, self.has_base)
        sizes = self._sizes(chunks, tiles)
        packed = self.x.new_empty(sizes.lines, sizes.out_padded, dtype=self.operand)
        self._pack(form, sizes, None, packed, None)
        grad_x = self.x.new_empty(self.x.shape)
        programs = count_tiles(len(self.x), tiles.ROWS) * sizes.in_padded // tiles.INPUTS
        kernel = products.input_gradient_kernel
        self._multiply(kernel, programs, form, tiles, sizes, packed, grad, grad_x)
        return grad_x

    def weight_gradients(self, grad: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None]:
        tiles, (form, chunks) = self.tiles.weight_gradient, self._plain_form()
        sizes = self._sizes(chunks, tiles)
        programs = chunks * sizes.in_padded // tiles.INPUTS * sizes.out_padded // tiles.OUTPUTS
        parts, steps = split_batch(len(self.x), tiles.ROWS, programs, self.x.device)
        lines = sizes.lines + sizes.in_padded * form.extras
        sums = self.knots.new_empty(parts, lines, sizes.out_padded)
        self._multiply(
            products.weight_gradient_kernel,
            parts * programs,
            *(form, tiles, sizes, grad, sums),
            steps=steps,
            OPERAND=_TRITON_DTYPES[self.operand],
            EXTRA_OPERAND=_TRITON_DTYPES[self.extra_operand],
        )
        found = [
            weight.new_empty(weight.shape) if needed else None
            for weight, needed in zip(self.weights, needs, strict=True)
        ]
        tensors = (self.knots, *self.weights[:2], sums.sum(0) if parts > 1 else sums, *found)
        launch(packing.unpack_kernel, sizes.packing_programs, *tensors, *sizes, form)
        return found

    def _plain_form(self) -> tuple[Form, int]:
        return plain_form(self.options, self.count, self.has_base, self.operand.itemsize == 2)

    def _sizes(self, chunks: int, tiles: Tiles) -> _Sizes:
        return _Sizes(
            *(self.in_features, self.out_features, self.knots.shape[1], self.count, chunks),
            padded(self.in_features, max(tiles.INPUTS, packing.INPUTS.value)),
            padded(self.out_features, max(tiles.OUTPUTS, packing.OUTPUTS.value)),
        )

    def _pack(self, form: Form, sizes: _Sizes, *rest: Tensor | None) -> None:
        tensors = (self.knots, *self.weights[:3], *rest)
        launch(packing.pack_kernel, sizes.packing_programs, *tensors, *sizes, form)

    def _multiply(
        self,
        kernel: Any,
        programs: int,
        form: Form,
        tiles: Tiles,
        sizes: _Sizes,
        *tensors: Tensor,
        **settings: Any,
    ) -> None:
        launch(
            kernel,
            programs,
            *(self.x, self.factor, self.knots, *tensors, len(self.x), *sizes[:3], *sizes[4:]),
            FORM=form,
            PRECISION=self.precision,
            **settings,
            **launch_settings(tiles, form, self.x.device),
        )


def forward(options: EdgeOptions, *inputs: Tensor | None) -> Tensor:
    return _Layer(options, *inputs).output()


def backward(
    options: EdgeOptions, needs: tuple[bool, ...], grad: Tensor, *inputs: Tensor | None
) -> list[Tensor | None]:
    layer, grad = _Layer(options, *inputs), grad.contiguous()
    # The weights come first, so that their partial sums are freed before x's gradient is made.
    by_weights = layer.weight_gradients(grad, needs[3:]) if any(needs[3:]) else [None] * 4
    return [layer.input_gradient(grad) if needs[0] else None, None, None, *by_weights]
