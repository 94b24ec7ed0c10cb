"""A prior that prefers simple curves, as strongly as the data's noise calls for.

An edge's curve has three parts: its slope, its other polynomial terms up to the spline's degree,
and the jumps of its last derivative. Each part has a Gaussian prior, whose strength follows
MacKay's evidence rule. On exact data the prior fades, and decides only what no row does.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.workflow.grids import greville_points
from kan_kernels.workflow.marquardt.jacobian import SplineWeights

_STRENGTHS = (1e-22, 1e8)  # the limits, against a data term near 1 / G
_POOLING = 1.0  # how many observations the layer's mean counts for, in an edge's own estimate
_LARGEST_CHANGE = 30.0
_FINE_GRID = 30


class Smoothing:
    """`strengths` is `(in, sums, 3)`, and is updated in place."""

    def __init__(self, weights: SplineWeights, strengths: Tensor) -> None:
        self.weights, self.strengths = weights, strengths
        splines = weights.block.splines
        degree, size = splines.spline_order, splines.grid_size
        # On a fine grid the jumps themselves vary smoothly, which carries a curve further
        # into the stretches where rows are scarce.
        extra = int(size >= _FINE_GRID)
        polynomials = _polynomials(greville_points(splines), degree + extra)
        rows = torch.cat([polynomials, _jumps(weights, differenced=bool(extra))], 1)
        parts = [0] + [1] * (degree + extra - 1) + [2] * (size - extra - 1)
        if weights.base is not None:
            rows = F.pad(rows, (0, 1, 0, 1))
            rows[:, -1, -1] = 1
            parts.append(1)
        self.rows = rows[weights.sources]  # (edges, rows, features)
        self.parts = F.one_hot(torch.tensor(parts), 3).to(rows)  # (rows, 3)

    def matrices(self) -> Tensor:
        """`(edges, features, features)`: the penalty is the sum of `wᵀ A w`."""
        return self.rows.mT @ (self.rows * (self._own() @ self.parts.T)[..., None])

    def penalty(self, weights: Tensor) -> Tensor:
        """Taken from the rows, since `wᵀ A w` cancels to far above an exact fit's error."""
        return (self._energies(weights) * self._own()).sum()

    def gradient(self, weights: Tensor) -> Tensor:
        pulls = (self.rows @ weights[..., None]) * (self._own() @ self.parts.T)[..., None]
        return (self.rows.mT @ pulls)[..., 0]

    def determined(self, covariances: Tensor) -> Tensor:
        """`(edges, 3)`: how many of each part's numbers the data fixes, rather than the prior."""
        variances = ((self.rows @ covariances) * self.rows).sum(2) @ self.parts
        return (self.parts.sum(0) - self._own() * variances).clamp(min=1e-6)

    def update(self, determined: Tensor, noise: float) -> bool:
        """Tell whether any strength moved by more than a tenth."""
        energies, old = self._energies(self.weights.get()) + 1e-300, self._own()
        shared = determined.sum(0) / energies.sum(0)
        new = noise * (determined + _POOLING) / (energies + _POOLING / shared)
        self._store(new.clamp(old / _LARGEST_CHANGE**3, old * _LARGEST_CHANGE))
        return bool(((self._own() / old).log().abs() > 0.1).any())

    def start(self, noise: float, most: float) -> None:
        """Guess the strengths from the curves as they are."""
        energies = self._energies(self.weights.get()).mean(0) + 1e-300
        guess = (noise * self.parts.sum(0) / energies).clamp(max=most)
        self._store(guess.expand(len(self.rows), 3))

    def _energies(self, weights: Tensor) -> Tensor:
        return (self.rows @ weights[..., None])[..., 0].square() @ self.parts

    def _own(self) -> Tensor:
        return self.strengths[self.weights.sources, self.weights.targets]

    def _store(self, strengths: Tensor) -> None:
        self.strengths[self.weights.sources, self.weights.targets] = strengths.clamp(*_STRENGTHS)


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
    rows = torch.eye(weights.count).to(knots).expand(len(knots), -1, -1)
    for order in range(1, degree + 1):
        spans = knots[:, degree + 1 : -order] - knots[:, order : -degree - 1]
        rows = rows.diff(dim=1) / spans.where(spans > 0, torch.inf)[..., None]
    if differenced:
        spans = knots[:, degree + 2 : -degree] - knots[:, degree : -degree - 2]
        rows = rows.diff(dim=1) / spans.where(spans > 0, torch.inf)[..., None]
    return F.normalize(rows.diff(dim=1), dim=2, eps=1e-300)
