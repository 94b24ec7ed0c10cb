"""The linear system of one Levenberg-Marquardt step."""

import torch
from torch import Tensor

from kan_kernels.workflow.marquardt.gauge import Gauge
from kan_kernels.workflow.marquardt.jacobian import Pass, SplineWeights, Unknowns, edge_blocks
from kan_kernels.workflow.marquardt.smoothing import Smoothing


class DampedSystem:
    """`JᵀJ` and the quadratic penalties. `priors` and `pulls` are keyed by the group's index."""

    def __init__(
        self,
        unknowns: Unknowns,
        run: Pass,
        residuals: tuple[Tensor, Tensor],
        gauge: Gauge,
        priors: dict[int, Smoothing],
        pulls: dict[int, Tensor],
    ) -> None:
        self.unknowns, self.priors, self.pulls = unknowns, priors, pulls
        self.start = unknowns.get()
        matrix, self.gradient = unknowns.normal_equations(run, *residuals)
        # Damping by the diagonal suits symbolic edges. It would let a spline's coefficients
        # leap where few rows hold them, so those are damped by their effect on the curve.
        self.metric = matrix.diagonal() + 1e-30
        for index, (group, span) in enumerate(zip(unknowns.groups, unknowns.spans, strict=True)):
            if not isinstance(group, SplineWeights):
                self.metric[span] += 0.01 * group.sizes(run).flatten()  # or idle edges would leap
                continue
            self.metric[span] = gauge.weight_sizes(group).repeat_interleave(group.shape[1])
            gauge.hold(group, run, matrix[span, span])
            weights, blocks = self._part(self.start, index), edge_blocks(matrix, span, group.shape)
            if index in priors:
                blocks += priors[index].matrices()
                self.gradient[span] += priors[index].gradient(weights).flatten()
            if index in pulls:
                blocks += pulls[index]
                self.gradient[span] += (pulls[index] @ weights[..., None]).flatten()
        self.matrix, self.diagonal = matrix, matrix.diagonal() * (1 + 1e-14)

    def penalties(self, vector: Tensor) -> float:
        total = 0.0
        for index, prior in self.priors.items():
            total += float(prior.penalty(self._part(vector, index)))
        for index, pull in self.pulls.items():
            weights = self._part(vector, index)
            total += float((weights[:, None] @ pull @ weights[..., None]).sum())
        return total

    def solve(self, damping: float) -> tuple[Tensor, float] | None:
        """The new weights, and by how much they should lower the objective."""
        if (factor := self._factor(damping)) is None:
            return None
        half = torch.linalg.solve_triangular(factor, -self.gradient[:, None], upper=False)
        move = torch.linalg.solve_triangular(factor.mT, half, upper=True)[:, 0]
        return self.start + move, float(move @ (damping * self.metric * move - self.gradient))

    def determined(self, ridge: float) -> dict[int, Tensor]:
        """For each prior, how many numbers of each part of each edge the data fixes."""
        factor = self._factor(ridge)
        factor = self._factor(ridge + 1e-11) if factor is None else factor
        if factor is None:
            return {}
        covariance, spans = torch.cholesky_inverse(factor), self.unknowns.spans
        return {
            index: prior.determined(edge_blocks(covariance, spans[index], prior.weights.shape))
            for index, prior in self.priors.items()
        }

    def _factor(self, damping: float) -> Tensor | None:
        self.matrix.diagonal().copy_(self.diagonal + damping * self.metric)
        factor, failed = torch.linalg.cholesky_ex(self.matrix)
        return None if failed else factor

    def _part(self, vector: Tensor, index: int) -> Tensor:
        return vector[self.unknowns.spans[index]].view(self.unknowns.groups[index].shape)
