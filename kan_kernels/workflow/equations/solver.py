"""The state of a solve: its points, its balance, its grids and the best weights so far."""

import math

import torch
from torch import Tensor, nn

from kan_kernels.data.sampling import seeded
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.workflow.equations.balance import measure_balance
from kan_kernels.workflow.equations.causality import Timeline, initial_time
from kan_kernels.workflow.equations.collocation import Collocation
from kan_kernels.workflow.equations.grids import Grids
from kan_kernels.workflow.equations.jacobian import TermJacobian
from kan_kernels.workflow.equations.probes import derivative_order
from kan_kernels.workflow.equations.smoothness import SmoothCoordinates
from kan_kernels.workflow.equations.step import Step
from kan_kernels.workflow.equations.terms import Batch, Term
from kan_kernels.workflow.equations.weights import Weights, flat

_PROBED_ROWS = 256  # for the checks and the balance
_FIRST_DAMPING, _MOST_DAMPING = 1e-2, 1.0  # new points or knots may open a way where there was none
_RESAMPLE_EVERY = 2  # steps
_REBALANCE_EVERY = 10  # steps; the balance changes only with a nonlinear term or a constant

_JACOBIAN_ENTRIES = 1 << 25  # 268 MB in float64
_ROWS_PER_WEIGHT = 2.0  # a spline's weights are local, so each needs rows of its own
_POINTS_PER_INTERVAL = 6  # of the finest grid; with fewer, random points leave some empty
_LEAST_ROWS = 600
_MOST_FIRST_ROWS = 1000  # without splines, or with too many weights to give each its own rows
_LEAST_STORED_ROWS = 250  # even so few, drawn afresh, give better steps than conjugate gradients
_MOST_ROWS = 6000  # a step then takes seconds
_OVERFIT = 3.0  # a held-out residual this many times the training one asks for more rows
_ROW_GROWTH = 1.15  # at each draw, while it does
_MOST_SLOW_WEIGHTS = 256  # beyond so many passes a step, conjugate gradients are quicker

_PLATEAU_STEPS, _PLATEAU_GAIN = 5, 1.5  # refine once so many steps gain less than this factor
_CHEAP_PLATEAU_GAIN = 5.0  # while grids are small, refining too early costs little
_USEFUL_GAIN = 1.2  # of a refinement, or of the steps before a solve gives up
_MOST_FUTILE_REFINEMENTS = 3  # in a row; a wave may be invisible until the grid is fine enough
_FAR_RESIDUAL = 1e-2  # above it, small grids are refined even if that has not helped yet
_LEAST_PATIENCE, _PATIENCE_SHARE = 30, 1 / 3  # in steps, and as a share of all steps so far
_USUAL_SIZES = (0.1, 10.0)  # a solution of such a size needs no scale of its own


