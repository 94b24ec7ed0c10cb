"""What each edge does over a batch, and the sparsity penalty made from that."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.backends.choice import request
from kan_kernels.backends.reference import edge_sums as reference_sums
from kan_kernels.backends.tracing import without_autocast
from kan_kernels.bases.bspline import basis_kind
from kan_kernels.bases.options import SILU, EdgeOptions, compute_dtype
from kan_kernels.functional.activations import Activation, activate, fused_activation
from kan_kernels.functional.arguments import check_input
from kan_kernels.functional.splines import spline_sizes
from kan_kernels.ops.checks import check_float
from kan_kernels.ops.edge_sums import edge_sums


class EdgeStatistics(NamedTuple):
    """Each is `(in, out)`, in at least float32."""

    mean_abs: Tensor  # the mean of |φ(x)| over the batch
    mean: Tensor
    std: Tensor  # without Bessel's correction


def edge_statistics(
    x: Tensor,
    knots: Tensor,
    coefficients: Tensor,
    spline_scale: Tensor | None = None,
    base_weight: Tensor | None = None,
    *,
    base_activation: Activation = "silu",
    outside: str = "linear",
) -> EdgeStatistics:
    """Differentiable statistics of every edge of `kan_linear`, over all rows of x.

    Args:
        x: `(..., in)`. The other arguments are those of `kan_linear`.

    Returns:
        `mean_abs`, `mean` and `std`, each `(in, out)`.

    Example:
        >>> knots, coefficients = torch.arange(4.0)[None], torch.tensor([[[10.0], [20.0]]])
        >>> kk.functional.edge_statistics(torch.tensor([[1.0], [2.0]]), knots, coefficients).std
        tensor([[5.]])
    """
    in_features, degree = spline_sizes(knots, coefficients)
    check_float("knots", knots)
    check_float("coefficients", coefficients)
    check_input(x, in_features, coefficients)
    rows = x.reshape(-1, x.shape[-1])
    if rows.shape[0] == 0:
        raise ValueError(f"x must have at least one row, got shape {tuple(x.shape)}")
    fused = fused_activation(base_activation)
    options = EdgeOptions(basis_kind(outside), degree, SILU if fused is None else fused)
    unfused = fused is None and base_weight is not None
    activation = partial(activate, base_activation)
    obstacle = "only the silu and identity activations are fused" if unfused else None
    backend = request(knots, obstacle)
    weights = (knots.to(compute_dtype(x.dtype)), coefficients, spline_scale, base_weight)

    def sums_over(rows: Tensor, pivot: Tensor) -> Tensor:
        if unfused:
            edge_sums.check(options, (rows, *weights, pivot))
            return reference_sums.forward(options, rows, *weights, pivot, activation)
        return edge_sums(backend, options, rows, *weights, pivot)

    with without_autocast(x):
        with torch.no_grad():
            zeros = weights[0].new_zeros(coefficients.shape[::2])
            pivot = sums_over(rows.mean(0, keepdim=True), zeros)[1].detach()  # φ at the mean x
        sums = sums_over(rows, pivot)
    mean_abs, shift, mean_square = (sums / rows.shape[0]).unbind()
    variance = mean_square - shift.square()
    flat = variance <= 0  # the square root's slope is infinite there
    std = variance.masked_fill(flat, 1).sqrt().masked_fill(flat, 0)
    return EdgeStatistics(mean_abs, pivot + shift, std)


def sparsity_penalty(scores: Tensor, lamb_l1: float = 1.0, lamb_entropy: float = 2.0) -> Tensor:
    """`lamb_l1 · Σ scores + lamb_entropy · H`, where H is the entropy of the scores' shares.

    Args:
        scores: of any shape and not negative, such as each edge's `mean_abs`.
        lamb_l1: the weight of their sum.
        lamb_entropy: the weight of their entropy, which is least when one score has it all.

    Example:
        >>> kk.functional.sparsity_penalty(torch.tensor([3.0, 0.0]))
        tensor(3.)
    """
    tiny = torch.finfo(scores.dtype).tiny ** 0.25  # keeps gradients finite at a score of zero
    total = scores.sum()
    shares = scores / (total + tiny)
    return lamb_l1 * total - lamb_entropy * (shares * (shares + tiny).log()).sum()
