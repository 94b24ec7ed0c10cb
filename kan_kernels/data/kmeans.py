"""k-means on any device, for centred float64 rows, in bounded memory."""

import torch
from torch import Tensor

_ROWS_PER_CENTRE = 64  # more rows than this move the centres very little
_LEAST_ROWS = 4096
_PAIRS_AT_ONCE = 1 << 22
_STEPS = 20


def rows_for_centres(count: int) -> int:
    """How many rows k-means looks at."""
    return max(_LEAST_ROWS, _ROWS_PER_CENTRE * count)


def kmeans(rows: Tensor, count: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """`count` centres, and the mean squared distance from a row to its nearest one."""
    limit = rows_for_centres(count)
    rows = rows[torch.randperm(len(rows), generator=generator, device="cpu")[:limit]]
    centres = _spread_out(rows[: max(_LEAST_ROWS, 4 * count)], count, generator)
    previous = None
    for _ in range(_STEPS):
        distances, nearest = (found[:, 0] for found in _nearest(rows, centres, 1))
        if previous is not None and (nearest != previous).sum() <= len(rows) // 100:
            break
        sizes = torch.bincount(nearest, minlength=count).unsqueeze(1)
        sums = torch.zeros_like(centres).index_put_((nearest,), rows, accumulate=True)
        centres, previous = torch.where(sizes > 0, sums / sizes, centres), nearest
    return centres, distances.mean()


def squared_spacing(centres: Tensor) -> Tensor:
    """Each centre's mean squared distance to its two nearest others; 0 if it has none."""
    distinct, copies = centres.unique(dim=0, return_inverse=True)
    distances = _nearest(distinct, distinct, min(3, len(distinct)))[0][:, 1:]
    return (distances.sum(1) / max(distances.shape[1], 1))[copies]


def _spread_out(rows: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """k-means++: draw each centre in proportion to its squared distance from those before."""
    draws = torch.rand(count, generator=generator, dtype=rows.dtype, device="cpu").to(rows.device)
    weights = torch.ones_like(rows[:, 0])
    centres: list[Tensor] = []
    for draw in draws:
        totals = weights.cumsum(0)
        index = torch.searchsorted(totals, draw * totals[-1], right=True).clamp(max=len(rows) - 1)
        distances = (rows - rows[index]).square().sum(1)
        weights = weights.minimum(distances) if centres else distances
        centres.append(rows[index])
    return torch.stack(centres)


def _nearest(rows: Tensor, centres: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The squared distances to each row's `count` nearest centres, and their indices."""
    norms = centres.square().sum(1)
    distances, indices = [], []
    for part in rows.split(max(_PAIRS_AT_ONCE // len(centres), 1)):
        scores = torch.addmm(norms, part, centres.T, alpha=-2)
        index = (
            scores.argmin(1, keepdim=True) if count == 1 else scores.topk(count, largest=False)[1]
        )
        indices.append(index)
        distances.append((part.unsqueeze(1) - centres[index]).square().sum(2))
    return torch.cat(distances), torch.cat(indices)
