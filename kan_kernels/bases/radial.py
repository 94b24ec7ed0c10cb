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
    if options.kernel == _GAUSSIAN:
        return -y
    return -y.square() if options.kernel == _INVERSE_QUADRATIC else -0.5 * y**3


def profile_slope_growth(options: RbfOptions, y: Tensor) -> Tensor | int:
    """The profile's second derivative by d, over its first."""
    if options.kernel == _GAUSSIAN:
        return -1
    return -2 * y if options.kernel == _INVERSE_QUADRATIC else -1.5 * y.square()
