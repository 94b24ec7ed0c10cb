"""Levenberg-Marquardt for squared error and cross-entropy, on a float64 copy of the model."""

import math

import torch
from torch import Tensor

from kan_kernels.layers.block import KANBlock
from kan_kernels.optim.least_squares import MAX_DAMPING, least_squares
from kan_kernels.optim.priors import BlockPrior, EvidencePrior, PriorSum, raise_strengths
from kan_kernels.optim.systems import NormalEquations
from kan_kernels.workflow.grids import update_grids
from kan_kernels.workflow.marquardt.gauge import Gauge
from kan_kernels.workflow.marquardt.jacobian import (
    SplineWeights,
    SymbolicWeights,
    Unknowns,
    forward_pass,
)
from kan_kernels.workflow.marquardt.problem import Problem, free_edges
from kan_kernels.workflow.marquardt.smoothing import JUMPS, PARTS, POLYNOMIAL, smoothing_prior

_DEAD = 1e-4  # under the sparsity penalty, an edge with a lower score never comes back
_EVIDENCE_EVERY = 3  # steps; an update inverts the matrix, which costs about as much as a step
_PATIENCE = 5  # steps over which the objective must be flat
_TOLERANCE = 5e-3  # the relative change that counts as flat
_MIN_DAMPING = 1e-18  # far below the matrix's rounding error
_EXACT = 1e-30  # a mean square error that is float64's rounding
# A network searches as well as fits, so each weight uses up more than one degree of freedom.
_CAUTION = 2.0
_RIDGE = 0.01  # times the noise, for what neither the data nor the prior fixes
_ROWS_PER_WEIGHT = 3  # with fewer, a fit without smoothing takes on much of the noise
_PATTERN = 0.25  # errors that look less like noise than this are clearly a misfit


