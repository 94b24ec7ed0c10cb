"""Launches `csrc/cuda/edges_forward.cu` and `edges_backward.cu`."""

import torch
from torch import Tensor

from kan_kernels.backends.cuda import native
from kan_kernels.backends.cuda.native import contiguous
from kan_kernels.backends.interface import EdgeFields, EdgeInputs
from kan_kernels.bases.options import EdgeOptions


def forward(options: EdgeOptions, *inputs: Tensor | None) -> Tensor:
    layer = Layer(options, EdgeInputs._make(inputs))
    y = layer.coefficients.new_empty(layer.batch, layer.out_features)
    layer.launch("edges_forward", layer.bias, y)
    return y


def backward(
    options: EdgeOptions, needs: EdgeFields[bool], grad: Tensor, *inputs: Tensor | None
) -> list[Tensor | None]:
    layer = Layer(options, EdgeInputs._make(inputs))
    sources = [contiguous(grad, layer.coefficients.dtype)]
    wanted = (needs.coefficients, needs.scale, needs.base_weight, needs.bias)
    by_x, *by_weights = layer.gradients("edges_backward", sources, needs.x, wanted)
    return [by_x, None, None, *by_weights]


class Layer:
    """A layer's tensors as the kernels read them."""

    __slots__ = (
        "options", "x", "factor", "knots", "coefficients", "scale", "base_weight", "bias",
        "batch", "out_features",
    )  # fmt: skip

    def __init__(self, options: EdgeOptions, inputs: EdgeInputs) -> None:
        x, dtype = inputs.x, inputs.coefficients.dtype
        self.options, self.knots = options, inputs.knots
        self.x, self.factor = x.contiguous(), contiguous(inputs.factor, x.dtype)
        self.coefficients = inputs.coefficients.contiguous()
        self.scale = contiguous(inputs.scale, dtype)
        self.base_weight = contiguous(inputs.base_weight, dtype)
        self.bias = contiguous(inputs.bias, dtype)
        self.batch, self.out_features = x.shape[0], inputs.coefficients.shape[2]

    def launch(self, kernel: str, *fields: Tensor | int | None) -> None:
        """Run a kernel whose arguments begin with `Layer` of csrc/cuda/layer.h."""
        native.launch(
            kernel, self.x.get_device(), *native.samples(self.options, self.x, self.knots),
            self.out_features, native.DTYPES[self.coefficients.dtype],
            self.factor, self.coefficients, self.scale, self.base_weight, *fields,
        )  # fmt: skip

    def partials(self, values_per_edge: int) -> tuple[Tensor, int]:
        """Scratch memory for sums over the batch, and into how many chunks it splits the rows."""
        in_features = self.x.shape[1]
        count = in_features * values_per_edge * self.out_features
        blocks = in_features * -(-self.out_features // 64)
        chunks = native.count_chunks(self.batch, 256, blocks, count)
        return self.knots.new_empty(chunks * count), chunks

    def gradients(
        self, kernel: str, sources: list[Tensor], by_x: bool, by_weights: tuple[bool, ...]
    ) -> list[Tensor | None]:
        """The wanted gradients by x and the four weights, from a kernel that reads `sources`."""
        tensors = (self.x, self.coefficients, self.scale, self.base_weight, self.bias)
        found = [
            torch.empty_like(tensor) if wanted and tensor is not None else None
            for wanted, tensor in zip((by_x, *by_weights), tensors, strict=True)
        ]
        # Two more sums than basis functions: the base weight's and the bias's.
        partials, chunks = (
            self.partials(self.coefficients.shape[1] + 2) if any(by_weights) else (None, 0)
        )
        self.launch(kernel, *sources, *found, partials, chunks)
        return found
