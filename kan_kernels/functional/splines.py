"""The B-spline basis and the KAN layer as functions."""

from torch import Tensor

from kan_kernels.backends.choice import request
from kan_kernels.bases.bspline import basis_kind, check_spline_order
from kan_kernels.bases.options import (
    MAX_DEGREE,
    SILU,
    EdgeOptions,
    compute_dtype,
)
from kan_kernels.functional.activations import Activation, activate, fused_activation
from kan_kernels.functional.arguments import (
    check_width,
    is_ready,
    map_rows,
    run_layer,
)
from kan_kernels.ops.basis import basis
from kan_kernels.ops.checks import check_basis, check_float, check_tensor
from kan_kernels.ops.edges import edges


def bspline_basis(x: Tensor, knots: Tensor, spline_order: int, *, outside: str = "taper") -> Tensor:
    """Every B-spline of degree `spline_order` at x.

    Args:
        x: `(..., in)`. The result is `(..., in, G + k)`.
        knots: `(in, G + 2k + 1)`. A row must not decrease; that is not checked per call.
        spline_order: the degree k, from 1 to 5.
        outside: "taper" is the textbook basis. "linear" continues each function's tangent beyond
            the grid, as `kan_linear` does by default.

    Example:
        >>> kk.functional.bspline_basis(torch.tensor([1.5]), torch.arange(5.0)[None], 1)
        tensor([[0.5000, 0.5000, 0.0000]])
    """
    check_float("x", x)
    spline_order = check_spline_order(spline_order)
    check_float("knots", knots)
    options = EdgeOptions(basis_kind(outside), spline_order)
    in_features, _ = check_basis(options, knots)
    check_width(x, in_features)
    return map_rows(basis_rows, x, (knots, options))


def kan_linear(
    x: Tensor,
    knots: Tensor,
    coefficients: Tensor,
    spline_scale: Tensor | None = None,
    base_weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    base_activation: Activation = "silu",
    outside: str = "linear",
) -> Tensor:
    """`y[o] = bias[o] + Σ_i φ[i,o](x[i])`, with a spline φ on every edge.

    `φ(x) = base_weight · base_activation(x) + spline_scale · Σ_c coefficients[c] · B_c(x)`.

    Args:
        x: `(..., in)`. The result is `(..., out)`.
        knots: `(in, G + 2k + 1)`.
        coefficients: `(in, G + k, out)`. The degree k follows from this shape and the knots'.
        spline_scale: `(in, out)`.
        base_weight: `(in, out)`.
        bias: `(out,)`.
        base_activation: a name such as "silu" or "identity", or a callable.
        outside: beyond the grid, "linear" continues each spline's tangent, and "taper" fades it.

    Example:
        >>> knots, coefficients = torch.arange(4.0)[None], torch.tensor([[[10.0], [20.0]]])
        >>> kk.functional.kan_linear(torch.tensor([1.5]), knots, coefficients)
        tensor([15.])
    """
    in_features, degree = spline_sizes(knots, coefficients)
    kind = basis_kind(outside)
    if is_ready(x, coefficients):
        return edge_rows(
            x, coefficients, spline_scale, base_weight, bias, knots, kind, degree, base_activation
        )
    check_float("coefficients", coefficients)
    weights = (coefficients, spline_scale, base_weight, bias)
    return run_layer(edge_rows, x, in_features, weights, (knots, kind, degree, base_activation))


def basis_rows(x: Tensor, knots: Tensor, options: EdgeOptions) -> Tensor:
    return basis(request(knots), options, x, knots.to(compute_dtype(x.dtype)))


def edge_rows(
    x: Tensor,
    coefficients: Tensor,
    scale: Tensor | None,
    base_weight: Tensor | None,
    bias: Tensor | None,
    knots: Tensor,
    kind: int,
    degree: int,
    activation: Activation,
) -> Tensor:
    backend = request(knots)
    dtype = compute_dtype(x.dtype)
    if knots.dtype is not dtype:
        check_float("knots", knots)
        knots = knots.to(dtype)
    fused = fused_activation(activation)
    if fused is not None:
        options = EdgeOptions(kind, degree, fused)
        return edges(backend, options, x, None, knots, coefficients, scale, base_weight, bias)
    y = edges(
        backend, EdgeOptions(kind, degree, SILU), x, None, knots, coefficients, scale, None, bias
    )
    if base_weight is None:
        return y
    check_tensor("base_weight", base_weight, coefficients.shape[::2], y.dtype, y.device)
    return y.addmm(activate(activation, x).to(y.dtype), base_weight)


def spline_sizes(knots: Tensor, coefficients: Tensor) -> tuple[int, int]:
    """The inputs and the degree of the layer of splines that these tensors describe."""
    if not (isinstance(knots, Tensor) and isinstance(coefficients, Tensor)):
        check_float("coefficients", coefficients)
        check_float("knots", knots)
    shape, knots_shape = coefficients.shape, knots.shape
    if len(shape) != 3 or len(knots_shape) != 2 or shape[0] != knots_shape[0] or 0 in shape:
        raise ValueError(
            "knots and coefficients must have non-empty shapes (in, G + 2k + 1) and "
            f"(in, G + k, out), got {tuple(knots_shape)} and {tuple(shape)}"
        )
    in_features, count, _ = shape
    degree = knots_shape[1] - count - 1
    if not 1 <= degree <= MAX_DEGREE or count <= degree:
        raise ValueError(
            f"{knots_shape[1]} knots and {count} coefficients per edge give spline_order "
            f"{degree} and grid size {count - degree}; the order must be 1 to {MAX_DEGREE} "
            "and the size at least 1"
        )
    return in_features, int(degree)
