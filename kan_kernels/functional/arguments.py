"""What every layer's function does around its op: checks, leading dimensions and autocast."""

from collections.abc import Callable

import torch
from torch import Tensor

from kan_kernels.backends.tracing import is_autocast, without_autocast
from kan_kernels.ops.checks import check_float


def check_device(name: str, value: Tensor, weights: Tensor) -> None:
    if value.device != weights.device:
        raise ValueError(f"{name} is on device {value.device}, but the weights on {weights.device}")


def check_width(x: Tensor, in_features: int) -> None:
    if x.dim() == 0 or x.size(-1) != in_features:
        got = f"{x.size(-1)} features" if x.is_nested else f"shape {tuple(x.shape)}"
        raise ValueError(f"x must have {in_features} features in its last dimension, got {got}")


def run_layer(
    on_rows: Callable[..., Tensor],
    x: Tensor,
    in_features: int,
    weights: tuple[Tensor | None, ...],
    settings: tuple[object, ...],
    cast: bool = True,
) -> Tensor:
    """Check x, and return `on_rows(rows, *weights, *settings)` with x's leading dimensions.

    Under autocast the weights take the autocast dtype, and the output with them. The rows stay as
    they are, or become float32: rounding them would move samples between a fine grid's intervals.
    Weights that are positions, as centres are, must not be rounded either: `cast=False` runs those
    in float32.
    """
    main = weights[0]
    assert main is not None
    if not check_input(x, in_features, main):
        return map_rows(on_rows, x, weights + settings)
    dtype = torch.get_autocast_dtype(x.device.type) if cast else torch.float32
    x, weights = autocast_inputs(x, weights, dtype)
    with without_autocast(x):
        return map_rows(on_rows, x, weights + settings)


def autocast_inputs(
    x: Tensor, weights: tuple[Tensor | None, ...], dtype: torch.dtype
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """The weights in `dtype`, and x in float32 unless it has that dtype already."""
    weights = tuple(
        weight.to(dtype) if isinstance(weight, Tensor) else weight for weight in weights
    )
    return x if x.dtype is dtype else x.float(), weights


def is_ready(x: Tensor, weights: Tensor) -> bool:
    """Whether x is rows that need no reshaping or casting. The op then makes every check itself."""
    return (
        type(x) is Tensor
        and x.dtype is weights.dtype
        and x.dim() == 2
        and not (x.is_nested or is_autocast(x))
    )


def check_input(x: Tensor, in_features: int, weights: Tensor) -> bool:
    """Check that x suits a layer's `weights`, and tell whether autocast applies to them."""
    if getattr(x, "dtype", None) is not weights.dtype:
        check_float("x", x)
    check_width(x, in_features)
    return check_precision(x, weights)


def check_precision(x: Tensor, weights: Tensor) -> bool:
    """`check_input` for the device and dtype alone, of a floating-point tensor of any shape."""
    if not (x.is_cpu and weights.is_cpu):
        check_device("x", x, weights)
    if is_autocast(x) and torch.float64 not in (x.dtype, weights.dtype):
        return True
    if x.dtype is not weights.dtype:
        raise TypeError(
            f"x has dtype {x.dtype}, but the weights {weights.dtype}: convert one with .to()"
        )
    return False


def map_rows(on_rows: Callable[..., Tensor], x: Tensor, arguments: tuple[object, ...]) -> Tensor:
    """Apply a function of `(batch, in)` rows to `(..., in)`, nested tensors included."""
    if x.is_nested:
        return _map_nested(on_rows, x, arguments)
    if x.dim() == 2:
        return on_rows(x, *arguments)
    y = on_rows(x.reshape(-1, x.shape[-1]), *arguments)
    return y.view(x.shape[:-1] + y.shape[1:])


def _map_nested(on_rows: Callable[..., Tensor], x: Tensor, arguments: tuple[object, ...]) -> Tensor:
    if x.layout is torch.jagged:
        values = map_rows(on_rows, x.values(), arguments)
        return torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths())  # type: ignore[attr-defined]
    parts = x.unbind()
    y = map_rows(on_rows, torch.cat(parts), arguments)
    return torch.nested.as_nested_tensor(list(y.split([len(part) for part in parts])))
