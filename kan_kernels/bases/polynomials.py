"""The Chebyshev and Legendre polynomials of tanh(x)."""

import math

import torch
from torch import Tensor

from kan_kernels.bases.base import GlobalBasis, Support
from kan_kernels.bases.options import CHEBYSHEV, LEGENDRE, EdgeOptions

Series = list[Tensor]  # the Taylor coefficients of a function of x, from order 0


class _TanhPolynomials(GlobalBasis):
    def __init__(self, degree: int) -> None:
        super().__init__("degree", degree)
        self.degree = self.options.degree

    def extra_repr(self) -> str:
        return f"degree={self.degree}"

    def initial_scales(self) -> Tensor:
        return self.scales_by_frequency(torch.arange(self.size, device="cpu"), linear=1)

    @staticmethod
    def evaluate(options: EdgeOptions, x: Tensor, knots: Tensor) -> Tensor:
        return torch.stack(_recurrence(options, [x.tanh()], x), -1)

    @staticmethod
    def support(options: EdgeOptions, x: Tensor, knots: Tensor) -> Support:
        tanh = [x.tanh()]
        if options.derivative:
            tanh.append(x.cosh().pow_(-2))  # 1 - tanh² would cancel in the tails
        for n in range(2, options.derivative + 1):
            tanh.append(_product(tanh, tanh, n - 1) / -n)  # since tanh' = 1 - tanh²
        values = torch.stack(_recurrence(options, tanh, x), -1)
        if options.derivative > 1:
            values *= float(math.factorial(options.derivative))
        return Support(None, values)


class Chebyshev(_TanhPolynomials):
    """`T_0(tanh x)` to `T_degree(tanh x)`, with the Chebyshev polynomials of the first kind.

    Args:
        degree: the highest degree, from 1 to 64.

    Example:
        >>> kk.bases.Chebyshev(2)(torch.tensor(0.5))
        tensor([ 1.0000,  0.4621, -0.5729])
    """

    numbers = (CHEBYSHEV,)


class Legendre(_TanhPolynomials):
    """`P_0(tanh x)` to `P_degree(tanh x)`, with the Legendre polynomials, for which `P(1) = 1`.

    Args:
        degree: the highest degree, from 1 to 64.

    Example:
        >>> kk.bases.Legendre(2)(torch.tensor(0.5))
        tensor([ 1.0000,  0.4621, -0.1797])
    """

    numbers = (LEGENDRE,)


def _recurrence(options: EdgeOptions, tanh: Series, x: Tensor) -> list[Tensor]:
    """Run the three-term recurrence on series, and give each polynomial's last coefficient."""
    zero = 0 * x  # NaN where x is infinite, which must not pass for far away
    tanh = [term + zero for term in tanh]
    polynomials = [[zero + (n == 0) for n in range(len(tanh))], tanh]
    for k in range(1, options.degree):
        ratio = k / (k + 1) if options.basis == LEGENDRE else 1
        lower, current = polynomials[-2:]
        raised = (_product(tanh, current, n) for n in range(len(tanh)))
        polynomials.append([a.add(a - b, alpha=ratio) for a, b in zip(raised, lower, strict=True)])
    return [series[-1] for series in polynomials]


def _product(left: Series, right: Series, n: int) -> Tensor:
    """Coefficient n of the product of two series."""
    total = left[n] * right[0]
    for j in range(1, n + 1):
        total = total.addcmul(left[n - j], right[j])
    return total
