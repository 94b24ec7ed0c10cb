"""Gaussian bumps on an even grid, as in FastKAN."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.bases.arguments import finite_range, positive_int
from kan_kernels.bases.base import FusedBasis, Support
from kan_kernels.bases.bspline import even_knots
from kan_kernels.bases.options import GAUSSIAN, EdgeOptions

_FAR = 40  # spacings from a centre, beyond which exp gives 0 in any dtype
_WINDOW = 10  # centres, outside which the values are below the rounding error of float32


class Gaussian(FusedBasis):
    """`exp(-((x - centre) / h)²)` for evenly spaced centres with spacing h.

    Args:
        num_grids: the number of centres, at least 2.
        grid_range: the first and the last centre.

    Example:
        >>> kk.bases.Gaussian(3, (-1, 1))(torch.tensor(0.0))
        tensor([0.3679, 1.0000, 0.3679])
    """

    numbers = (GAUSSIAN,)
    degrees = range(1)

    def __init__(self, num_grids: int = 8, grid_range: tuple[float, float] = (-2.0, 2.0)) -> None:
        super().__init__()
        self.size = positive_int("num_grids", num_grids, least=2)
        self.grid_range = finite_range("grid_range", grid_range)
        self.options = EdgeOptions(GAUSSIAN, 0)

    def extra_repr(self) -> str:
        return f"num_grids={self.size}, grid_range={self.grid_range}"

    def knots(self, dtype: torch.dtype) -> Tensor:
        return even_knots(self.size - 1, 0, self.grid_range, dtype)[0]

    def initial_scales(self) -> Tensor:
        return torch.full((self.size,), 0.5, device="cpu")

    @staticmethod
    def least_knots(degree: int) -> int:
        return 2

    @staticmethod
    def window(degree: int, size: int) -> int:
        return min(size, _WINDOW)

    @staticmethod
    def evaluate(options: EdgeOptions, x: Tensor, knots: Tensor) -> Tensor:
        x = x.unsqueeze(-1)
        distance = ((x - knots) / _spacing(knots)).clamp(-_FAR, _FAR)
        return torch.exp(-distance * distance) + 0 * x  # an infinite x is not a far-away one

    @staticmethod
    def support(options: EdgeOptions, x: Tensor, knots: Tensor) -> Support:
        """Derivative n of `exp(-d²)` is `(-1)ⁿ Hₙ(d) exp(-d²)`, with Hermite's polynomials Hₙ."""
        spacing = _spacing(knots)
        distance = (x.unsqueeze(-1) - knots).div_(spacing).clamp_(-_FAR, _FAR)
        # Subnormal numbers would slow exp, and the product after it, many times over.
        least = torch.finfo(x.dtype).tiny ** 0.5
        values = distance.square().neg_().clamp_(min=math.log(least) - 1).exp_()
        values = F.threshold(values, least, 0, inplace=True).add_(0 * x.unsqueeze(-1))
        before = values
        for n in range(options.derivative):
            values, before = -2 / spacing * (distance * values + n / spacing * before), values
        return Support(None, values)


def _spacing(centres: Tensor) -> Tensor:
    return (centres[:, -1:] - centres[:, :1]) / (centres.shape[1] - 1)
