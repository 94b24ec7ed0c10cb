"""The checks of shape, dtype and device that stand before every kernel."""

import torch
from torch import Tensor

from kan_kernels.bases.options import IDENTITY, SILU, EdgeOptions, compute_dtype
from kan_kernels.bases.registry import FUSED_BASES

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_float(name: str, value: object) -> None:
    dtype = getattr(value, "dtype", None)
    if dtype not in FLOAT_DTYPES:
        got = f"dtype {dtype}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a float32, float64, bfloat16 or float16 tensor, got {got}")


def check_tensor(
    name: str, value: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if getattr(value, "dtype", None) is not dtype:
        check_float(name, value)
        raise TypeError(f"{name} has dtype {value.dtype}, but the other tensors call for {dtype}")
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")
    if value.device != device:
        raise ValueError(f"{name} is on device {value.device}, but the weights on {device}")


def check_rows(x: Tensor, in_features: int, dtype: torch.dtype, device: torch.device) -> None:
    shape = x.shape
    if len(shape) != 2 or shape[1] != in_features:
        raise ValueError(
            f"x must have {in_features} features in its last dimension, got shape {tuple(shape)}"
        )
    check_x_like(x, dtype, device)


def check_x_like(x: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """Check x against weights of that dtype. Half-precision ones take float32 too, for autocast."""
    if x.dtype is not dtype and x.dtype is not compute_dtype(dtype):
        raise TypeError(f"x has dtype {x.dtype}, but the weights {dtype}: convert one with .to()")
    if x.device != device:
        raise ValueError(f"x is on device {x.device}, but the weights on {device}")


def check_basis(options: EdgeOptions, knots: Tensor) -> tuple[int, int]:
    """Check that the options and knots describe a basis; return its inputs and its size."""
    basis = FUSED_BASES.get(options.basis)
    if (
        basis is None
        or options.degree not in basis.degrees
        or options.activation not in (SILU, IDENTITY)
        or options.derivative < 0
    ):
        raise ValueError(f"no kernel takes {options}")
    shape, least = knots.shape, basis.least_knots(options.degree)
    if len(shape) != 2 or shape[0] < 1 or shape[1] < least:
        raise ValueError(
            f"knots must have shape (in, n), with at least 1 input and {least} knots for degree "
            f"{options.degree}, got {tuple(shape)}"
        )
    return shape[0], options.basis_count(shape[1])


def check_edges(
    options: EdgeOptions,
    x: Tensor,
    knots: Tensor,
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
) -> tuple[int, int]:
    """Check that the tensors describe a layer of edges and its rows; return its in and out."""
    edges = check_weights(options, knots, coefficients, scale, base_weight)
    check_rows(x, edges[0], coefficients.dtype, coefficients.device)
    return edges


def check_weights(
    options: EdgeOptions,
    knots: Tensor,
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
) -> tuple[int, int]:
    """Check that the tensors describe a layer of edges; return its in and out."""
    in_features, count = check_basis(options, knots)
    shape, dtype, device = coefficients.shape, coefficients.dtype, coefficients.device
    if len(shape) != 3 or shape[0] != in_features or shape[1] != count or shape[2] < 1:
        raise ValueError(
            f"coefficients must have a non-empty shape ({in_features}, {count}, out), "
            f"got {tuple(shape)}"
        )
    if knots.dtype is not compute_dtype(dtype) or dtype not in FLOAT_DTYPES:
        check_float("coefficients", coefficients)
        raise TypeError(f"knots have dtype {knots.dtype}, but the weights {dtype}")
    if knots.device != device:
        raise ValueError(f"knots is on device {knots.device}, but the weights on {device}")
    edges = (in_features, shape[2])
    if scale is not None:
        check_tensor("spline_scale", scale, edges, dtype, device)
    if base_weight is not None:
        check_tensor("base_weight", base_weight, edges, dtype, device)
    return edges


def check_centres(centres: Tensor, log_sigmas: Tensor) -> None:
    check_float("centres", centres)
    check_float("log_sigmas", log_sigmas)
    shape = centres.shape
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"centres must have a non-empty shape (out, in), got {tuple(shape)}")
    widths = shape if log_sigmas.dim() == 2 else shape[:1]
    check_tensor("log_sigmas", log_sigmas, widths, centres.dtype, centres.device)
