"""The class behind each number that `EdgeOptions.basis` can take."""

from kan_kernels.bases.base import FusedBasis
from kan_kernels.bases.bspline import BSpline
from kan_kernels.bases.gaussian import Gaussian

FUSED_BASES: dict[int, type[FusedBasis]] = {
    number: basis for basis in (BSpline, Gaussian) for number in basis.numbers
}
