"""Levenberg-Marquardt for squared error and cross-entropy, on a float64 copy of the model."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from kan_kernels.layers.block import KANBlock
from kan_kernels.workflow.grids import update_grids
from kan_kernels.workflow.marquardt.gauge import Gauge
from kan_kernels.workflow.marquardt.jacobian import (
    SplineWeights,
    SymbolicWeights,
    Unknowns,
    forward_pass,
)
from kan_kernels.workflow.marquardt.problem import Problem, free_edges
from kan_kernels.workflow.marquardt.smoothing import Smoothing
from kan_kernels.workflow.marquardt.system import DampedSystem

_DEAD = 1e-4  # under the sparsity penalty, an edge with a lower score never comes back
_EVIDENCE_EVERY = 3
_PATIENCE = 5
_TOLERANCE = 5e-3
_MOST_DAMPING = 1e6
# A network searches as well as fits, so each weight uses up more than one degree of freedom.
_CAUTION = 2.0


_BEFORE_STEP: ContextVar[Callable[[], None]] = ContextVar("before_step", default=lambda: None)


@contextmanager
def interruptible(check: Callable[[], None]) -> Iterator[None]:
    """Call `check`, which may raise, before every step, those of the random starts too."""
    token = _BEFORE_STEP.set(check)
    try:
        yield
    finally:
        _BEFORE_STEP.reset(token)


class Marquardt:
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
        self.strengths = [block.gain.new_ones(*block.mask.shape, 3) for block in self.blocks]
        self.values: list[float] = []
        self.penalty = self.determined = 0.0
        self.regrid()
        self.damping = damping or max(1e-16, min(self.loss, 1))
        for prior in self.priors.values():
            prior.start(self.noise, most=max(0.1 * min(self.loss, 1), 1e-3))

    @property
    def noise(self) -> float:
        """The variance of the loss's residuals, over their number."""
        labels = self.problem.data.y
        if self.problem.classes:
            return _CAUTION * 0.5 / len(labels)
        # An error above the labels' own spread is a misfit, and no sign of noise.
        return min(self.loss, 1) / (labels.numel() * self._spare_share)

    @property
    def _spare_share(self) -> float:
        return max(0.1, 1 - _CAUTION * self.determined / self.problem.data.y.numel())

    @property
    def value(self) -> float:
        return self.loss + self.problem.sparsity.lamb * self.penalty

    @property
    def outlook(self) -> float:
        """The value to expect on new rows, by generalised cross-validation."""
        outlook = self.value + self.loss * (self._spare_share**-2 - 1)
        return outlook if math.isfinite(outlook) else math.inf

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
        return stalled or self.damping > _MOST_DAMPING or self.loss < 1e-30

    def run(self, steps: int) -> "Marquardt":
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
        self.pass_ = forward_pass(self.blocks, x)
        self.loss = self.problem.loss(self.pass_.output.detach())
        self._list_unknowns()

    def step(self) -> None:
        _BEFORE_STEP.get()()
        if self.problem.move_grids and self.gauge.has_drifted(self.pass_):
            self.regrid()
        pulls = self._sparsity_matrices() if self.problem.sparsity.lamb else {}
        if not self.unknowns.size:
            self.damping = math.inf
            return
        residuals = self.problem.residuals(self.pass_.output.detach())
        system = DampedSystem(self.unknowns, self.pass_, residuals, self.gauge, self.priors, pulls)
        before, growth = self.loss + system.penalties(system.start), 3.0
        first_damping = self.damping
        while self.damping <= _MOST_DAMPING:
            if (found := system.solve(self.damping)) is not None:
                weights, expected = found
                self.unknowns.set(weights)
                trial = forward_pass(self.blocks, self.problem.data.x)
                loss = self.problem.loss(trial.output.detach())
                gained = before - loss - system.penalties(weights)
                if gained > 0 and expected > 0:  # never true of NaN
                    self.pass_, self.loss = trial, loss
                    change = max(0.15, 1 - (2 * min(gained / expected, 1) - 1) ** 3)
                    self.damping = max(self.damping * change, 1e-18)
                    break
            self.damping *= growth
            growth *= 2
        else:
            self.unknowns.set(system.start)
            self.pass_ = forward_pass(self.blocks, self.problem.data.x)
        stuck = self.damping > _MOST_DAMPING
        if self.priors and (stuck or len(self.values) % _EVIDENCE_EVERY == 0):
            counts = system.determined(0.01 * self.noise)
            self.determined = sum(float(count.sum()) for count in counts.values())
            moved = [
                self.priors[index].update(count, self.noise) for index, count in counts.items()
            ]
            if stuck and any(moved):  # that was the minimum under the old prior only
                self.damping = first_damping
        self.values.append(self.value)

    def flatten(self, level: int, edges: Tensor) -> None:
        """Replace the splines that `(in, sums)` marks by their means, and stop training them."""
        block = self.blocks[level]
        means = block.spline_statistics(self.pass_.inputs[level]).mean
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

    def _list_unknowns(self) -> None:
        groups: list[SplineWeights | SymbolicWeights] = []
        self.priors: dict[int, Smoothing] = {}
        for level, block in enumerate(self.blocks):
            if self.free[level].any():
                weights = SplineWeights(block, level, self.free[level], self.train_base[level])
                if self.problem.smooth:
                    self.priors[len(groups)] = Smoothing(weights, self.strengths[level])
                groups.append(weights)
            if self.train_symbolic[level]:
                groups.append(SymbolicWeights(block, level))
        self.unknowns = Unknowns(groups)

    def _sparsity_matrices(self) -> dict[int, Tensor]:
        matrices, self.penalty = {}, 0.0
        sparsity, dead = self.problem.sparsity, []
        for index, group in enumerate(self.unknowns.groups):
            if isinstance(group, SymbolicWeights):
                continue
            covariances = _covariances(group, self.pass_.inputs[group.level])[group.sources]
            covariances *= self.gauge.score_factors(group, self.pass_).square()[:, None, None]
            weights = group.get()
            scores = (weights[:, None] @ covariances @ weights[..., None]).flatten().abs().sqrt()
            self.penalty += float(sparsity.of_scores(scores))
            stiffness = sparsity.slopes(scores) / (2 * scores + 1e-9)
            matrices[index] = covariances * stiffness[:, None, None]
            if (scores < _DEAD).any():
                edges = torch.zeros_like(self.free[group.level])
                edges[group.sources, group.targets] = scores < _DEAD
                dead.append((group.level, edges))
        if not dead:
            return matrices
        for level, edges in dead:
            self.flatten(level, edges)
        self.regrid()
        return self._sparsity_matrices()


def _covariances(group: SplineWeights, x: Tensor) -> Tensor:
    """`(in, features, features)`: an edge's variance is `wᵀ C w`."""
    means = group.feature_means(x, torch.ones_like(x[:, :1]))
    return group.feature_means(x, None) - means @ means.mT
