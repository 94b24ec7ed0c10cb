"""The kernels that a layer of edges launches: two for each pass.

Each backward kernel gives its first programs one job and the rest another, which saves two
launches. Only `out_features` is specialised. x is therefore read an element at a time, which gives
each thread many rows of one input.
"""

import triton
import triton.language as tl

from kan_kernels.backends.triton import products
from kan_kernels.backends.triton.blocks import indices
from kan_kernels.backends.triton.layout import Sizes
from kan_kernels.backends.triton.packing import Weights, pack, sum_parts, unpack

SUMMED = tl.constexpr(128)  # elements of y for each program of `sum_parts_kernel`

_SIZES = ("batch", "in_features", "knot_count", "functions")


@triton.jit(do_not_specialize=_SIZES)
def pack_kernel(
    knots: tl.tensor,
    coefficients: tl.tensor,
    scale: tl.tensor | None,
    base_weight: tl.tensor | None,
    bias: tl.tensor | None,
    packed: tl.tensor,
    extras: tl.tensor,
    tables: tl.tensor,
    batch: int,
    in_features: int,
    out_features: int,
    knot_count: int,
    functions: int,
    PRODUCT: tl.constexpr,
) -> None:
    sizes = Sizes(batch, in_features, out_features, knot_count, functions)
    weights = Weights(coefficients, scale, base_weight, bias)
    pack(tl.program_id(0), knots, weights, packed, extras, tables, sizes, PRODUCT)


@triton.jit(do_not_specialize=(*_SIZES, "steps"))
def forward_kernel(
    x: tl.tensor,
    factor: tl.tensor | None,
    knots: tl.tensor,
    packed: tl.tensor,
    extras: tl.tensor,
    tables: tl.tensor,
    y: tl.tensor,
    sums: tl.tensor,
    batch: int,
    in_features: int,
    out_features: int,
    knot_count: int,
    functions: int,
    steps: int,
    PRODUCT: tl.constexpr,
) -> None:
    sizes = Sizes(batch, in_features, out_features, knot_count, functions)
    operands = (x, factor, knots, packed, extras, tables)
    products.output(tl.program_id(0), *operands, y, sums, steps, sizes, PRODUCT)


@triton.jit(do_not_specialize=("size", "parts"))
def sum_parts_kernel(sums: tl.tensor, y: tl.tensor, size: int, parts: int) -> None:
    """A third forward launch, for a call that is split along its inputs."""
    places = indices(tl.program_id(0), SUMMED)
    tl.store(y + places, sum_parts(sums + places, places < size, parts, size), places < size)


@triton.jit(do_not_specialize=(*_SIZES, "steps", "packers"))
def weight_gradient_kernel(
    x: tl.tensor,
    factor: tl.tensor | None,
    knots: tl.tensor,
    coefficients: tl.tensor,
    scale: tl.tensor | None,
    base_weight: tl.tensor | None,
    grad: tl.tensor,
    packed: tl.tensor,
    tables: tl.tensor,
    sums: tl.tensor,
    batch: int,
    in_features: int,
    out_features: int,
    knot_count: int,
    functions: int,
    steps: int,
    packers: int,
    BY_X: tl.constexpr,
    BY_WEIGHTS: tl.constexpr,
) -> None:
    """Pack the weights for the next kernel, and sum their gradient over parts of the batch."""
    sizes = Sizes(batch, in_features, out_features, knot_count, functions)
    program = tl.program_id(0)
    if program < packers:
        weights = Weights(coefficients, scale, base_weight, None)
        pack(program, knots, weights, packed, None, tables, sizes, BY_X)
    else:
        program -= packers
        products.weight_gradient(program, x, factor, knots, grad, sums, steps, sizes, BY_WEIGHTS)


@triton.jit(do_not_specialize=(*_SIZES, "parts", "unpackers"))
def input_gradient_kernel(
    x: tl.tensor,
    factor: tl.tensor | None,
    knots: tl.tensor,
    coefficients: tl.tensor,
    scale: tl.tensor | None,
    grad: tl.tensor,
    packed: tl.tensor,
    tables: tl.tensor,
    sums: tl.tensor,
    grad_x: tl.tensor,
    grad_coefficients: tl.tensor,
    grad_scale: tl.tensor | None,
    grad_base_weight: tl.tensor | None,
    grad_bias: tl.tensor | None,
    batch: int,
    in_features: int,
    out_features: int,
    knot_count: int,
    functions: int,
    parts: int,
    unpackers: int,
    BY_X: tl.constexpr,
    BY_WEIGHTS: tl.constexpr,
) -> None:
    """Finish the weights' gradients from the last kernel's sums, and find the input's gradient."""
    sizes = Sizes(batch, in_features, out_features, knot_count, functions)
    program = tl.program_id(0)
    if program < unpackers:
        weights = Weights(coefficients, scale, None, None)
        gradients = Weights(grad_coefficients, grad_scale, grad_base_weight, grad_bias)
        unpack(program, knots, weights, sums, parts, gradients, sizes, BY_WEIGHTS)
    else:
        program -= unpackers
        products.input_gradient(program, x, factor, packed, tables, grad, grad_x, sizes, BY_X)
