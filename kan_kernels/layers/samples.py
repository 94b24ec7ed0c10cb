"""The data that a layer adapts itself to."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kan_kernels.bases.options import compute_dtype
from kan_kernels.data.tables import as_tensor
from kan_kernels.functional.arguments import check_width


def sample_rows(x: Any, in_features: int, weights: Tensor, process_group: Any = None) -> Tensor:
    """`(..., in)` data as finite `(rows, in)` beside `weights`; with a group, every rank's rows."""
    x = as_tensor("x", x).detach()
    check_width(x, in_features)
    rows = x.reshape(-1, in_features).to(weights.device, compute_dtype(weights.dtype))
    if process_group is not None:
        rows = _gather(rows, process_group)
    if not len(rows):
        raise ValueError(f"x must have at least one row, got shape {tuple(x.shape)}")
    broken = ~rows.isfinite().all(0)
    if broken.any():
        raise ValueError(f"column {int(broken.nonzero()[0])} of x holds NaN or an infinite value")
    return rows


def _gather(rows: Tensor, process_group: Any) -> Tensor:
    def from_all(tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(process_group))]
        dist.all_gather(parts, tensor, group=process_group)
        return parts

    counts = [int(count) for count in from_all(torch.tensor([len(rows)], device=rows.device))]
    padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), rows.shape[1])])
    return torch.cat([part[:count] for part, count in zip(from_all(padded), counts, strict=True)])
