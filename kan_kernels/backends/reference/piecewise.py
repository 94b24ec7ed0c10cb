"""A narrow layer of splines as piecewise polynomials, in operators that ONNX has.

The table of polynomials depends only on the weights, so a runtime works it out once, when it loads
the model. A point then costs a binary search and one row of that table, whatever the grid.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kan_kernels.backends.interface import EdgeInputs
from kan_kernels.bases.activation import base_activation
from kan_kernels.bases.bspline import BSpline
from kan_kernels.bases.options import LINEAR_SPLINE, EdgeOptions


def suits(options: EdgeOptions, inputs: EdgeInputs) -> bool:
    """Whether a point's row of the table is shorter than its recursion over every knot."""
    if options.basis not in BSpline.numbers:
        return False
    return int(inputs.coefficients.shape[2]) <= 2 * int(inputs.knots.shape[1])


def forward(options: EdgeOptions, inputs: EdgeInputs) -> Tensor:
    x, knots = inputs.x.to(inputs.knots.dtype), inputs.knots
    is_linear = options.basis == LINEAR_SPLINE
    breaks = knots[:, options.degree : -options.degree] if is_linear else knots
    # There is one more piece beyond each end, measured in the width of all the others.
    span = breaks[:, -1:] - breaks[:, :1]
    starts = torch.cat([breaks[:, :1], breaks], 1)
    widths = torch.cat([-span, breaks[:, 1:] - breaks[:, :-1], span], 1)
    table = _polynomials(options, inputs, starts, widths)

    points = x.T
    pieces = _search(breaks, points)
    steps = (points - starts.gather(1, pieces)) / widths.gather(1, pieces)
    in_features, piece_count, power_count, out_features = table.shape
    firsts = piece_count * torch.arange(in_features, device=x.device).unsqueeze(1)
    rows = F.embedding(pieces + firsts, table.flatten(0, 1).flatten(1))
    # With the batch last, every step of Horner's rule runs over long rows.
    terms = rows.flatten(0, 1).T.reshape(power_count, out_features, in_features, -1).unbind()
    y = terms[-1]
    for term in reversed(terms[:-1]):
        y = y * steps + term
    y = y.sum(1)
    if inputs.base_weight is not None:
        y = y + inputs.base_weight.to(x.dtype).T @ base_activation(options, points)
    if inputs.bias is not None:
        y = y + inputs.bias.unsqueeze(1)
    return y.T.to(inputs.coefficients.dtype)


def _polynomials(
    options: EdgeOptions, inputs: EdgeInputs, starts: Tensor, widths: Tensor
) -> Tensor:
    """`(in, pieces, k + 1, out)` coefficients of the powers of `(x - start) / width`.

    Each piece is fitted to its values at k + 1 points. The two outer ones are straight.
    """
    degree, knots = options.degree, inputs.knots
    weights = inputs.coefficients.to(knots.dtype)
    if inputs.scale is not None:
        weights = weights * inputs.scale.unsqueeze(1)
    nodes = (1 - np.cos((np.arange(degree + 1) + 0.5) * np.pi / (degree + 1))) / 2  # Chebyshev's
    curve = np.linalg.inv(np.vander(nodes, increasing=True))
    line = np.zeros_like(curve)
    line[:2] = np.linalg.pinv(np.vander(nodes, 2, increasing=True))

    def fitted(fit: NDArray[np.float64], knots: Tensor, weights: Tensor, widths: Tensor) -> Tensor:
        """For `(n, knots)` splines whose knots count from the start of the piece."""
        points = knots.new_tensor(nodes.tolist()).unsqueeze(1) * widths
        values = BSpline.evaluate(options, points, knots).transpose(0, 1) @ weights
        return knots.new_tensor(fit.tolist()) @ values

    below, above = (
        fitted(line, knots - starts[:, end, None], weights, widths[:, end]).unsqueeze(1)
        for end in (0, -1)
    )
    if options.basis != LINEAR_SPLINE:  # its margins are pieces too, with fewer functions
        ends = (knots[:, :1].expand(-1, degree), knots, knots[:, -1:].expand(-1, degree))
        knots, weights = torch.cat(ends, 1), F.pad(weights, (0, 0, degree, degree))
    # An inner piece is a spline of one interval, on its 2k + 2 knots and k + 1 coefficients.
    count = int(starts.shape[1]) - 2
    own_knots = torch.stack([knots[:, j : j + count] for j in range(2 * degree + 2)], 2)
    own_weights = torch.stack([weights[:, j : j + count] for j in range(degree + 1)], 2)
    own_knots = (own_knots - starts[:, 1:-1, None]).flatten(0, 1)
    inner = fitted(curve, own_knots, own_weights.flatten(0, 1), widths[:, 1:-1].flatten())
    return torch.cat([below, inner.reshape(own_weights.shape), above], 1)


def _search(breaks: Tensor, points: Tensor) -> Tensor:
    """How many of its input's breaks each of `(in, batch)` points has reached."""
    count = int(breaks.shape[1])
    depth = count.bit_length()
    padded = F.pad(breaks, (0, 2**depth - count), value=torch.nan)  # no point reaches these
    found = (points >= padded[:, 2 ** (depth - 1) - 1, None]).long()
    for level in reversed(range(depth - 1)):
        middles = padded[:, 2**level - 1 :: 2 ** (level + 1)]
        found = found + found + (points >= middles.gather(1, found)).long()
    return found
