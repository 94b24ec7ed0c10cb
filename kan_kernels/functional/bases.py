"""A layer of edges on any basis, as a function."""

import torch
from torch import Tensor

from kan_kernels.backends.choice import cannot_serve
from kan_kernels.backends.dense.custom import chunked_product, product
from kan_kernels.backends.forcing import forced_backend
from kan_kernels.backends.tracing import is_recorded
from kan_kernels.bases.base import Basis, FusedBasis
from kan_kernels.bases.options import compute_dtype
from kan_kernels.functional.activations import Activation, activate
from kan_kernels.functional.arguments import run_layer
from kan_kernels.functional.splines import edge_rows
from kan_kernels.ops.checks import check_float, check_tensor


def basis_linear(
    x: Tensor,
    basis: Basis,
    coefficients: Tensor,
    base_weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    base_activation: Activation = "silu",
    knots: Tensor | None = None,
) -> Tensor:
    """`y[o] = bias[o] + Σ_i Σ_c coefficients[i,c,o] · basis(x[i])[c]`, and a base branch.

    Args:
        x: `(..., in)`. The result is `(..., out)`.
        basis: one of `kan_kernels.bases`, or a `Basis` of your own.
        coefficients: `(in, basis.size, out)`.
        base_weight: `(in, out)`; it adds `base_activation(x) @ base_weight`.
        bias: `(out,)`.
        base_activation: a name such as "silu", or a callable.
        knots: for a built-in basis, `(in, knots)` on x's device. The default is the basis's own.

    Example:
        >>> x, coefficients = torch.randn(5, 4), torch.randn(4, 8, 2)
        >>> kk.functional.basis_linear(x, kk.bases.Gaussian(8), coefficients).shape
        torch.Size([5, 2])
    """
    check_float("coefficients", coefficients)
    shape = coefficients.shape
    if len(shape) != 3 or shape[1] != basis.size or 0 in shape:
        raise ValueError(
            f"coefficients must have a non-empty shape (in, {basis.size}, out), got {tuple(shape)}"
        )
    weights = (coefficients, None, base_weight, bias)
    fused = fused_form(basis)
    if fused is None:
        settings = (basis, coefficients.dtype, base_activation)
        return run_layer(_custom_rows, x, shape[0], weights, settings)
    if knots is None:
        knots = fused.knots(compute_dtype(coefficients.dtype)).to(coefficients.device)
        knots = knots.expand(shape[0], -1)
    options = fused.options
    return run_layer(
        edge_rows, x, shape[0], weights, (knots, options.basis, options.degree, base_activation)
    )


def fused_form(basis: Basis) -> FusedBasis | None:
    """The basis, if the kernels compute it. A subclass with its own `forward` is another one."""
    is_fused = isinstance(basis, FusedBasis) and type(basis).forward is FusedBasis.forward
    return basis if is_fused else None  # type: ignore[return-value]


def takes_chunks(basis: Basis) -> bool:
    """Whether a basis without kernels is to be evaluated in chunks here, or all at once."""
    forced = forced_backend()
    if forced not in (None, "dense", "reference"):
        raise cannot_serve(forced, f"{type(basis).__name__} has no fused kernels")
    # Chunks would tie a recorded graph to one batch size, and torch.func refuses checkpoints.
    return not is_recorded() and forced != "reference"


def _custom_rows(
    x: Tensor,
    coefficients: Tensor,
    scale: None,
    base_weight: Tensor | None,
    bias: Tensor | None,
    basis: Basis,
    basis_dtype: torch.dtype,  # the layer's own, which autocast does not change
    activation: Activation,
) -> Tensor:
    multiply = chunked_product if takes_chunks(basis) else product
    y = multiply(basis, x.to(basis_dtype), coefficients)
    if base_weight is not None:
        check_tensor("base_weight", base_weight, coefficients.shape[::2], y.dtype, y.device)
        y = y.addmm(activate(activation, x).to(y.dtype), base_weight)
    if bias is not None:
        check_tensor("bias", bias, coefficients.shape[2:], y.dtype, y.device)
        y = y + bias
    return y
