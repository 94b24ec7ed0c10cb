"""Small seeded inputs for each op, on which a kernel is compared with the reference."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.backends.interface import Options
from kan_kernels.bases.bspline import BSpline
from kan_kernels.bases.options import EdgeOptions


class Sizes(NamedTuple):
    batch: int
    in_features: int
    out_features: int
    knot_count: int = 0
    per_dimension_sigma: bool = False


def shapes(op: str, options: Options, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """The shape of each input of the op, the optional ones included, in their order."""
    rows, edges = (sizes.batch, sizes.in_features), (sizes.in_features, sizes.out_features)
    if not isinstance(options, EdgeOptions):
        centres = (sizes.out_features, sizes.in_features)
        widths = centres if sizes.per_dimension_sigma else (sizes.out_features,)
        return {"x": rows, "centres": centres, "log_sigmas": widths}
    knots = {"knots": (sizes.in_features, sizes.knot_count)}
    coefficients = (sizes.in_features, options.basis_count(sizes.knot_count), sizes.out_features)
    weights = {"coefficients": coefficients, "scale": edges, "base_weight": edges}
    if op == "edges":
        return {"x": rows, "factor": rows, **knots, **weights, "bias": (sizes.out_features,)}
    return {"x": rows, **knots, **({} if op == "basis" else {**weights, "pivot": edges})}


def example(op: str, options: Options, sizes: Sizes, even: bool = False) -> dict[str, Tensor]:
    """Every input of the op, in float64 on the CPU. A fifth of x lies outside any grid.

    A spline's knots are uneven, and different for each input, unless `even` is set.
    """
    generator = torch.Generator().manual_seed(0)
    found = {
        name: torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        for name, shape in shapes(op, options, sizes).items()
    }
    found["x"] *= 0.8
    if not isinstance(options, EdgeOptions):  # wide enough for most pairs to count
        found["log_sigmas"].mul_(0.3).add_(math.log(sizes.in_features))
        return found
    is_spline = options.basis in BSpline.numbers
    margin = options.degree if is_spline else 0
    intervals = max(sizes.knot_count - 1 - 2 * margin, 1)
    places = torch.arange(sizes.knot_count, device="cpu") - margin
    jitter = found["knots"].tanh() * (0.3 if is_spline and not even else 0)
    found["knots"] = 2 * (places + jitter) / intervals - 1
    if "coefficients" in found:
        found["coefficients"] /= intervals
    return found
