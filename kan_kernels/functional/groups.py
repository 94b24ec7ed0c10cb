"""Splines that a group of inputs share."""

import torch
from torch import Tensor

from kan_kernels.backends.choice import request
from kan_kernels.bases.bspline import basis_kind
from kan_kernels.bases.options import SILU, EdgeOptions, compute_dtype
from kan_kernels.functional.activations import Activation, activate, fused_activation
from kan_kernels.functional.arguments import run_layer
from kan_kernels.functional.splines import spline_sizes
from kan_kernels.ops.checks import check_float, check_tensor
from kan_kernels.ops.groups import group_sizes, groups


def group_spline(
    x: Tensor,
    knots: Tensor,
    coefficients: Tensor,
    base_weight: Tensor | None = None,
    *,
    base_activation: Activation = "silu",
    outside: str = "linear",
) -> Tensor:
    """A learnable activation, with one φ for each group of inputs.

    `φ(x) = base_weight · base_activation(x) + Σ_c coefficients[c] · B_c(x)`.

    Args:
        x: `(..., in)`, as is the result. The groups are consecutive inputs, split as by
            `torch.tensor_split`.
        knots: `(groups, G + 2k + 1)`.
        coefficients: `(groups, G + k)`.
        base_weight: `(groups,)`.
        base_activation: a name such as "silu" or "identity", or a callable.
        outside: beyond the grid, "linear" continues each spline's tangent, and "taper" fades it.

    Example:
        >>> knots, coefficients = torch.arange(4.0)[None], torch.tensor([[10.0, 20.0]])
        >>> kk.functional.group_spline(torch.tensor([1.0, 1.5]), knots, coefficients)
        tensor([10., 15.])
    """
    check_float("x", x)
    check_float("coefficients", coefficients)
    check_float("knots", knots)
    if coefficients.dim() != 2:
        raise ValueError(
            f"coefficients must have shape (groups, G + k), got {tuple(coefficients.shape)}"
        )
    count, degree = spline_sizes(knots, coefficients.detach().unsqueeze(2))
    if x.dim() == 0 or x.size(-1) < count:
        raise ValueError(f"x must have at least {count} features, one per group")
    settings = (knots, basis_kind(outside), degree, base_activation)
    return run_layer(_group_rows, x, x.size(-1), (coefficients, base_weight), settings)


def _group_rows(
    x: Tensor,
    coefficients: Tensor,
    base_weight: Tensor | None,
    knots: Tensor,
    kind: int,
    degree: int,
    activation: Activation,
) -> Tensor:
    fused = fused_activation(activation)
    backend, options = request(knots), EdgeOptions(kind, degree, fused or SILU)
    own_base = None if fused is None else base_weight
    knots = knots.to(compute_dtype(x.dtype))
    y = groups(backend, options, x, None, knots, coefficients, None, own_base, None)
    if base_weight is None or fused is not None:
        return y
    check_tensor("base_weight", base_weight, coefficients.shape[:1], y.dtype, y.device)
    sizes = group_sizes(x.shape[1], len(knots))
    weights = torch.cat([weight.expand(n) for weight, n in zip(base_weight, sizes, strict=True)])
    return y.addcmul(activate(activation, x).to(y.dtype), weights)
