"""Split the user's rows into those to train on and those to test on."""

import torch
from torch import Tensor

from kan_kernels.data.sampling import seed_or_random, seeded
from kan_kernels.data.tables import Table, as_tensor


def create_dataset_from_data(
    inputs: Table,
    labels: Table,
    train_ratio: float = 0.8,
    device: torch.device | str | None = None,
    *,
    seed: int | None = None,
) -> dict[str, Table]:
    """Split the rows at random, under the keys that `fit` reads.

    Args:
        inputs: `(rows, in)` numbers. They become tensors, but a pandas object stays one, so that
            `fit` learns its columns' names.
        labels: `(rows, out)` or `(rows,)`, likewise.
        train_ratio: the share of the rows to train on.
        device: where the tensors go; by default they stay where they are.
        seed: fixes the split. None draws it from torch's generator.

    Example:
        >>> data = kk.create_dataset_from_data(torch.rand(50, 2), torch.rand(50, 1))
        >>> data["train_input"].shape, data["test_label"].shape
        (torch.Size([40, 2]), torch.Size([10, 1]))
    """
    tables = {"input": inputs, "label": labels}
    tensors = {kind: as_tensor(f"{kind}s", table).detach() for kind, table in tables.items()}
    shapes = [tuple(tensor.shape) for tensor in tensors.values()]
    if () in shapes or shapes[0][0] != shapes[1][0]:
        raise ValueError(f"inputs and labels must have as many rows, got the shapes {shapes}")
    rows = shapes[0][0]
    if not (0 < train_ratio < 1 and (count := int(rows * train_ratio))):
        raise ValueError(f"train_ratio={train_ratio!r} of {rows} rows leaves a part without any")
    order = torch.randperm(rows, generator=seeded(seed_or_random(seed)), device="cpu")

    def part_of(kind: str, chosen: Tensor) -> Table:
        by_position = getattr(tables[kind], "iloc", None)
        if by_position is not None:
            return by_position[chosen.numpy()]
        return tensors[kind][chosen].to(device)

    parts = {"train": order[:count], "test": order[count:]}
    return {f"{part}_{kind}": part_of(kind, parts[part]) for part in parts for kind in tables}
