"""Radial basis functions of `d[b,o] = Σ_i (x[b,i] - centres[o,i])² / exp(log_sigmas)`."""

import torch
from torch import Tensor

from kan_kernels.bases.options import RbfOptions, compute_dtype
from kan_kernels.bases.radial import profile


def forward(
    options: RbfOptions,
    x: Tensor,  # (batch, in)
    centres: Tensor,  # (out, in)
    log_sigmas: Tensor,  # (out,) or (out, in)
) -> Tensor:
    dtype = compute_dtype(x.dtype)
    x = x.to(dtype)
    inverse_widths = torch.exp(-0.5 * log_sigmas.to(dtype)).view(len(centres), -1)
    distance = ((x.unsqueeze(1) - centres.to(dtype)) * inverse_widths).square().sum(-1)
    y = profile(options, distance)
    return (y + (0 * x).sum(1, keepdim=True)).to(centres.dtype)  # an infinite x is not a far one
