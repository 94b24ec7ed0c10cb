"""The function behind each layer."""

from kan_kernels.functional.splines import bspline_basis, kan_linear
from kan_kernels.functional.statistics import edge_statistics, sparsity_penalty

__all__ = ["bspline_basis", "edge_statistics", "kan_linear", "sparsity_penalty"]
