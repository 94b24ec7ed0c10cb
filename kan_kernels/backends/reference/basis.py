"""Dense bases: `(batch, in) -> (batch, in, basis)`."""

from torch import Tensor

from kan_kernels.bases.options import EdgeOptions
from kan_kernels.bases.registry import FUSED_BASES


def forward(options: EdgeOptions, x: Tensor, knots: Tensor) -> Tensor:
    return evaluate(options, x.to(knots.dtype), knots).to(x.dtype)


def evaluate(options: EdgeOptions, x: Tensor, knots: Tensor) -> Tensor:
    """As `forward`, for x in the knots' dtype."""
    return FUSED_BASES[options.basis].evaluate(options, x, knots)
