"""One Levenberg-Marquardt step on the terms' present points."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kan_kernels.optim.least_squares import System, least_squares
from kan_kernels.optim.residual_systems import GeodesicSystem, MatrixFreeSystem
from kan_kernels.workflow.equations.jacobian import TermJacobian
from kan_kernels.workflow.equations.smoothness import SmoothCoordinates
from kan_kernels.workflow.equations.terms import Batch, Term
from kan_kernels.workflow.equations.weights import Weights, differentiable, flat, pull_back

# In a thin layer, such as a shock, the residual is far larger than the error that it stands for.
# So a row counts less once its squared gradient passes this multiple of its term's lower quartile.
_STEEP = 4.0
_TEMPERING = 0.15  # the power of that ratio; with 0.5, a fit would ignore the layer


class StepResult(NamedTuple):
    damping: float
    residuals: list[Tensor]  # for each term, (rows, components) after the step
    leverages: list[Tensor] | None  # for each term, (rows,)


class Step:
    """The weighted residuals as one vector, ordered by term, component and row.

    `row_weights` is `(components, rows)` for each term.
    `workspace` is resized to hold the Jacobian. Fresh memory would cost as much as filling it.
    """

    def __init__(
        self,
        terms: list[Term],
        batches: list[Batch],
        row_weights: list[Tensor],
        weights: Weights,
        coordinates: SmoothCoordinates,
        workspace: Tensor,
    ) -> None:
        self.workspace = workspace
        self.tried: list[tuple[Tensor, list[Tensor]]] = []  # moves, and the residuals after them
        self.moved = False  # whether the weights have changed since a graph was built
        self.terms, self.batches, self.weights = terms, batches, weights
        self.coordinates = coordinates
        self.start = weights.get()
        self.shapes, self.row_weights = [part.shape for part in row_weights], flat(row_weights)

    def take(
        self,
        residuals: list[Tensor],
        jacobians: list[TermJacobian] | None,
        damping: float,
        generator: torch.Generator,
    ) -> StepResult:
        """Move the weights from where they have these residuals. No Jacobians means matrix-free."""
        self.tried = [(torch.zeros_like(self.start), residuals)]
        system: System[Tensor] = (
            self._dense(residuals, jacobians)
            if jacobians
            else self._matrix_free(residuals, generator)
        )
        found = least_squares(
            lambda move: float(self._residuals_after(move).square().sum()),
            lambda _: system,
            torch.zeros_like(self.start),
            steps=1,
            damping=damping,
            start_loss=float(self._vector(residuals).square().sum()),
        )
        residuals = self._terms_after(found.x)
        self._move(found.x)
        leverages = None
        if isinstance(system, GeodesicSystem):
            leverages = [part.sum(0) for part in self._by_term(system.leverages(generator))]
        return StepResult(float(found.damping), residuals, leverages)

    def _dense(self, residuals: list[Tensor], jacobians: list[TermJacobian]) -> GeodesicSystem:
        matrix = self.workspace.resize_(self.weights.size, len(self.row_weights)).zero_()
        for jacobian, batch, part in zip(
            jacobians, self.batches, self._by_term(matrix), strict=True
        ):
            jacobian.fill(batch, self.weights, part)
        slopes = matrix.new_zeros(matrix.shape[1])
        for rows in matrix.split(16):  # a norm along this axis is many times slower
            slopes += rows.square().sum(0)
        ratios = [part / part.quantile(0.25, 1, keepdim=True) for part in self._by_term(slopes)]
        self.row_weights *= (1 + flat(ratios).nan_to_num(0, 0) / _STEEP) ** -_TEMPERING
        matrix = self.coordinates.convert_(matrix.mul_(self.row_weights))
        return GeodesicSystem(matrix, self._vector(residuals), self._residuals_after)

    def _matrix_free(self, residuals: list[Tensor], generator: torch.Generator) -> MatrixFreeSystem:
        parameters, coordinates = self.weights.parameters, self.coordinates
        graph: list[Tensor] = []

        def products() -> list[Tensor]:
            """The residuals, a cotangent and `Jᵀ cotangent`, rebuilt after each trial step."""
            if not graph or self.moved:
                self.weights.set(self.start)
                with differentiable(parameters):
                    values = self._vector(self._evaluate())
                    cotangent = torch.zeros_like(values, requires_grad=True)
                    gradient = flat(pull_back(values, parameters, cotangent, graph=True))
                graph[:], self.moved = (values, cotangent, gradient), False
            return graph

        def jvp(move: Tensor) -> Tensor:
            _, cotangent, gradient = products()
            return pull_back(gradient, [cotangent], coordinates.to_weights(move))[0]

        def vjp(cotangent: Tensor) -> Tensor:
            values, *_ = products()
            with differentiable(parameters):
                gradients = pull_back(values, parameters, cotangent)
            return coordinates.convert_(flat(gradients))

        return MatrixFreeSystem(jvp, vjp, self._vector(residuals), generator)

    def _residuals_after(self, move: Tensor) -> Tensor:
        return self._vector(self._terms_after(move))

    def _terms_after(self, move: Tensor) -> list[Tensor]:
        for tried, residuals in self.tried:
            if torch.equal(tried, move):
                return residuals
        self._move(move)
        self.tried.append((move, [values.detach() for values in self._evaluate()]))
        return self.tried[-1][1]

    def _move(self, move: Tensor) -> None:
        self.weights.set(self.start + self.coordinates.to_weights(move))
        self.moved = True

    def _evaluate(self) -> list[Tensor]:
        return [term(batch) for term, batch in zip(self.terms, self.batches, strict=True)]

    def _vector(self, residuals: list[Tensor]) -> Tensor:
        return flat(values.T for values in residuals) * self.row_weights

    def _by_term(self, tensor: Tensor) -> list[Tensor]:
        """Views of the last axis, as `(..., components, rows)` for each term."""
        parts = tensor.split([math.prod(shape) for shape in self.shapes], -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, self.shapes, strict=True)]
