"""The function behind each layer."""

from kan_kernels.functional.bases import basis_linear
from kan_kernels.functional.gaussians import gaussian_linear
from kan_kernels.functional.groups import group_spline
from kan_kernels.functional.radial import rbf, rbf_linear
from kan_kernels.functional.splines import bspline_basis, kan_linear
from kan_kernels.functional.statistics import edge_statistics, sparsity_penalty

__all__ = [
    "basis_linear",
    "bspline_basis",
    "edge_statistics",
    "gaussian_linear",
    "group_spline",
    "kan_linear",
    "rbf",
    "rbf_linear",
    "sparsity_penalty",
]
