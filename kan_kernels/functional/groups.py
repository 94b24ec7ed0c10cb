"""Splines that a group of inputs share."""

import torch
from torch import Tensor

from kan_kernels.bases.bspline import basis_kind
from kan_kernels.bases.options import EdgeOptions, compute_dtype
from kan_kernels.functional.activations import Activation, activate
from kan_kernels.functional.arguments import check_device, run_layer
from kan_kernels.functional.splines import basis_rows, edge_rows, spline_sizes
from kan_kernels.ops.checks import check_float, check_tensor

_MOST_DENSE_VALUES = 1 << 18  # up to which one dense basis is quicker than a call per group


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
    if coefficients.dim() != 2:
        raise ValueError(
            f"coefficients must have shape (groups, G + k), got {tuple(coefficients.shape)}"
        )
    if base_weight is not None:
        like = (coefficients.shape[:1], coefficients.dtype, coefficients.device)
        check_tensor("base_weight", base_weight, *like)
    edges = (
        coefficients.unsqueeze(2),
        None,
        None if base_weight is None else base_weight.unsqueeze(1),
    )
    groups, degree = spline_sizes(knots, edges[0])
    check_device("knots", knots, coefficients)
    if x.dim() == 0 or x.size(-1) < groups:
        raise ValueError(f"x must have at least {groups} features, one per group")
    settings = (knots, basis_kind(outside), degree, base_activation)
    return run_layer(_group_rows, x, x.size(-1), edges, settings)


def _group_rows(
    x: Tensor,
    coefficients: Tensor,
    scale: None,
    base_weight: Tensor | None,
    knots: Tensor,
    kind: int,
    degree: int,
    activation: Activation,
) -> Tensor:
    groups = len(knots)
    size, larger = divmod(int(x.shape[1]), groups)
    sizes = [size + (group < larger) for group in range(groups)]
    if (
        not torch.compiler.is_compiling()
        and x.numel() * coefficients.shape[1] <= _MOST_DENSE_VALUES
    ):
        inputs = torch.arange(x.shape[1], device=x.device)
        group = torch.maximum(inputs // (size + 1), (inputs - larger) // size)
        wide = x.to(compute_dtype(x.dtype))
        dense = basis_rows(wide, knots[group], EdgeOptions(kind, degree))
        y = (dense * coefficients[group, :, 0]).sum(2)
        if base_weight is not None:
            y = y.addcmul(activate(activation, x).to(y.dtype), base_weight[group, 0])
        return y.to(coefficients.dtype)

    # Each group is a layer of one edge, whose samples are all of the group's values.
    parts = x.split(sizes, 1)
    bases = [None] * groups if base_weight is None else base_weight.split(1)
    return torch.cat(
        [
            edge_rows(
                part.reshape(-1, 1), own, scale, base, None, row, kind, degree, activation
            ).view(part.shape)
            for part, own, base, row in zip(
                parts, coefficients.split(1), bases, knots.split(1), strict=True
            )
        ],
        1,
    )
