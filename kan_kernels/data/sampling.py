"""Seeded random choices, and the rows that a layer adapts itself to."""

from typing import Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from kan_kernels.bases.arguments import positive_int
from kan_kernels.bases.options import compute_dtype
from kan_kernels.data.tables import Table, as_tensor
from kan_kernels.functional.arguments import check_width

SAMPLE_ROWS = 2048  # enough to score, prune and plot a model by

Ranks: TypeAlias = "dist.ProcessGroup | Literal['local'] | None"  # the processes that share a layer


def seed_or_random(seed: int | None) -> int:
    return int(torch.randint(2**31, (), device="cpu")) if seed is None else seed


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(positive_int("seed", seed, 0) % 2**63)


def bounded_rows(x: Tensor, limit: int = SAMPLE_ROWS, priority: Tensor | None = None) -> Tensor:
    """The indices of at most `limit` rows: the columns' extremes, and a fixed random choice.

    `priority` may give each row's random number from 0 to 1.
    """
    if len(x) <= limit:
        return torch.arange(len(x), device=x.device)
    if priority is None:
        priority = torch.rand(len(x), generator=seeded(0), dtype=torch.float32, device="cpu")
    priority = priority.to(x.device, copy=True)
    priority[torch.stack([x.argmin(0), x.argmax(0)], 1).flatten()[: limit // 8]] = 2
    return priority.topk(limit).indices.sort().values


def sample_rows(
    x: Table, in_features: int, weights: Tensor, process_group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """`(..., in)` data as finite `(rows, in)` beside `weights`; with a group, every rank's rows."""
    x = as_tensor("x", x).detach()
    check_width(x, in_features)
    rows = x.reshape(-1, in_features).to(weights.device, compute_dtype(weights.dtype))
    if process_group is not None:
        rows = gather_rows(rows, process_group)
    if not len(rows):
        raise ValueError(f"x must have at least one row, got shape {tuple(x.shape)}")
    broken = ~rows.isfinite().all(0)
    if broken.any():
        raise ValueError(f"column {int(broken.nonzero()[0])} of x holds NaN or an infinite value")
    return rows


def sharing_group(process_group: Ranks) -> "dist.ProcessGroup | None":
    """The group to update a grid with. DDP would pair rank 0's knots with each rank's weights."""
    if process_group == "local":
        return None
    is_one_of_several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if process_group is None and is_one_of_several:
        raise ValueError(
            "several processes are running, so update_grid needs process_group: the ranks that "
            'share these weights, such as torch.distributed.group.WORLD, or "local" if none do'
        )
    return process_group


def gather_rows(rows: Tensor, process_group: "dist.ProcessGroup") -> Tensor:
    """Every rank's `(rows, in)`, in the ranks' order."""

    def from_all(tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(process_group))]
        dist.all_gather(parts, tensor, group=process_group)
        return parts

    counts = [int(count) for count in from_all(torch.tensor([len(rows)], device=rows.device))]
    padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), rows.shape[1])])
    return torch.cat([part[:count] for part, count in zip(from_all(padded), counts, strict=True)])
