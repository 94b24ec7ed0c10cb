"""Tests of how the inputs of a model, or of any torch function, combine."""

from kan_kernels.plots.tree import plot_tree
from kan_kernels.symbolic.structure import (
    detect_separability,
    test_general_separability,
    test_separability,
    test_symmetry,
    test_symmetry_var,
)

__all__ = [
    "detect_separability",
    "plot_tree",
    "test_general_separability",
    "test_separability",
    "test_symmetry",
    "test_symmetry_var",
]
