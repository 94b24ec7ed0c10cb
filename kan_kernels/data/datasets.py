"""Training data, checked and converted from what users bring."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.types import Device

from kan_kernels.data.tables import as_tensor, column_label, column_names


class Split(NamedTuple):
    """Inputs, their labels, and how much each row counts."""

    x: Tensor  # (rows, in), floating point
    y: Tensor
    weights: Tensor | None = None  # (rows,) in float64, with a mean of 1 over the whole data

    def rows(self, index: Tensor | slice) -> "Split":
        weights = None if self.weights is None else self.weights[index]
        return Split(self.x[index], self.y[index], weights)


class Dataset(NamedTuple):
    train: Split
    test: Split | None
    names: list[str] | None


def read_dataset(
    data: Any,
    labels: Any,
    in_features: int | None,
    device: Device,
    names: Sequence[str] | None = None,
) -> Dataset:
    """From a dictionary as `create_dataset` makes, or from inputs and labels."""
    if not isinstance(data, Mapping):
        if labels is None:
            raise TypeError("give inputs and labels, or a dictionary of both")
        parts = [("x", data, "y", labels)]
    elif labels is not None:
        raise TypeError(f"a dictionary holds its own labels; pass options by name, got {labels!r}")
    else:
        has_test = data.get("test_input") is not None or data.get("test_label") is not None
        keys = [(f"{part}_input", f"{part}_label") for part in ("train", "test")[: 1 + has_test]]
        if missing := [key for pair in keys for key in pair if data.get(key) is None]:
            raise ValueError(f"the data has no {' or '.join(missing)}; its keys are {list(data)}")
        parts = [(x, data[x], y, data[y]) for x, y in keys]
    names = names or column_names(parts[0][1])
    splits = []
    for x_name, x, y_name, y in parts:
        inputs = read_inputs(x_name, x, in_features, device, names)
        targets = as_tensor(y_name, y).detach().to(inputs.device)
        if targets.dim() == 0 or len(targets) != len(inputs):
            raise ValueError(
                f"{x_name} has {len(inputs)} rows, but {y_name} has shape {tuple(targets.shape)}"
            )
        _check_finite(y_name, targets.reshape(len(inputs), -1), column_names(y))
        splits.append(Split(inputs, targets))
    return Dataset(splits[0], splits[1] if splits[1:] else None, list(names) if names else None)


def read_inputs(
    name: str, x: Any, in_features: int | None, device: Device, names: Sequence[str] | None
) -> Tensor:
    rows = as_tensor(name, x, names).detach().to(device=device)
    if rows.dim() == 1 and in_features in (1, None):
        rows = rows[:, None]
    if rows.dim() != 2 or 0 in rows.shape or in_features not in (rows.shape[1], None):
        raise ValueError(
            f"{name} must have shape (rows, {in_features or 'features'}) with at least one row, "
            f"got {tuple(rows.shape)}"
        )
    _check_finite(name, rows, names)
    return rows if rows.is_floating_point() else rows.double()


def _check_finite(name: str, rows: Tensor, names: Sequence[str] | None) -> None:
    broken = ~rows.isfinite()
    if broken.any():
        row, column = broken.nonzero()[0].tolist()
        value = rows[row, column].item()
        raise ValueError(f"{column_label(column, names)} of {name} holds {value} in row {row}")
