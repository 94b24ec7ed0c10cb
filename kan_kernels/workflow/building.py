"""New blocks, from pykan's description of a network's shape."""

from collections.abc import Sequence
from typing import Any

import torch

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.sampling import seeded
from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.workflow.grids import PerLayer, per_layer

Width = Sequence[int | Sequence[int]]
Arities = int | Sequence[Sequence[int]]


def read_width(width: Width, mult_arity: Arities) -> list[tuple[int, tuple[int, ...]]]:
    """For each level, the number of plain nodes and each multiplication node's arity."""
    if isinstance(width, str) or not hasattr(width, "__len__") or len(width) < 2:
        raise ValueError(f"width must list at least the inputs and the outputs, got {width!r}")
    if isinstance(mult_arity, Sequence) and len(mult_arity) != len(width):
        raise ValueError(f"mult_arity must be an integer or {len(width)} lists, got {mult_arity!r}")
    levels = []
    for level, entry in enumerate(width):
        name = f"width[{level}]"
        if not isinstance(entry, Sequence):
            entry = (positive_int(name, entry), 0)
        if len(entry) != 2 or (level == 0 and entry[1]):
            raise ValueError(
                f"{name} must be a number of nodes or, after the inputs, a pair "
                f"[sums, multiplications]; got {entry!r}"
            )
        products = positive_int(name, entry[1], 0)
        arities = mult_arity[level] if isinstance(mult_arity, Sequence) else [mult_arity] * products
        if not isinstance(arities, Sequence) or len(arities) != products:
            raise ValueError(f"mult_arity[{level}] must list {products} arities, got {arities!r}")
        plain = positive_int(name, entry[0], 0 if products else 1)
        levels.append((plain, tuple(positive_int("mult_arity", arity, 2) for arity in arities)))
    return levels


def new_blocks(
    width: Width, mult_arity: Arities, grid: PerLayer, k: PerLayer, **options: Any
) -> list[KANBlock]:
    """Blocks on the CPU, whose weights the caller sets. `options` are `FusedKANLayer`'s."""
    levels = read_width(width, mult_arity)
    depth = len(levels) - 1
    blocks, inputs = [], levels[0][0]
    for (plain, arities), size, degree in zip(
        levels[1:], per_layer("grid", grid, depth), per_layer("k", k, depth), strict=True
    ):
        splines = FusedKANLayer(
            inputs,
            plain + sum(arities),
            device="cpu",
            grid_size=size,
            spline_order=degree,
            generator=seeded(0),  # leaves torch's generator alone
            **options,
        )
        blocks.append(KANBlock(splines, arities))
        inputs = plain + len(arities)
    return blocks


@torch.no_grad()
def randomise(
    block: KANBlock,
    generator: torch.Generator,
    noise_scale: float = 0.3,
    base_mean: float = 0.0,
    base_spread: float = 1.0,
) -> None:
    """Splines of small noise, and base weights of about `1 / √inputs`."""
    splines, size = block.splines, block.in_features**-0.5
    assert splines.bias is not None

    def uniform(weight: torch.Tensor, centre: float, reach: float) -> None:
        draws = torch.rand(weight.shape, generator=generator, dtype=torch.float32, device="cpu")
        weight.copy_(centre + reach * (2 * draws - 1))

    uniform(splines.coefficients, 0, size * noise_scale / (2 * splines.grid_size))
    if splines.base_weight is not None:
        uniform(splines.base_weight, size * base_mean, size * base_spread)
    splines.bias.zero_()


def node_places(count: int) -> torch.Tensor:
    """Where the nodes of a level lie, if they share the line from 0 to 1."""
    return (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) / count


def keep_nearest_edges(block: KANBlock) -> None:
    """Join each input to its nearest sum and each sum to its nearest input, and cut the rest."""
    gaps = (node_places(block.in_features)[:, None] - node_places(block.sum_count)).abs()
    block.mask.fill_(False).scatter_(0, gaps.argmin(0, keepdim=True), True)
    block.mask.scatter_(1, gaps.argmin(1, keepdim=True), True)
