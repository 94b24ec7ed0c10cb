"""Cosines and sines of whole multiples of x."""

import torch
from torch import Tensor

from kan_kernels.bases.base import GlobalBasis, Support
from kan_kernels.bases.options import FOURIER, EdgeOptions


class Fourier(GlobalBasis):
    """`cos(kx)` for k from 1 to `frequencies`, and then `sin(kx)` for the same k.

    The period is 2π. The layer's bias stands for the constant term.

    Args:
        frequencies: the highest k, from 1 to 64. The basis has twice as many functions.

    Example:
        >>> kk.bases.Fourier(2)(torch.tensor(0.5))
        tensor([0.8776, 0.5403, 0.4794, 0.8415])
    """

    numbers = (FOURIER,)

    def __init__(self, frequencies: int) -> None:
        super().__init__("frequencies", frequencies)
        self.frequencies = self.options.degree

    def extra_repr(self) -> str:
        return f"frequencies={self.frequencies}"

    def initial_scales(self) -> Tensor:
        frequencies = torch.arange(1, self.frequencies + 1, device="cpu").repeat(2)
        return self.scales_by_frequency(frequencies, linear=self.frequencies)

    @staticmethod
    def evaluate(options: EdgeOptions, x: Tensor, knots: Tensor) -> Tensor:
        fixed = x.detach()
        angles = (_reduced(fixed) + (x - fixed)).unsqueeze(-1) * _frequencies(options, x)
        return torch.cat([angles.cos(), angles.sin()], -1)

    @staticmethod
    def support(options: EdgeOptions, x: Tensor, knots: Tensor) -> Support:
        """Each derivative is a quarter turn further, and k times larger."""
        frequencies, order = _frequencies(options, x), options.derivative
        angles = _reduced(x).unsqueeze(-1) * frequencies
        cosines, sines = angles.cos(), angles.sin_()
        values = torch.stack([sines.neg_(), cosines] if order % 2 else [cosines, sines], -2)
        if order:
            values *= (-1) ** (order // 2) * frequencies**order
        return Support(None, values.flatten(-2))


def _frequencies(options: EdgeOptions, x: Tensor) -> Tensor:
    return torch.arange(1, options.degree + 1, dtype=x.dtype, device=x.device)


def _reduced(x: Tensor) -> Tensor:
    """The same angle between -π and π, whose multiples neither overflow nor lose digits."""
    return torch.atan2(x.sin(), x.cos())
