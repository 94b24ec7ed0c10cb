"""A prior that prefers simple curves, as strongly as the data's noise calls for.

An edge's curve has three parts: its slope, its other polynomial terms up to the spline's degree,
and the jumps of its last derivative. Each part has a Gaussian prior, whose strength follows
MacKay's evidence rule. On exact data the prior fades, and decides only what no row does.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.optim.priors import EvidencePrior
from kan_kernels.workflow.differences import derivative_rows
from kan_kernels.workflow.grids import greville_points
from kan_kernels.workflow.marquardt.jacobian import SplineWeights

PARTS = SLOPE, POLYNOMIAL, JUMPS = range(3)
# From this many intervals the jumps themselves vary smoothly, so their changes are penalised.
# That carries a curve further into the stretches where rows are scarce.
_FINE_GRID = 30


def smoothing_prior(weights: SplineWeights, span: slice, strengths: Tensor) -> EvidencePrior:
    """The prior on one layer's free edges, starting from `(edges, parts)` strengths."""
    splines = weights.block.splines
    degree, size = splines.spline_order, splines.grid_size
    extra = int(size >= _FINE_GRID)
    polynomials = _polynomials(greville_points(splines), degree + extra)
    measures = torch.cat([polynomials, _jumps(weights, differenced=bool(extra))], 1)
    parts = [SLOPE] + [POLYNOMIAL] * (degree + extra - 1) + [JUMPS] * (size - extra - 1)
    if weights.base is not None:
        measures = F.pad(measures, (0, 1, 0, 1))
        measures[:, -1, -1] = 1
        parts.append(POLYNOMIAL)
    one_hot = F.one_hot(torch.tensor(parts), len(PARTS)).to(measures)
    return EvidencePrior(span, measures[weights.sources], one_hot, strengths)


def _polynomials(places: Tensor, degree: int) -> Tensor:
    """`(in, degree, G + k)`: rows that measure the terms from the slope up."""
    places = (places - places.mean(1, keepdim=True)) / places.std(1, keepdim=True)
    powers = places[..., None] ** torch.arange(degree + 1, device=places.device)
    rows = torch.linalg.qr(powers).Q.mT[:, 1:]
    return rows / math.sqrt(rows.shape[2])


def _jumps(weights: SplineWeights, differenced: bool) -> Tensor:
    """Unit rows that give the last derivative's jump at each knot, or the jumps' changes."""
    splines = weights.block.splines
    knots, degree = splines.knots, splines.spline_order
    rows, _ = derivative_rows(knots, degree, degree)
    if differenced:
        spans = knots[:, degree + 2 : -degree] - knots[:, degree : -degree - 2]
        rows = rows.diff(dim=1) / spans.where(spans > 0, torch.inf)[..., None]
    return F.normalize(rows.diff(dim=1), dim=2, eps=1e-300)
