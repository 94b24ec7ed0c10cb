"""Training data: made from a function, or checked and converted from what users bring."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kan_kernels.data.tables import as_tensor, column_label, column_names
from kan_kernels.layers.base import Device, positive_int
from kan_kernels.layers.stack import KANStack

SAMPLE_ROWS = 2048
_STRAY_GAP = 50


class Split(NamedTuple):
    x: Tensor  # (rows, in), floating point
    y: Tensor

    def rows(self, index: Tensor | slice) -> "Split":
        return Split(self.x[index], self.y[index])


class Dataset(NamedTuple):
    train: Split
    test: Split | None
    names: list[str] | None


def create_dataset(
    f: Callable[[Tensor], Any],
    n_var: int = 2,
    ranges: Any = (-1, 1),
    train_num: int = 1000,
    test_num: int = 1000,
    seed: int | None = None,
    *,
    f_mode: str = "col",
    normalize_input: bool = False,
    normalize_label: bool = False,
    device: Device = None,
    dtype: torch.dtype | None = None,
) -> dict[str, Tensor]:
    """Uniform random points and their labels, under the keys that `fit` reads.

    `ranges` is one `(low, high)` pair, or one per variable. `f` gets `(rows, n_var)` points, or
    their transpose with `f_mode="row"`.
    """
    n_var = positive_int("n_var", n_var)
    counts = {
        "train": positive_int("train_num", train_num),
        "test": positive_int("test_num", test_num),
    }
    bounds = as_tensor("ranges", ranges).double().cpu()
    if bounds.shape not in ((2,), (n_var, 2)) or not (bounds.diff() >= 0).all():
        raise ValueError(f"ranges must be one (low, high) pair or {n_var} of them, got {ranges!r}")
    if f_mode not in ("col", "row"):
        raise ValueError(f'f_mode must be "col" or "row", got {f_mode!r}')
    generator = None if seed is None else seeded(seed)
    data = {}
    for part, count in counts.items():
        shares = torch.rand(count, n_var, generator=generator, dtype=torch.float64, device="cpu")
        x = bounds[..., 0].lerp(bounds[..., 1], shares)
        x = x.to(device=device, dtype=dtype or torch.get_default_dtype())
        y = as_tensor("f(x)", f(x.clone() if f_mode == "col" else x.T.clone())).to(x.device)
        if y.dim() == 0 or len(y) != count:
            raise ValueError(f"f must give one row per point ({count}), got shape {tuple(y.shape)}")
        data[f"{part}_input"], data[f"{part}_label"] = x, y.reshape(count, -1)
    for kind, wanted in (("input", normalize_input), ("label", normalize_label)):
        if wanted:
            mean, std = data[f"train_{kind}"].mean(0), data[f"train_{kind}"].std(0)
            for part in counts:
                data[f"{part}_{kind}"] = (data[f"{part}_{kind}"] - mean) / std.where(std > 0, 1)
    return data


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


def check_no_strays(x: Tensor, names: Sequence[str] | None) -> None:
    """Refuse a few values that a huge gap parts from the rest, such as 9999 for "missing".

    A grid or a scale that took them in would leave all the other rows at one point.
    """
    tail = len(x) // 20
    if not tail:
        return
    # Each runs from the bulk's end outwards.
    tails = {sign: (sign * x).topk(tail + 1, 0).values.flip(0) for sign in (-1, 1)}
    for sign, outer in tails.items():
        extent = outer[:-1] + tails[-sign][0]
        gaps = ((outer.diff(dim=0) > _STRAY_GAP * extent) & (extent > 0)).nonzero()
        if len(gaps):
            place, column = gaps[0].tolist()
            raise ValueError(
                f"{column_label(column, names)} holds "
                f"{sign * outer[place + 1, column]:.6g}, which is more than {_STRAY_GAP} times the "
                "range of its ordinary values away from them, so those could not be told apart: "
                "clip or drop such values, or transform the column"
            )


def seed_or_random(seed: int | None) -> int:
    return int(torch.randint(2**31, (), device="cpu")) if seed is None else seed


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(positive_int("seed", seed, 0) % 2**63)


def bounded_rows(x: Tensor, limit: int = SAMPLE_ROWS) -> Tensor:
    """The indices of at most `limit` rows: the columns' extremes, and a fixed random choice."""
    if len(x) <= limit:
        return torch.arange(len(x), device=x.device)
    priority = torch.rand(len(x), generator=seeded(0), dtype=torch.float32).to(x.device)
    priority[torch.stack([x.argmin(0), x.argmax(0)], 1).flatten()[: limit // 8]] = 2
    return priority.topk(limit).indices.sort().values


def points_for(stack: KANStack, x: Any = None) -> Tensor:
    """The rows to judge a model on: x, else the sample from `fit`, else points over its grid."""
    if x is not None:
        x = x["train_input"] if isinstance(x, Mapping) else x
        return read_inputs("x", x, stack.in_features, stack.device, stack.feature_names)
    if stack.sample is not None:
        return stack.sample.x.to(stack.device)
    first = stack.blocks[0]
    low, high = first.grid_ends.double()
    order = torch.rand(SAMPLE_ROWS // 2, len(low), generator=seeded(0)).argsort(0).to(low)
    points = low.new_zeros(len(order), stack.in_features)
    shares = order / (len(order) - 1)
    points[:, stack.input_id] = low.lerp(high, shares) * first.input_scale + first.input_shift
    defined = stack.activations(points)[-1].isfinite().all(1)  # a formula may not be, in a corner
    if not defined.any():
        raise ValueError("the model is not finite anywhere on its grid; pass some data as x")
    return points[defined]
