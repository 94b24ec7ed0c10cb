"""The RBF layer as functions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.backends.choice import request
from kan_kernels.bases.options import RBF_KERNELS, RbfOptions
from kan_kernels.functional.arguments import run_layer
from kan_kernels.ops.checks import check_centres
from kan_kernels.ops.rbf import chunk_rows
from kan_kernels.ops.rbf import rbf as rbf_op
from kan_kernels.ops.rbf_readout import check_readout
from kan_kernels.ops.rbf_readout import rbf_readout as readout_op


def rbf(x: Tensor, centres: Tensor, log_sigmas: Tensor, *, kernel: str = "gaussian") -> Tensor:
    """One radial function of `d[o] = Σ_i (x[i] - centres[o,i])² / exp(log_sigmas)` per centre.

    Args:
        x: `(..., in)`. The result is `(..., out)`.
        centres: `(out, in)`.
        log_sigmas: `(out,)`, or `(out, in)` for a width per input.
        kernel: "gaussian" gives `exp(-d)`, "inverse_quadratic" `1 / (1 + d)`, and
            "inverse_multiquadric" `1 / sqrt(1 + d)`.

    Example:
        >>> kk.functional.rbf(torch.zeros(2), torch.eye(2), torch.zeros(2))
        tensor([0.3679, 0.3679])
    """
    check_centres(centres, log_sigmas)
    return run_layer(
        _rbf_rows, x, centres.shape[1], (centres, log_sigmas), (rbf_options(kernel),), cast=False
    )


def rbf_linear(
    x: Tensor,
    centres: Tensor,
    log_sigmas: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel: str = "gaussian",
) -> Tensor:
    """`F.linear(rbf(x, centres, log_sigmas), weight, bias)`, without a batch x centres tensor.

    Args:
        x: `(..., in)`. The result is `(..., out)`.
        centres: `(n, in)`.
        log_sigmas: `(n,)` or `(n, in)`.
        weight: `(out, n)`.
        bias: `(out,)`.
        kernel: as for `rbf`.

    Example:
        >>> kk.functional.rbf_linear(torch.zeros(2), torch.eye(2), torch.zeros(2), torch.ones(1, 2))
        tensor([0.7358])
    """
    check_centres(centres, log_sigmas)
    check_readout(centres, weight, bias)
    weights = (centres, log_sigmas, weight, bias)
    return run_layer(
        _readout_rows, x, centres.shape[1], weights, (rbf_options(kernel),), cast=False
    )


def rbf_options(kernel: str) -> RbfOptions:
    if kernel not in RBF_KERNELS:
        raise ValueError(f"kernel must be one of {', '.join(RBF_KERNELS)}; got {kernel!r}")
    return RbfOptions(RBF_KERNELS.index(kernel))


def _rbf_rows(x: Tensor, centres: Tensor, log_sigmas: Tensor, options: RbfOptions) -> Tensor:
    return rbf_op(request(), options, x, centres, log_sigmas)


def _readout_rows(
    x: Tensor,
    centres: Tensor,
    log_sigmas: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: RbfOptions,
) -> Tensor:
    backend = request()
    if not torch.compiler.is_compiling() and x.shape[0] <= chunk_rows(centres) and x.itemsize >= 4:
        # One chunk is cheaper to keep than to make again in the backward pass.
        return F.linear(rbf_op(backend, options, x, centres, log_sigmas), weight, bias)
    return readout_op(backend, options, x, centres, log_sigmas, weight, bias)
