"""What a basis is, and what one with fused kernels adds to that."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from kan_kernels.bases.arguments import positive_int
from kan_kernels.bases.options import MAX_GLOBAL_DEGREE, EdgeOptions, compute_dtype


class Basis(nn.Module):
    """A family of functions of one variable. Every edge of a layer is a weighted sum of them.

    A subclass sets `size`, the number of functions, and defines `forward` in plain torch, from
    `(...)` to `(..., size)`. It must treat each value by itself. It may have parameters, which
    train with the layer, and autograd provides every derivative.

    Example:
        >>> class Powers(kk.bases.Basis):
        ...     size = 3
        ...
        ...     def forward(self, x):
        ...         return torch.stack([x, x**2, x**3], -1)
        >>> kk.BasisKANLayer(4, 2, basis=Powers())(torch.randn(5, 4)).shape
        torch.Size([5, 2])
    """

    size: int

    def forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward(x)")

    def initial_scales(self) -> Tensor:
        """How large each function's coefficients start, relative to an `nn.Linear`'s weights."""
        return torch.full((self.size,), 0.5 * self.size**-0.5, device="cpu")


class Support(NamedTuple):
    """The functions of a basis that are not zero at each point. Both are `(batch, in, window)`."""

    indices: Tensor | None  # None stands for all the functions, in their order
    values: Tensor


class FusedBasis(Basis):
    """A basis that the kernels know by number.

    The kernels see no instance, only `options` and one row of knots for each input. So the
    mathematics is in static methods, which take `(batch, in)` points and `(in, knots)` knots of the
    same dtype.

    Example:
        >>> isinstance(kk.bases.Chebyshev(4), kk.bases.FusedBasis)
        True
    """

    numbers: ClassVar[tuple[int, ...]]  # the values of `options.basis` that mean this class
    degrees: ClassVar[range]  # the values of `options.degree` that its kernels take
    options: EdgeOptions

    def knots(self, dtype: torch.dtype) -> Tensor:
        """One input's knots, on the CPU. A basis that needs none has one, which it never reads."""
        return torch.zeros(1, dtype=dtype, device="cpu")

    def forward(self, x: Tensor) -> Tensor:
        knots = self.knots(compute_dtype(x.dtype)).to(x.device)
        values = self.evaluate(self.options, x.reshape(-1, 1).to(knots.dtype), knots.unsqueeze(0))
        return values.view(*x.shape, self.size).to(x.dtype)

    @staticmethod
    def least_knots(degree: int) -> int:
        """The fewest knots that an input may have."""
        return 0

    @staticmethod
    def window(degree: int, size: int) -> int:
        """How many of `size` functions the kernels evaluate at one point."""
        return size

    @staticmethod
    def evaluate(options: EdgeOptions, x: Tensor, knots: Tensor) -> Tensor:
        """The definition, as `(batch, in, size)`. Autograd differentiates it."""
        raise NotImplementedError

    @staticmethod
    def support(options: EdgeOptions, x: Tensor, knots: Tensor) -> Support:
        """The non-zero functions, differentiated `options.derivative` times without autograd.

        The values are not finite where x is not.
        """
        raise NotImplementedError

    @classmethod
    def support_and_slopes(
        cls, options: EdgeOptions, x: Tensor, knots: Tensor
    ) -> tuple[Support, Support]:
        """`support` at this derivative and at the next, for a basis that can share their work."""
        return cls.support(options, x, knots), cls.support(options.differentiated(), x, knots)


class GlobalBasis(FusedBasis):
    """A fused basis without knots, all of whose functions are live at every point."""

    degrees = range(1, MAX_GLOBAL_DEGREE + 1)

    def __init__(self, argument: str, degree: int) -> None:
        super().__init__()
        degree = positive_int(argument, degree)
        if degree not in self.degrees:
            raise ValueError(f"{argument} must be at most {self.degrees[-1]}, got {degree}")
        self.options = EdgeOptions(self.numbers[0], degree)
        self.size = self.options.basis_count(0)

    @staticmethod
    def scales_by_frequency(frequencies: Tensor, linear: int) -> Tensor:
        """Starting sizes with which values and gradients keep their size through a deep stack.

        Function `linear` is close to x near 0, and gets the variance `1 / in_features`. The others
        have slopes of about their frequency, so they start small, and fall with its square.
        """
        scales = 0.25 / frequencies.clamp(min=1).square()
        scales[linear] = 3**0.5
        return scales