class Solver:
    """`step` improves the model in place. Its parameters must be frozen; `names` are trained."""

    def __init__(self, model: nn.Module, terms: list[Term], names: list[str], grids: Grids) -> None:
        self.model, self.terms, self.grids = model, terms, grids
        self.generator = seeded(0)
        self.probed = [term.draw(_PROBED_ROWS) for term in terms]
        grids.evaluate(terms, self.probed)
        orders = [derivative_order(*pair) for pair in zip(terms, self.probed, strict=True)]
        highest = math.inf if None in orders else max(filter(None, orders), default=0)
        self.points = [
            Collocation(term, order in (None, highest), self.generator)
            for term, order in zip(terms, orders, strict=True)
        ]
        self.initial_time = initial_time(self.probed, orders)
        self._start_networks()
        for term, batch in zip(terms, self.probed, strict=True):
            term.check(batch.points, self.generator)
        idle = grids.idle_parameters()
        self.names = [name for name in names if model.get_parameter(name) not in idle]
        self.weights = Weights(model, self.names)
        self.coordinates = SmoothCoordinates(model, self.weights)
        self.jacobians = self._choose_jacobians()
        self.balance = measure_balance(terms, self.probed)
        self.has_splines = any(isinstance(module, FusedKANLayer) for module in model.modules())
        self.workspace = terms[0].like.new_empty(0)
        self.damping, self.rows = _FIRST_DAMPING, 0.0
        # Of the present training points, once they are known.
        self.leverages: list[Tensor] | None = None
        self.residuals: list[Tensor] | None = None
        # After each step, the mean square of each term's components, before their weights.
        self.trained: list[Tensor] = []
        self.judged: list[Tensor] = []
        self.shares: list[float] = []  # of the held-out residual, by which progress is judged
        self.refinements = [0]  # the steps at which each grid began
        self._resample()
        self.start = _mean_squares(self._judge())

    def scores(self, mean_squares: list[Tensor]) -> Tensor:
        """The balanced residuals against the solution's size; infinite where not finite."""
        totals = torch.stack(mean_squares) @ flat(self.balance.weights).square()
        return (totals.sqrt() / self.balance.size).nan_to_num(math.inf, math.inf).cpu()

    def term_scores(self, mean_squares: Tensor) -> list[float]:
        weights = self.balance.weights
        parts = mean_squares.split([len(each) for each in weights])
        totals = (part @ each.square() for part, each in zip(parts, weights, strict=True))
        return [math.sqrt(total) / self.balance.size for total in totals]

    def step(self) -> None:
        count = len(self.judged)
        if count and not count % _REBALANCE_EVERY:
            self.rebalance()
        if self._should_refine():
            self._refine()
        elif count and not count % _RESAMPLE_EVERY:
            self._resample()
        batches = [points.batch for points in self.points]
        residuals = self._covered_residuals()
        row_weights = self._row_weights(batches, residuals)
        step = Step(
            self.terms, batches, row_weights, self.weights, self.coordinates, self.workspace
        )
        result = step.take(residuals, self.jacobians, self.damping, self.generator)
        self.damping, self.leverages = min(result.damping, _MOST_DAMPING), result.leverages
        self.residuals = result.residuals
        self.trained.append(_mean_squares(result.residuals))
        held_out = self._judge()
        timeline = self._timeline([points.judged for points in self.points], held_out)
        self.judged.append(_mean_squares(held_out))
        self.shares.append(timeline.typical_share() if timeline else 1)

    def _row_weights(self, batches: list[Batch], residuals: list[Tensor]) -> list[Tensor]:
        timeline = self._timeline(batches, residuals)
        rows = timeline.row_weights() if timeline else [r.new_ones(len(r)) for r in residuals]
        pairs = zip(self.balance.weights, rows, strict=True)
        return [components.outer(each) / math.sqrt(len(each)) for components, each in pairs]

    def _timeline(self, batches: list[Batch], residuals: list[Tensor]) -> Timeline | None:
        if self.initial_time is None:
            return None
        return Timeline(self.initial_time, batches, residuals, self.balance)

    @property
    def has_stalled(self) -> bool:
        patience = max(_LEAST_PATIENCE, int(_PATIENCE_SHARE * len(self.judged)))
        return not self._may_refine() and self._gain(0, patience) < _USEFUL_GAIN

    def _gain(self, since: int, steps: int) -> float:
        """By what factor the last steps beat the best of those before them, from `since` on."""
        if len(self.judged) - since <= steps:
            return math.inf
        scores = self.scores(self.judged[since:])
        scores *= scores.new_tensor(self.shares[since:])
        return float((scores[:-steps].min() / scores[-steps:].min()).nan_to_num(1))

    def _may_refine(self) -> bool:
        if not (self.jacobians and self.grids.can_refine):
            return False
        if len(self.refinements) <= _MOST_FUTILE_REFINEMENTS or self._may_hide_a_layer():
            return True
        steps = len(self.judged) - self.refinements[-_MOST_FUTILE_REFINEMENTS]
        return self._gain(0, steps) >= _USEFUL_GAIN

    def _may_hide_a_layer(self) -> bool:
        """Whether a thin layer, which no coarse grid gains on, could be what stalls the fit."""
        is_far = self.scores(self.judged).min() > _FAR_RESIDUAL
        return bool(is_far) and self.grids.are_cheap

    def _should_refine(self) -> bool:
        gain = self._gain(self.refinements[-1], _PLATEAU_STEPS)
        is_cheap = self.grids.are_cheap
        return gain < (_CHEAP_PLATEAU_GAIN if is_cheap else _PLATEAU_GAIN) and self._may_refine()

    def _refine(self) -> None:
        scores = self.term_scores(self.judged[-1])
        shares = [points.share for points in self.points]
        worst = max(range(len(scores)), key=lambda index: (shares[index], scores[index]))
        term = self.terms[worst]
        self.grids.refine(term, term.draw(_MOST_ROWS), self.balance.weights[worst])
        self.weights = Weights(self.model, self.names)
        self.coordinates = SmoothCoordinates(self.model, self.weights)
        self.refinements.append(len(self.judged))
        self._resample()

    def rebalance(self) -> None:
        """Measure the terms' weights and the solution's size again."""
        balance = measure_balance(self.terms, self.probed)
        if math.isfinite(balance.size) and flat(balance.weights).all():
            self.balance = balance

    def _resample(self) -> None:
        """Draw about `rows` residuals, and more whenever the fit learns its points by heart."""
        size = self.weights.size
        most = min(_MOST_ROWS, _JACOBIAN_ENTRIES // size) if self.jacobians else _MOST_ROWS
        if self.judged:
            trained, judged = self.scores([self.trained[-1], self.judged[-1]])
            self.rows *= _ROW_GROWTH if judged > _OVERFIT * trained else 1
        least = _ROWS_PER_WEIGHT * size
        if not (self.has_splines and self.jacobians) or self.grids.are_large:
            least = min(least, _MOST_FIRST_ROWS)
        weights = self.balance.weights
        total = sum(points.share * len(w) for points, w in zip(self.points, weights, strict=True))
        covering = _POINTS_PER_INTERVAL * self.grids.finest * total
        self.rows = min(max(self.rows, least, covering, _LEAST_ROWS), most)
        spare = _JACOBIAN_ENTRIES // size if self.jacobians else math.inf
        fixed = sum(
            p.pool.size * len(w) for p, w in zip(self.points, weights, strict=True) if p.pool
        )
        for index, points in enumerate(self.points):
            count = int(self.rows * points.share / total)
            if points.pool is not None and fixed <= spare:
                count = points.pool.size
            points.resample(
                count, weights[index], self.leverages[index] if self.leverages else None
            )
        self.leverages = self.residuals = None

    def recheck(self, mean_squares: Tensor) -> Tensor:
        """These held-out results of the present model, unless many more points show far worse."""
        fresh = _mean_squares([points.fresh_residuals() for points in self.points])
        old, new = self.scores([mean_squares, fresh])
        return fresh if _OVERFIT * old < new < math.inf else mean_squares

    def _judge(self) -> list[Tensor]:
        return self.grids.evaluate(self.terms, [points.judged for points in self.points])

    def _covered_residuals(self) -> list[Tensor]:
        """The training residuals, once the grids cover those points and the held-out ones."""
        batches, residuals = [points.batch for points in self.points], self.residuals
        if residuals is None:
            residuals = self.grids.evaluate(self.terms, batches, keep_inputs=True)
        if self.grids.cover():
            self.coordinates = SmoothCoordinates(self.model, self.weights)
            return self.grids.evaluate(self.terms, batches, keep_inputs=True)
        return residuals

    def _start_networks(self) -> None:
        """Start new KANs on their inputs, at the size that the terms ask of the solution."""
        self._judge()
        if not (last_blocks := self.grids.start()):
            return
        for block in last_blocks:
            block.gain.zero_()
        # With outputs of zero, the balanced residual is about as large as the solution.
        weights = measure_balance(self.terms, self.probed).weights
        squares = _mean_squares(self.grids.evaluate(self.terms, self.probed))
        size = float(squares @ flat(weights).square()) ** 0.5
        usual = min(max(size, _USUAL_SIZES[0]), _USUAL_SIZES[1])
        for block in last_blocks:
            block.gain.fill_(1)
            block.gain[[factors[0] for factors in block.factors]] = (
                size / usual if 0 < size < math.inf else 1
            )

    def _choose_jacobians(self) -> list[TermJacobian] | None:
        """None, where a stored Jacobian would be too large or too slow."""
        if self.weights.size * _LEAST_STORED_ROWS > _JACOBIAN_ENTRIES:
            return None
        pairs = zip(self.terms, self.probed, strict=True)
        jacobians = [TermJacobian(term, batch, self.weights) for term, batch in pairs]
        slow = {name for jacobian in jacobians for name in jacobian.slow_names}
        return jacobians if Weights(self.model, slow).size <= _MOST_SLOW_WEIGHTS else None


def _mean_squares(residuals: list[Tensor]) -> Tensor:
    return flat(values.square().mean(0) for values in residuals)
