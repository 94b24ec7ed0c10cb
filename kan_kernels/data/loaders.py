"""Batches from a `DataLoader`, and a bounded sample that stands for all of them."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch.utils.data import DataLoader, IterableDataset

from kan_kernels.data.datasets import Dataset, Split, read_split
from kan_kernels.data.sampling import bounded_rows, seeded

Loader = DataLoader[object]

_SAMPLE_ROWS = 4096  # as many as grids and centres are placed by
_LEAST_SCANNED_BATCHES = 100


def read_batches(loader: Loader, in_features: int, names: Sequence[str] | None) -> Iterator[Split]:
    """One pass over the loader. Each batch is checked, and stays on its device."""
    is_empty = True
    for index, batch in enumerate(loader):
        if not (isinstance(batch, tuple | list) and len(batch) == 2):
            size = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
            raise TypeError(
                "each batch of a DataLoader must be a pair of inputs and labels, got a "
                f"{type(batch).__name__}{size}"
            )
        inputs, labels = (f"batch {index}'s {part}" for part in "xy")
        yield read_split(inputs, batch[0], labels, batch[1], in_features, None, names)
        is_empty = False
    if is_empty:
        raise ValueError("the DataLoader gives no batches; fit must be able to read it repeatedly")


def scan_loader(
    loader: Loader, in_features: int, names: Sequence[str] | None, steps: int | None
) -> tuple[Dataset, int]:
    """A sample on the CPU, with the columns' extremes, and the number of batches that were read.

    A stream may be endless, so with `steps` it is read no further than training would read it.
    """
    batches = read_batches(loader, in_features, names)
    if steps is not None and isinstance(loader.dataset, IterableDataset):
        batches = itertools.islice(batches, max(steps, _LEAST_SCANNED_BATCHES))
    generator, count, held = seeded(0), 0, 0
    parts: list[Split] = []
    priorities: list[torch.Tensor] = []

    def reduce() -> Split:
        rows = Split(torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts]))
        priority = torch.cat(priorities)
        kept = bounded_rows(rows.x, _SAMPLE_ROWS, priority)
        parts[:], priorities[:] = [rows.rows(kept)], [priority[kept]]
        return parts[0]

    for batch in batches:
        # A loader may write its next batch into the same memory.
        parts.append(Split(batch.x.to("cpu", copy=True), batch.y.to("cpu", copy=True)))
        priorities.append(torch.rand(len(batch.x), generator=generator, device="cpu"))
        count, held = count + 1, held + len(batch.x)
        if held >= 2 * _SAMPLE_ROWS:
            held = len(reduce().x)
    return Dataset(reduce(), None, list(names) if names else None), count