class Trainer:
    """Each `step` lowers loss + smoothing + sparsity, in place on float64 blocks.

    The sparsity penalty enters as a quadratic that touches it at the current weights, so weak
    edges fall geometrically to zero, and then leave the system.
    """

    def __init__(
        self,
        blocks: list[KANBlock],
        problem: Problem,
        damping: float | None = None,
        free: list[Tensor] | None = None,
    ) -> None:
        self.problem = problem
        self.blocks = blocks
        self.gauge = Gauge(self.blocks, problem.scale, problem.move_grids)
        self.free = list(free or free_edges(blocks))
        self.train_base, self.train_symbolic = [], []
        for block in self.blocks:
            splines, affine = block.splines, block.symbolic.affine
            base = splines.base_weight
            self.train_base.append(base is not None and base.requires_grad)
            self.train_symbolic.append(affine is not None and affine.requires_grad)
            if splines.coefficients.requires_grad:
                splines.coefficients.mul_(splines.spline_scale[:, None])
                splines.spline_scale.fill_(1)
        self.strengths = [b.gain.new_ones(*b.mask.shape, len(PARTS)) for b in self.blocks]
        self.priors: dict[SplineWeights, EvidencePrior] = {}
        self.values: list[float] = []
        self.penalty = self.degrees_of_freedom = 0.0
        self.regrid()
        self.damping = damping or max(1e-16, min(self.loss, 1))
        for prior in self.priors.values():
            prior.guess(self.unknowns.get(), self.noise, most=max(0.1 * min(self.loss, 1), 1e-3))

    @property
    def noise(self) -> float:
        """The variance of the loss's residuals, over their number."""
        if self.problem.classes:
            return _CAUTION * 0.5 / self.problem.effective_rows
        # An error above the labels' own spread is a misfit, and no sign of noise.
        return min(self.loss, 1) / (self.problem.observations * self._spare_share)

    @property
    def noise_share(self) -> float:
        """How much of the error may be noise: 1, unless it is clearly a pattern."""
        if self._may_interpolate or self.problem.classes:
            return 1.0
        return min(self.problem.noise_share(self.last_pass.output.detach()) / _PATTERN, 1)

    @property
    def _may_interpolate(self) -> bool:
        return _ROWS_PER_WEIGHT * self.unknowns.size > self.problem.observations

    @property
    def _spare_share(self) -> float:
        return max(0.1, 1 - _CAUTION * self.degrees_of_freedom / self.problem.observations)

    @property
    def value(self) -> float:
        return self.loss + self.problem.sparsity.lamb * self.penalty

    @property
    def gcv_score(self) -> float:
        """The value to expect on new rows, by generalised cross-validation."""
        score = self.value + self.loss * (self._spare_share**-2 - 1)
        return score if math.isfinite(score) else math.inf

    @property
    def converged(self) -> bool:
        values = self.values
        level = 1 + _TOLERANCE * (3 if self.problem.classes else 1)
        last = values[-_PATIENCE:]
        flat = len(last) == _PATIENCE and max(last) < level * min(last)
        # The value may rise while the prior tightens, but must not go round in circles.
        recent, older = values[-2 * _PATIENCE :], values[-4 * _PATIENCE : -2 * _PATIENCE]
        stalled = flat or (
            len(values) > 4 * _PATIENCE
            and min(older) < level * min(recent)
            and max(recent) < level * max(older)
        )
        return stalled or self.damping > MAX_DAMPING or self.loss < _EXACT

    def run(self, steps: int) -> "Trainer":
        for _ in range(steps):
            if self.converged:
                break
            self.step()
        return self

    def regrid(self) -> None:
        x = self.problem.data.x
        if self.problem.move_grids:
            self.gauge.normalise(x)
            update_grids(self.blocks, x, only_if_moved=True)
            for block in self.blocks:
                # The grids now cover the rows. A taper's cliff beyond them would only stall steps.
                if block.splines.coefficients.requires_grad:
                    block.splines.outside = "linear"
        self._evaluate()
        self._list_unknowns()

    def step(self) -> None:
        if self.problem.callback is not None:
            self.problem.callback()
        if self.problem.move_grids and self.gauge.has_drifted(self.last_pass):
            self.regrid()
        sparsity_priors = self._sparsity_priors() if self.problem.sparsity.lamb else []
        if not self.unknowns.size:
            self.damping = math.inf
            return
        system, start, first_damping = self._linearise(), self.unknowns.get(), self.damping
        if not self.values and self._may_interpolate and self.priors and not self.problem.classes:
            data = (system, start, self.loss, self.problem.observations, _RIDGE * self.noise)
            for part in (JUMPS, POLYNOMIAL):
                raise_strengths(list(self.priors.values()), part, *data)
        found = least_squares(
            self._move_to,
            lambda _: system,
            start,
            prior=PriorSum([*self.priors.values(), *sparsity_priors]),
            steps=1,
            damping=self.damping,
            start_loss=self.loss,
        )
        self.damping = max(float(found.damping), _MIN_DAMPING) if found.steps else math.inf
        if stuck := self.damping > MAX_DAMPING:
            self._move_to(start)
        if self.priors and (stuck or len(self.values) % _EVIDENCE_EVERY == 0):
            changed = self._update_priors(system)
            if stuck and changed:  # that was the minimum under the old prior only
                self.damping = first_damping
        self.values.append(self.value)

    def flatten(self, level: int, edges: Tensor) -> None:
        """Replace the splines that `(in, sums)` marks by their means, and stop training them."""
        block = self.blocks[level]
        means = block.spline_statistics(self.last_pass.inputs[level]).mean
        weights = block.splines.coefficients
        weights.copy_(means[:, None].where(edges[:, None], weights))
        if block.splines.base_weight is not None:
            block.splines.base_weight.masked_fill_(edges, 0)
        self.free[level] = self.free[level] & ~edges
        if level:
            unused = ~(self.free[level] | (block.active & ~block.mask)).any(1)
            feeding = self.free[level - 1].clone()
            for node, factors in enumerate(self.blocks[level - 1].factors):
                feeding[:, list(factors)] &= unused[node]
            if feeding.any():
                self.flatten(level - 1, feeding)

    def _move_to(self, weights: Tensor) -> float:
        """Give the blocks these weights, and return their loss."""
        self.unknowns.set(weights)
        return self._evaluate()

    def _evaluate(self) -> float:
        self.last_pass = forward_pass(self.blocks, self.problem.data.x)
        self.loss = self.problem.loss(self.last_pass.output.detach())
        return self.loss

    def _linearise(self) -> NormalEquations:
        run = self.last_pass
        residuals = self.problem.residuals(run.output.detach())
        matrix, gradient = self.unknowns.normal_equations(run, *residuals)
        # Damping by the diagonal suits symbolic edges. It would let a spline's coefficients
        # leap where few rows hold them, so those are damped by their effect on the curve.
        metric = matrix.diagonal() + 1e-30
        for group, span in zip(self.unknowns.groups, self.unknowns.spans, strict=True):
            if isinstance(group, SplineWeights):
                metric[span] = self.gauge.weight_sizes(group).repeat_interleave(group.shape[1])
                self.gauge.add_springs(group, run, matrix[span, span])
            else:
                metric[span] += 0.01 * group.sizes(run).flatten()  # or idle edges would leap
        return NormalEquations(matrix, gradient, metric)

    def _update_priors(self, system: NormalEquations) -> bool:
        """Apply the evidence rule, and tell whether any prior changed notably."""
        ridge = _RIDGE * self.noise
        factor = system.factor(ridge)
        factor = system.factor(ridge + 1e-11) if factor is None else factor
        if factor is None:
            return False
        covariance, weights = torch.cholesky_inverse(factor), self.unknowns.get()
        freedoms = {prior: prior.degrees_of_freedom(covariance) for prior in self.priors.values()}
        self.degrees_of_freedom = sum(float(freedom.sum()) for freedom in freedoms.values())
        # Smoothing by a misfit would keep the curves from ever growing into what they miss.
        noise = self.noise * self.noise_share
        changes = [prior.update(weights, freedom, noise) for prior, freedom in freedoms.items()]
        return any(changes)

    def _list_unknowns(self) -> None:
        """List the free weights afresh; each remaining edge keeps its prior's strengths."""
        for old, prior in self.priors.items():
            self.strengths[old.level][old.sources, old.targets] = prior.strengths
        groups: list[SplineWeights | SymbolicWeights] = []
        for level, block in enumerate(self.blocks):
            if self.free[level].any():
                groups.append(SplineWeights(block, level, self.free[level], self.train_base[level]))
            if self.train_symbolic[level]:
                groups.append(SymbolicWeights(block, level))
        self.unknowns = Unknowns(groups)
        self.priors = {
            g: smoothing_prior(g, span, self.strengths[g.level][g.sources, g.targets])
            for g, span in zip(groups, self.unknowns.spans, strict=True)
            if self.problem.smooth and isinstance(g, SplineWeights)
        }

    def _sparsity_priors(self) -> list[BlockPrior]:
        priors, self.penalty = [], 0.0
        sparsity, dead = self.problem.sparsity, []
        for group, span in zip(self.unknowns.groups, self.unknowns.spans, strict=True):
            if isinstance(group, SymbolicWeights):
                continue
            covariances = _covariances(group, self.last_pass.inputs[group.level])[group.sources]
            covariances *= self.gauge.score_factors(group, self.last_pass).square()[:, None, None]
            weights = group.get()
            scores = (weights[:, None] @ covariances @ weights[..., None]).flatten().abs().sqrt()
            self.penalty += float(sparsity.of_scores(scores))
            stiffness = sparsity.slopes(scores) / (2 * scores + 1e-9)
            priors.append(BlockPrior(span, covariances * stiffness[:, None, None]))
            if (scores < _DEAD).any():
                edges = torch.zeros_like(self.free[group.level])
                edges[group.sources, group.targets] = scores < _DEAD
                dead.append((group.level, edges))
        if not dead:
            return priors
        for level, edges in dead:
            self.flatten(level, edges)
        self.regrid()
        return self._sparsity_priors()


def _covariances(group: SplineWeights, x: Tensor) -> Tensor:
    """`(in, features, features)`: an edge's variance is `wᵀ C w`."""
    means = group.feature_means(x, torch.ones_like(x[:, :1]))
    return group.feature_means(x, None) - means @ means.mT
