"""Gaussian priors for `least_squares`. Each covers one span of the unknowns, in equal blocks."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from kan_kernels.optim.least_squares import Prior
from kan_kernels.optim.systems import NormalEquations, cholesky_solve

_STRENGTHS = (1e-22, 1e8)  # the limits, against a data term near 1 / features
_POOLING = 1.0  # how many observations the mean of all blocks counts for, in one block's estimate
_LARGEST_RISE = 30.0  # of a strength in one update; it may fall by the cube of this
_NOTABLE_CHANGE = 0.1  # of a strength's logarithm
_SCAN_STEP = 100.0  # between the strengths that are tried; the evidence rule goes on from there
_MOST_SCAN_STEPS = 16  # from one limit to the other
_CLEAR_EVIDENCE = 1.0  # twice the log of the odds by which a stronger prior must win
_RESOLVED = 1e-10  # the least share of a loss that subtracting a step's gain can leave


class BlockPrior:
    """The sum of `wᵀ A w` over blocks of weights w, for `(blocks, features, features)` matrices."""

    def __init__(self, span: slice, matrices: Tensor) -> None:
        self.span, self.matrices = span, matrices

    def penalty(self, x: Tensor) -> float:
        return float(x[self.span] @ self.product(x)[self.span])

    def product(self, x: Tensor) -> Tensor:
        return _scatter(self.matrices @ x[self.span].view(len(self.matrices), -1, 1), self.span, x)

    def add_to(self, matrix: Tensor) -> None:
        diagonal_blocks(matrix, self.span, len(self.matrices)).add_(self.matrices)


class EvidencePrior:
    """Penalises linear measures of each block, as strongly as MacKay's evidence rule says.

    Args:
        span: where the blocks lie among the unknowns.
        measures: `(blocks, measures, features)`; each row should be small on a block's weights.
        parts: `(measures, parts)`, one-hot. The measures of one part share a strength.
        strengths: `(blocks, parts)`, to start from.
    """

    def __init__(self, span: slice, measures: Tensor, parts: Tensor, strengths: Tensor) -> None:
        self.span, self.measures, self.parts, self.strengths = span, measures, parts, strengths

    def penalty(self, x: Tensor) -> float:
        # Summed from the measures, since the rounding error of wᵀ A w exceeds an exact fit's loss.
        return float((self._energies(x) * self.strengths).sum())

    def product(self, x: Tensor) -> Tensor:
        return _scatter(self.measures.mT @ (self._measured(x) * self._weights()), self.span, x)

    def add_to(self, matrix: Tensor) -> None:
        blocks = diagonal_blocks(matrix, self.span, len(self.measures))
        blocks.add_(self.measures.mT @ (self.measures * self._weights()))

    def degrees_of_freedom(self, covariance: Tensor) -> Tensor:
        """`(blocks, parts)`: how many measures the data fixes, given the inverse of `JᵀJ + A`."""
        blocks = diagonal_blocks(covariance, self.span, len(self.measures))
        variances = ((self.measures @ blocks) * self.measures).sum(2) @ self.parts
        return (self.parts.sum(0) - self.strengths * variances).clamp(min=1e-6)

    def update(self, x: Tensor, freedom: Tensor, noise: float) -> bool:
        """Apply the evidence rule once, and tell whether any strength changed notably."""
        energies, old = self._energies(x) + 1e-300, self.strengths
        shared = freedom.sum(0) / energies.sum(0)
        new = noise * (freedom + _POOLING) / (energies + _POOLING / shared)
        self.strengths = new.clamp(old / _LARGEST_RISE**3, old * _LARGEST_RISE).clamp(*_STRENGTHS)
        return bool(((self.strengths / old).log().abs() > _NOTABLE_CHANGE).any())

    def guess(self, x: Tensor, noise: float, most: float) -> None:
        """Set the strengths under which x would be a typical draw, up to `most`."""
        guess = noise * self.parts.sum(0) / (self._energies(x).mean(0) + 1e-300)
        self.strengths = guess.clamp(max=most).clamp(*_STRENGTHS).expand_as(self.strengths)

    def _measured(self, x: Tensor) -> Tensor:
        return self.measures @ x[self.span].view(len(self.measures), -1, 1)

    def _weights(self) -> Tensor:
        return (self.strengths @ self.parts.T)[..., None]

    def _energies(self, x: Tensor) -> Tensor:
        return self._measured(x)[..., 0].square() @ self.parts


class PriorSum:
    """Several priors as one."""

    def __init__(self, priors: Iterable[Prior[Tensor]]) -> None:
        self.priors = list(priors)

    def penalty(self, x: Tensor) -> float:
        return sum(float(prior.penalty(x)) for prior in self.priors)

    def product(self, x: Tensor) -> Tensor:
        return sum((prior.product(x) for prior in self.priors), torch.zeros_like(x))

    def add_to(self, matrix: Tensor) -> None:
        for prior in self.priors:
            prior.add_to(matrix)


def raise_strengths(
    priors: list[EvidencePrior],
    part: int,
    system: NormalEquations,
    x: Tensor,
    loss: float,
    observations: float,
    ridge: float,
) -> None:
    """Multiply one part's strengths by the factor that gives the data the highest evidence.

    The evidence rule only climbs to the nearest maximum. With about as many unknowns as rows, a
    weak start leads it to one that passes through every row and sees no noise at all. `system`
    and `loss` are the data's at x, without any prior.
    """
    starts, total = [prior.strengths for prior in priors], PriorSum(priors)
    best, chosen = math.inf, starts
    for power in range(_MOST_SCAN_STEPS):
        for prior, start in zip(priors, starts, strict=True):
            prior.strengths = start.clone()
            prior.strengths[:, part] = (start[:, part] * _SCAN_STEP**power).clamp(*_STRENGTHS)
        trial = NormalEquations(system.matrix.clone(), system.gradient, system.metric)
        trial.add_prior(total, x)
        if (factor := trial.factor(ridge)) is not None:
            before = loss + total.penalty(x)
            after = before - float(trial.gradient @ cholesky_solve(factor, trial.gradient))
            volumes = sum(float((p.strengths.log() @ p.parts.sum(0)).sum()) for p in priors)
            # Minus twice the log evidence, with the noise's variance at its best value.
            cost = observations * math.log(max(after, _RESOLVED * before) + 1e-300)
            cost += 2 * float(factor.diagonal().log().sum()) - volumes
            if cost < best - _CLEAR_EVIDENCE:
                best, chosen = cost, [prior.strengths for prior in priors]
        if all((prior.strengths[:, part] >= _STRENGTHS[1]).all() for prior in priors):
            break
    for prior, strengths in zip(priors, chosen, strict=True):
        prior.strengths = strengths


def diagonal_blocks(matrix: Tensor, span: slice, count: int) -> Tensor:
    """A view of the `count` equal blocks on the diagonal of `matrix[span, span]`."""
    size = (span.stop - span.start) // count
    return matrix[span, span].view(count, size, count, size).diagonal(0, 0, 2).permute(2, 0, 1)


def _scatter(values: Tensor, span: slice, like: Tensor) -> Tensor:
    whole = torch.zeros_like(like)
    whole[span] = values.flatten()
    return whole
