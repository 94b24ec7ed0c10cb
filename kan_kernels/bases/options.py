"""The static settings of the kernels.

Every field is an integer, so settings cross the dispatcher and the C++ binding unchanged.
`csrc/basis/options.h` gives the same numbers.
"""

from typing import NamedTuple

import torch

LINEAR_SPLINE = 0  # a B-spline continued by its tangent outside the grid
TAPERED_SPLINE = 1  # a B-spline that fades to zero over the extra knots
GAUSSIAN = 2  # one bump per entry of `knots`, as wide as their mean spacing
CHEBYSHEV = 3  # T_0 to T_degree of tanh(x); this basis and those below read no knots
LEGENDRE = 4  # P_0 to P_degree of tanh(x)
FOURIER = 5  # cos(kx) for k from 1 to `degree`, then sin(kx)

SILU = 0
IDENTITY = 1

MAX_DEGREE = 5  # of a spline
MAX_GLOBAL_DEGREE = 64  # of the bases without knots; float32 keeps four digits of T_64


class EdgeOptions(NamedTuple):
    basis: int
    degree: int  # 0 for GAUSSIAN
    activation: int = SILU  # read only when there is a base weight
    derivative: int = 0  # how often the basis and the activation are differentiated by x

    def differentiated(self, times: int = 1) -> "EdgeOptions":
        return EdgeOptions(self.basis, self.degree, self.activation, self.derivative + times)

    def basis_count(self, knot_count: int) -> int:
        if self.basis in (CHEBYSHEV, LEGENDRE):
            return self.degree + 1
        if self.basis == FOURIER:
            return 2 * self.degree
        return knot_count if self.basis == GAUSSIAN else knot_count - self.degree - 1


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of knots, basis values and sums: never less than float32."""
    return torch.float64 if dtype is torch.float64 else torch.float32


RBF_KERNELS = ("gaussian", "inverse_quadratic", "inverse_multiquadric")


class RbfOptions(NamedTuple):
    kernel: int  # an index into RBF_KERNELS
