"""Which kernels a layer of edges launches, and how much scratch memory they need.

A plan follows from sizes and dtypes alone, so the latest ones are kept.
"""

import functools
from typing import NamedTuple

import torch

from kan_kernels.backends.triton import edge_kernels
from kan_kernels.backends.triton.device import Launch
from kan_kernels.backends.triton.form import Form, plain_form, slope_form
from kan_kernels.backends.triton.layout import Footprint, Product, Sizes, plan_layout
from kan_kernels.backends.triton.tiles import (
    LayerTiles,
    count_tiles,
    layer_tiles,
    split_batch,
    split_inputs,
)
from kan_kernels.bases.options import EdgeOptions

_KEPT_PLANS = 512  # enough for the layers of a large model at a few batch sizes


class Signature(NamedTuple):
    """All that decides which compiled kernels a call runs, and on how many programs."""

    options: EdgeOptions
    sizes: Sizes
    dtypes: tuple[torch.dtype | None, ...]  # of every tensor that is passed
    has_base: bool
    operand: torch.dtype
    precision: str
    device: torch.device


class ForwardPlan(NamedTuple):
    footprint: Footprint
    parts: int
    pack: Launch
    multiply: Launch
    sum_parts: Launch


class BackwardPlan(NamedTuple):
    footprint: Footprint  # of the slope weights
    sums: int  # elements of the weights' partial gradients
    weight_gradient: Launch
    input_gradient: Launch


@functools.lru_cache(_KEPT_PLANS)
def plan_forward(call: Signature) -> ForwardPlan:
    sizes, (product, _, _) = call.sizes, _products(call)
    layout, footprint = plan_layout(sizes, product)
    programs = count_tiles(sizes.batch, product.tile.rows) * layout.output_tiles
    parts, steps = split_inputs(layout.input_tiles, layout.chunks, programs, call.device)
    size, settings = sizes.batch * sizes.out_features, product.tile.settings
    summers = count_tiles(size, edge_kernels.SUMMED.value)
    return ForwardPlan(
        footprint,
        parts,
        Launch(edge_kernels.pack_kernel, footprint.packing_programs, *sizes, product),
        Launch(edge_kernels.forward_kernel, parts * programs, *sizes, steps, product, **settings),
        Launch(edge_kernels.sum_parts_kernel, summers, size, parts),
    )


@functools.lru_cache(_KEPT_PLANS)
def plan_backward(call: Signature, wants_x: bool, wants_weights: bool) -> BackwardPlan:
    """A gradient that is not wanted gets no programs and no memory."""
    sizes, (_, by_x, by_weights) = call.sizes, _products(call)
    layout, footprint = plan_layout(sizes, by_weights)
    programs = layout.chunks * layout.input_tiles * layout.output_tiles
    parts, steps = split_batch(
        sizes.batch, by_weights.tile.rows, programs, call.device, serial=True
    )
    parts *= wants_weights and sizes.batch > 0
    unpackers = wants_weights * footprint.packing_programs

    slope_layout, slopes = plan_layout(sizes, by_x)
    if not wants_x:
        slopes = Footprint(0, 0, 0, 0)
    packers = slopes.packing_programs
    tiles_of_x = wants_x * count_tiles(sizes.batch, by_x.tile.rows) * slope_layout.input_tiles
    return BackwardPlan(
        slopes,
        parts * (footprint.weights + footprint.extras),
        Launch(
            edge_kernels.weight_gradient_kernel,
            packers + parts * programs,
            *(*sizes, steps, packers, by_x, by_weights),
            **by_weights.tile.settings,
        ),
        Launch(
            edge_kernels.input_gradient_kernel,
            unpackers + tiles_of_x,
            *(*sizes, parts, unpackers, by_x, by_weights),
            **by_x.tile.settings,
        ),
    )


def _products(call: Signature) -> tuple[Product, Product, Product]:
    """The products for the output, for the input's gradient and for the weights' gradient."""
    half = call.operand.itemsize == 2
    plain = plain_form(call.options, call.sizes.functions, call.has_base, half)
    slopes = slope_form(call.options, call.sizes.functions, call.has_base)

    def tiles(form: Form) -> LayerTiles:
        return layer_tiles(call.operand, form, call.sizes.out_features, call.device)

    return (
        Product(plain, tiles(plain).forward, call.precision, half),
        Product(slopes, tiles(slopes).input_gradient, call.precision, half),
        Product(plain, tiles(plain).weight_gradient, call.precision, half),
    )
