"""Points to fit a model to, or to judge it on."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.datasets import Data, read_inputs
from kan_kernels.data.sampling import SAMPLE_ROWS, seeded
from kan_kernels.data.tables import Table, as_tensor
from kan_kernels.layers.base import Device
from kan_kernels.layers.stack import KANStack


def create_dataset(
    f: Callable[[Tensor], Table],
    n_var: int = 2,
    ranges: Table = (-1, 1),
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

    Args:
        f: maps `(rows, n_var)` points to a label or a row of labels for each.
        ranges: one `(low, high)` pair, or one per variable.
        train_num, test_num: the numbers of rows.
        seed: None draws the points from torch's generator.
        f_mode: "row" gives f the points' transpose, so that `x[0]` is the first variable.
        normalize_input, normalize_label: whether to standardise them by the training rows.

    Example:
        >>> data = kk.create_dataset(lambda x: x.sum(1), n_var=3, train_num=50)
        >>> data["train_input"].shape, data["train_label"].shape
        (torch.Size([50, 3]), torch.Size([50, 1]))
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


def points_for(stack: KANStack, x: Data | None = None) -> Tensor:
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
    points[:, stack.input_id] = first.denormalise(low.lerp(high, shares))
    defined = stack.activations(points)[-1].isfinite().all(1)  # a formula may not be, in a corner
    if not defined.any():
        raise ValueError("the model is not finite anywhere on its grid; pass some data as x")
    return points[defined]
