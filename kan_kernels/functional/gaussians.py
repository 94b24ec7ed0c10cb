"""The FastKAN layer as a function."""

from torch import Tensor

from kan_kernels.bases.options import GAUSSIAN
from kan_kernels.functional.activations import Activation
from kan_kernels.functional.arguments import check_device, run_layer
from kan_kernels.functional.splines import edge_rows
from kan_kernels.ops.checks import check_float


def gaussian_linear(
    x: Tensor,
    centres: Tensor,
    coefficients: Tensor,
    bias: Tensor | None = None,
    base_weight: Tensor | None = None,
    *,
    base_activation: Activation = "silu",
) -> Tensor:
    """`y[o] = bias[o] + Σ_i Σ_g coefficients[i,g,o] · exp(-((x[i] - centres[g]) / h)²)`.

    Args:
        x: `(..., in)`. The result is `(..., out)`.
        centres: `(n,)`, at least two. They must rise evenly, with spacing h; that is not checked
            per call.
        coefficients: `(in, n, out)`.
        bias: `(out,)`.
        base_weight: `(in, out)`; it adds `base_activation(x) @ base_weight`.
        base_activation: a name such as "silu" or "identity", or a callable.

    Example:
        >>> kk.functional.gaussian_linear(torch.zeros(1), torch.arange(2.0), torch.ones(1, 2, 1))
        tensor([1.3679])
    """
    check_float("centres", centres)
    check_float("coefficients", coefficients)
    shape = coefficients.shape
    if len(shape) != 3 or centres.shape != shape[1:2] or shape[1] < 2 or 0 in shape:
        raise ValueError(
            "centres and coefficients must have shapes (n,) and (in, n, out), with n at least 2, "
            f"got {tuple(centres.shape)} and {tuple(shape)}"
        )
    check_device("centres", centres, coefficients)
    settings = (centres.expand(shape[:2]), GAUSSIAN, 0, base_activation)
    return run_layer(edge_rows, x, shape[0], (coefficients, None, base_weight, bias), settings)
