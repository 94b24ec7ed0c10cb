"""Training data, checked and converted from what users bring."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.types import Device

from kan_kernels.data.tables import Table, as_tensor, column_label, column_names

Data = Table | Mapping[str, Table]


class Split(NamedTuple):
    """Inputs, their labels, and how much each row counts."""

    x: Tensor  # (rows, in), floating point
    y: Tensor
    weights: Tensor | None = None  # (rows,) in float64, with a mean of 1 over the whole data

    def rows(self, index: Tensor | slice) -> "Split":
        weights = None if self.weights is None else self.weights[index]
        return Split(self.x[index], self.y[index], weights)

    def to(self, device: torch.device) -> "Split":
        weights = None if self.weights is None else self.weights.to(device)
        return Split(self.x.to(device), self.y.to(device), weights)


class Dataset(NamedTuple):
    train: Split
    test: Split | None
    names: list[str] | None  # of the inputs' columns
    target_names: list[str] | None = None


def read_dataset(
    data: Data,
    labels: Table | None,
    in_features: int | None,
    device: Device,
    names: Sequence[str] | None = None,
    sample_weight: Table | None = None,
    target_names: Sequence[str] | None = None,
) -> Dataset:
    """Check and convert a dictionary as `create_dataset` makes, or inputs and labels.

    Data frames are read in the order of `names` and `target_names`, or else of the training frames.
    A `device` of None leaves the inputs where they are. Rows of no weight are left out.
    """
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
    _, first_x, _, first_y = parts[0]
    names = names or (column_names(first_x) if hasattr(first_x, "columns") else None)
    targets = _label_order(first_y, target_names)
    train, *test = (read_split(*part, in_features, device, names, targets) for part in parts)
    if sample_weight is not None:
        train = _weighted(train, sample_weight)
    return Dataset(train, test[0] if test else None, list(names) if names else None, targets)


def read_split(
    x_name: str,
    x: Table,
    y_name: str,
    y: Table,
    in_features: int | None,
    device: Device,
    names: Sequence[str] | None,
    target_names: Sequence[str] | None = None,
) -> Split:
    """Finite inputs and as many labels, under the names by which errors call them."""
    inputs = read_inputs(x_name, x, in_features, device, names)
    order = _label_order(y, target_names)
    labels = as_tensor(y_name, y, order).detach().to(inputs.device)
    if labels.dim() == 0 or len(labels) != len(inputs):
        raise ValueError(
            f"{x_name} has {len(inputs)} rows, but {y_name} has shape {tuple(labels.shape)}"
        )
    _check_finite(y_name, labels.reshape(len(inputs), -1), order)
    return Split(inputs, labels)


def _label_order(labels: Table, known: Sequence[str] | None) -> list[str] | None:
    """The labels' names, in the known order if they are the same ones."""
    own = column_names(labels)
    return list(known) if own and known and sorted(own) == sorted(known) else own


def _weighted(split: Split, sample_weight: Table) -> Split:
    weights, rows = as_tensor("sample_weight", sample_weight).detach(), len(split.x)
    if weights.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"sample_weight must hold one number for each of the {rows} training rows, got shape "
            f"{tuple(weights.shape)}"
        )
    weights = weights.to(split.x.device, torch.float64).flatten()
    wrong = ~weights.isfinite() | (weights < 0)
    if wrong.any():
        row = int(wrong.nonzero()[0])
        raise ValueError(
            f"sample_weight must be finite and not negative, got {weights[row].item()} in row {row}"
        )
    if not weights.any():
        raise ValueError("sample_weight is zero for every row")
    if not weights.all():
        split, weights = split.rows(weights > 0), weights[weights > 0]
    weights = weights / weights.max()  # their sum could overflow
    return split._replace(weights=weights / weights.mean())


def read_inputs(
    name: str,
    x: Table,
    in_features: int | None,
    device: Device,
    names: Sequence[str] | None,
    least_rows: int = 1,
) -> Tensor:
    """Finite floating-point `(rows, in)` inputs. A `device` of None leaves them where they are."""
    rows = as_tensor(name, x, names).detach().to(device=device)
    if rows.dim() == 1 and in_features in (1, None):
        rows = rows[:, None]
    fits = rows.dim() == 2 and rows.shape[1] > 0 and in_features in (rows.shape[1], None)
    if not fits or len(rows) < least_rows:
        raise ValueError(
            f"{name} must have shape (rows, {in_features or 'features'}) with at least one row, "
            f"got {tuple(rows.shape)}"
        )
    _check_finite(name, rows, names or column_names(x))
    return rows if rows.is_floating_point() else rows.double()


def _check_finite(name: str, rows: Tensor, names: Sequence[str] | None) -> None:
    broken = ~rows.isfinite()
    if broken.any():
        row, column = broken.nonzero()[0].tolist()
        value = rows[row, column].item()
        raise ValueError(f"{column_label(column, names)} of {name} holds {value} in row {row}")
