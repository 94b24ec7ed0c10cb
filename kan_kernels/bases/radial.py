"""The profiles of radial functions, as functions of the scaled squared distance d."""

import torch
from torch import Tensor

from kan_kernels.bases.options import RBF_KERNELS, RbfOptions

_GAUSSIAN, _INVERSE_QUADRATIC = map(RBF_KERNELS.index, ("gaussian", "inverse_quadratic"))


def profile(options: RbfOptions, distance: Tensor) -> Tensor:
    if options.kernel == _GAUSSIAN:
        return torch.exp(-distance)
    if options.kernel == _INVERSE_QUADRATIC:
        return torch.reciprocal(1 + distance)
    return torch.rsqrt(1 + distance)


def profile_slope(options: RbfOptions, y: Tensor) -> Tensor:
    """The profile's derivative by d, from its value y."""
    constant, power = slope_law(options)
    return constant * (y if power == 1 else y**power)


def slope_law(options: RbfOptions) -> tuple[float, int]:
    """The constant and the power for which the derivative by d is `constant · y^power`."""
    if options.kernel == _GAUSSIAN:
        return -1, 1
    return (-1, 2) if options.kernel == _INVERSE_QUADRATIC else (-0.5, 3)
