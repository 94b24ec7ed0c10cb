"""The B-spline basis and the KAN layer as functions."""

from torch import Tensor

from kan_kernels.backends.choice import choose
from kan_kernels.bases.bspline import basis_kind, check_spline_order
from kan_kernels.bases.options import (
    MAX_DEGREE,
    SILU,
    EdgeOptions,
    compute_dtype,
)
from kan_kernels.functional.activations import Activation, activate, fused_activation
from kan_kernels.functional.arguments import (
    check_device,
    check_float,
    check_like,
    check_width,
    map_rows,
    run_layer,
)
from kan_kernels.functional.layouts import layout_of, remember
from kan_kernels.ops.basis import basis
from kan_kernels.ops.edges import edges

_DEGREES: dict[bytes, int] = {}  # by the layout of each call on rows that has passed its checks


def bspline_basis(x: Tensor, knots: Tensor, spline_order: int, *, outside: str = "taper") -> Tensor:
    """Every B-spline of degree `spline_order` at x: `(..., in) -> (..., in, G + k)`.

    `knots` is `(in, G + 2k + 1)` and must not decrease along a row; that is not checked per call.
    The default is the textbook basis. `outside="linear"` continues each function's tangent beyond
    the grid, as `kan_linear` does by default.
    """
    check_float("x", x)
    spline_order = check_spline_order(spline_order)
    check_knots_shape(knots, spline_order)
    check_width(x, knots.shape[0])
    check_device("x", x, knots)
    return map_rows(basis_rows, x, (knots, EdgeOptions(basis_kind(outside), spline_order)))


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
    """`y[o] = bias[o] + Σ_i φ[i,o](x[i])`: `(..., in) -> (..., out)`.

    `φ(x) = base_weight · base_activation(x) + spline_scale · Σ_c coefficients[c] · B_c(x)`.
    The shapes are `knots` (in, G + 2k + 1), `coefficients` (in, G + k, out), `spline_scale` and
    `base_weight` (in, out), and `bias` (out,). The degree k follows from the first two.
    """
    kind = basis_kind(outside)
    layout = layout_of((x, knots, coefficients, spline_scale, base_weight, bias))
    if layout and (degree := _DEGREES.get(layout)):
        return edge_rows(
            x, coefficients, spline_scale, base_weight, bias, knots, kind, degree, base_activation
        )
    weights = (coefficients, spline_scale, base_weight, bias)
    in_features, degree = check_spline_weights(knots, *weights)
    y = run_layer(edge_rows, x, in_features, weights, (knots, kind, degree, base_activation))
    if layout and x.dim() == 2:
        remember(_DEGREES, layout, degree)
    return y


def basis_rows(x: Tensor, knots: Tensor, options: EdgeOptions) -> Tensor:
    backend = choose("basis", x, knots, knots)
    return basis(backend, options, x, knots.to(compute_dtype(x.dtype)))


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
    backend = choose("edges", x, coefficients, knots)
    dtype = compute_dtype(x.dtype)
    if knots.dtype is not dtype:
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
    return y.addmm(activate(activation, x).to(y.dtype), base_weight)


def check_knots_shape(knots: Tensor, degree: int) -> None:
    check_float("knots", knots)
    if knots.dim() != 2 or knots.shape[0] < 1 or knots.shape[1] < 2 * degree + 2:
        raise ValueError(
            f"knots must have shape (in, G + {2 * degree + 1}) with in and G at least 1 for "
            f"spline_order {degree}, got {tuple(knots.shape)}"
        )


def check_spline_weights(
    knots: Tensor,
    coefficients: Tensor,
    spline_scale: Tensor | None,
    base_weight: Tensor | None,
    bias: Tensor | None = None,
) -> tuple[int, int]:
    """Check that the tensors describe one layer of splines; return its inputs and degree."""
    check_float("coefficients", coefficients)
    check_float("knots", knots)
    shape, knots_shape = coefficients.shape, knots.shape
    if len(shape) != 3 or len(knots_shape) != 2 or shape[0] != knots_shape[0] or 0 in shape:
        raise ValueError(
            "knots and coefficients must have non-empty shapes (in, G + 2k + 1) and "
            f"(in, G + k, out), got {tuple(knots_shape)} and {tuple(shape)}"
        )
    in_features, count, out_features = shape
    degree = knots_shape[1] - count - 1
    if not 1 <= degree <= MAX_DEGREE or count <= degree:
        raise ValueError(
            f"{knots_shape[1]} knots and {count} coefficients per edge give spline_order "
            f"{degree} and grid size {count - degree}; the order must be 1 to {MAX_DEGREE} "
            "and the size at least 1"
        )
    if not (knots.is_cpu and coefficients.is_cpu):
        check_device("knots", knots, coefficients)
    edges = (in_features, out_features)
    check_like(
        coefficients,
        ("spline_scale", spline_scale, edges),
        ("base_weight", base_weight, edges),
        ("bias", bias, (out_features,)),
    )
    return in_features, int(degree)
