"""Fused Kolmogorov-Arnold layers for PyTorch."""

from kan_kernels import functional
from kan_kernels.backends.forcing import use_backend
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.layers.replace import replace_linear

__version__ = "0.1.0"

__all__ = ["FusedKANLayer", "functional", "replace_linear", "use_backend"]
