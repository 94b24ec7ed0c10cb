"""The damped linear systems of Levenberg-Marquardt: `(JᵀJ + damping · metric) move = -Jᵀr`."""

import numpy as np
import torch
from torch import Tensor

from kan_kernels.optim.least_squares import Array, Numbers, Prior

_JITTER = 1e-14  # a share of the diagonal, which covers the rounding error of JᵀJ in float64
_PANEL = 96  # rows of JᵀJ in one product: few enough to skip most of the upper half


class SmallSystem:
    """A batch of NumPy problems with a few unknowns each, damped by the diagonal of `JᵀJ`.

    An unknown whose derivatives are all zero, or not all finite, stays where it is.

    Args:
        jacobian: `(..., n, rows)`, the derivatives of the residuals.
        residuals: `(..., rows)`.
    """

    def __init__(self, jacobian: Array, residuals: Array) -> None:
        self.matrix = jacobian @ jacobian.swapaxes(-1, -2)
        self.gradient = (jacobian @ residuals[..., None])[..., 0]
        self._spectrum: tuple[Array, Array, Array] | None = None

    def add_prior(self, prior: Prior[Array], x: Array) -> None:
        prior.add_to(self.matrix)
        self.gradient += prior.product(x)

    def solve(self, damping: Numbers) -> tuple[Array, Array] | None:
        try:
            curvatures, axes, slopes = self._spectrum = self._spectrum or self._decompose()
        except np.linalg.LinAlgError:
            return None
        damping = np.asarray(damping)[..., None]
        lengths = slopes / (curvatures + damping)
        predicted = (lengths * (slopes + damping * lengths)).sum(-1)
        return (axes @ lengths[..., None])[..., 0], predicted

    def _decompose(self) -> tuple[Array, Array, Array]:
        """The scaled matrix's eigenvalues, its axes in x's units, and the descent along each."""
        diagonal = self.matrix.diagonal(0, -2, -1)
        scales, matrix, gradient = diagonal**-0.5, self.matrix, self.gradient
        if not np.isfinite((diagonal * scales + gradient).sum()):
            usable = np.isfinite(diagonal * scales + gradient)
            scales, gradient = np.where(usable, scales, 0), np.where(usable, gradient, 0)
            matrix = np.where(usable[..., None] & usable[..., None, :], matrix, 0)
        curvatures, axes = np.linalg.eigh(matrix * scales[..., None] * scales[..., None, :])
        axes *= scales[..., None]
        return abs(curvatures) + _JITTER, axes, -(gradient[..., None, :] @ axes)[..., 0, :]


class NormalEquations:
    """One problem in torch, solved by a Cholesky factorisation for each damping.

    Args:
        matrix: `(n, n)`, `JᵀJ`. Only its lower half is read, and its diagonal is overwritten.
        gradient: `(n,)`, `Jᵀr`.
        metric: `(n,)`, how strongly each unknown is damped.
    """

    def __init__(self, matrix: Tensor, gradient: Tensor, metric: Tensor) -> None:
        self.matrix, self.gradient, self.metric = matrix, gradient, metric
        self._diagonal = matrix.diagonal().clone()

    def add_prior(self, prior: Prior[Tensor], x: Tensor) -> None:
        prior.add_to(self.matrix)
        self._diagonal = self.matrix.diagonal().clone()
        self.gradient = self.gradient + prior.product(x)

    def solve(self, damping: Numbers) -> tuple[Tensor, float] | None:
        if (factor := self.factor(float(damping))) is None:
            return None
        move = -cholesky_solve(factor, self.gradient)
        return move, float(move @ (float(damping) * self.metric * move - self.gradient))

    def factor(self, damping: float) -> Tensor | None:
        """The damped matrix's lower Cholesky factor, or None if it is not positive definite."""
        self.matrix.diagonal().copy_(self._diagonal * (1 + _JITTER) + damping * self.metric)
        factor, failed = torch.linalg.cholesky_ex(self.matrix)
        return None if failed else factor


def add_gram(matrix: Tensor, vectors: Tensor) -> None:
    """Add `vectors @ vectors.T` to the matrix's lower half, which torch has no routine for."""
    for start in range(0, len(matrix), _PANEL):
        end = start + _PANEL
        matrix[start:end, :end].addmm_(vectors[start:end], vectors[:end].T)


def cholesky_solve(factor: Tensor, right: Tensor) -> Tensor:
    """As `torch.cholesky_solve`, which would copy the factor first. `right` may be a vector."""
    half = torch.linalg.solve_triangular(factor, right.reshape(len(right), -1), upper=False)
    solution: Tensor = torch.linalg.solve_triangular(factor.mT, half, upper=True)
    return solution.reshape(right.shape)
