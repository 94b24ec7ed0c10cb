"""Launches `csrc/cpu/scaled_edges.cpp`. All floats have the knots' dtype."""

from torch import Tensor

from kan_kernels.backends.cpu import native
from kan_kernels.backends.cpu.layer import launch, launch_backward
from kan_kernels.backends.interface import EdgeFields, EdgeInputs, Scaling, Tensors, as_needed
from kan_kernels.bases.options import EdgeOptions


def forward(options: EdgeOptions, layer: EdgeInputs, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """The output, and the normalised rows."""
    x, _, knots, coefficients, scale, base_weight, bias = layer
    shift, divisor, mask, gain, offset = scaling
    mask = mask.contiguous()  # it goes by address, since the binding would make floats of it
    normalised = x if shift is None else x.new_empty(*x.shape)
    y = x.new_empty(x.shape[0], coefficients.shape[2])
    rest = (scale, base_weight, mask.data_ptr(), shift, divisor, gain, offset, bias, normalised, y)
    launch(native.module.scaled_edges_forward, options, x, None, knots, coefficients, rest)
    return y, normalised


def backward(
    options: EdgeOptions,
    needs: EdgeFields[bool],
    grad: Tensor,
    layer: EdgeInputs,
    divisor: Tensor | None,
    mask: Tensor,
    gain: Tensor,
) -> Tensors:
    """`layer` holds the normalised rows, and x's gradient is by the original ones."""
    kernel, mask = native.module.scaled_edges_backward, mask.contiguous()
    found = launch_backward(kernel, options, needs, layer, mask.data_ptr(), divisor, gain, grad)
    return as_needed(found, needs, layer)
