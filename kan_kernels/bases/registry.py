"""The class behind each number that `EdgeOptions.basis` can take."""

from kan_kernels.bases.base import FusedBasis
from kan_kernels.bases.bspline import BSpline
from kan_kernels.bases.fourier import Fourier
from kan_kernels.bases.gaussian import Gaussian
from kan_kernels.bases.polynomials import Chebyshev, Legendre

FUSED_BASES: dict[int, type[FusedBasis]] = {
    number: basis
    for basis in (BSpline, Gaussian, Chebyshev, Legendre, Fourier)
    for number in basis.numbers
}
