"""The functions that a layer's edges are sums of: their definitions, derivatives and support."""

from kan_kernels.bases.base import Basis, FusedBasis
from kan_kernels.bases.bspline import BSpline
from kan_kernels.bases.fourier import Fourier
from kan_kernels.bases.gaussian import Gaussian
from kan_kernels.bases.polynomials import Chebyshev, Legendre

__all__ = ["BSpline", "Basis", "Chebyshev", "Fourier", "FusedBasis", "Gaussian", "Legendre"]
