"""`solve`: checks its arguments, runs the steps, and says how far they got."""

import itertools
import math
import numbers
import warnings
from collections.abc import Iterable
from time import perf_counter

import torch
from torch import nn

from kan_kernels.bases.arguments import positive_int
from kan_kernels.workflow.equations.grids import Grids
from kan_kernels.workflow.equations.model_state import Snapshot, prepared, trained_names
from kan_kernels.workflow.equations.solver import Solver
from kan_kernels.workflow.equations.terms import Points, Residual, Sampler, read_terms

_DEFAULT_STEPS = 500  # with no time limit
_DEFAULT_GOAL = 1e-9  # about where the normal equations run out of digits in float64
_ACCEPTABLE = 1e-3  # without a tolerance, a larger residual has not converged
_MOST_BROKEN_STEPS = 3  # in a row; new points may cure a residual that is not finite


class SolveHistory(dict[str, list[float]]):
    """The relative residual after each step: "train_loss", and "test_loss" on held-out points.

    Attributes:
        residual: the relative residual of the weights that the model was left with.
        term_residuals: each term's part of it; their squares add up.
        converged: whether `residual` is within the tolerance.
        message: all that, and why the solve stopped, as a sentence.
    """

    residual: float
    term_residuals: list[float]
    converged: bool
    message: str


def solve(
    model: nn.Module,
    terms: Iterable[tuple[Residual, Points | Sampler]],
    steps: int | None = None,
    time_limit: float | None = None,
    progress: bool = True,
    *,
    tolerance: float | None = None,
) -> SolveHistory:
    """Train a module in place until the residuals of some differential equations vanish.

    It runs Levenberg-Marquardt in float64 on every parameter that requires a gradient. It balances
    the terms, moves points to where the residual is large, and sets and refines the grids of any
    `KAN` in the model. Whatever stops it, the model keeps the best weights so far.

    Args:
        model: any module. An unknown constant is one more `nn.Parameter` of it.
        terms: pairs `(residual, points)`. `residual(model, x)` gives `(rows,)` or `(rows, k)`
            values, where row n depends on `x[n]` alone; x requires a gradient. `points` is
            `(rows, in)`, or a function that draws fresh points. That takes no argument, or their
            number.
        steps: the most steps to take. The default is 500, or no limit with a `time_limit`.
        time_limit: the most seconds to take.
        progress: whether to show a progress bar and the result.
        tolerance: stop at this relative residual, and warn if it is not reached. By default it
            goes on while that helps, and warns above 1e-3.

    Returns:
        The history, with the attributes `residual`, `term_residuals`, `converged` and `message`.

    Example:
        >>> def decay(model, t):
        ...     u = model(t)
        ...     return torch.autograd.grad(u.sum(), t, create_graph=True)[0] + u
        >>> model = kk.KAN([1, 1], k=5, seed=0)
        >>> terms = [(decay, lambda n: torch.rand(n, 1)), (lambda m, t: m(t) - 1, [[0.0]])]
        >>> kk.solve(model, terms, progress=False).converged
        True
        >>> round(model.predict([1.0]).item(), 5)
        0.36788
    """
    began = perf_counter()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    for name, value in {"time_limit": time_limit, "tolerance": tolerance}.items():
        if value is not None and not (isinstance(value, numbers.Real) and value > 0):
            raise ValueError(f"{name} must be a positive number, got {value!r}")
    if steps is not None or time_limit is None:
        steps = positive_int("steps", _DEFAULT_STEPS if steps is None else steps)
    names, grids = trained_names(model), Grids(model)
    rounding = torch.finfo(model.get_parameter(names[0]).dtype).eps
    goal = tolerance or max(_DEFAULT_GOAL, min(rounding, _ACCEPTABLE))
    with prepared(model), torch.no_grad():
        run = _Run(model)
        try:
            like = model.get_parameter(names[0]).detach()
            solver = Solver(model, read_terms(model, terms, like), names, grids)
            reason = run.take_steps(solver, steps, began + (time_limit or math.inf), goal, progress)
        finally:
            run.best.restore()
            if run.best_squares is not None:
                grids.settle()
        assert run.best_squares is not None
        solver.rebalance()
        squares = solver.recheck(run.best_squares)
    history = _report(solver, squares, reason, tolerance or _ACCEPTABLE)
    if not history.converged:
        warnings.warn(history.message, RuntimeWarning, stacklevel=2)
    elif progress:
        print(history.message)
    return history


class _Run:
    """The loop, and the best state that it has seen."""

    def __init__(self, model: nn.Module) -> None:
        self.best = Snapshot(model)
        self.best_squares: torch.Tensor | None = None

    def take_steps(
        self, solver: Solver, steps: int | None, deadline: float, goal: float, progress: bool
    ) -> str:
        """Returns why it stopped."""
        from tqdm.auto import tqdm

        score, duration = self._remember(solver, solver.start), 0.0
        with tqdm(total=steps, disable=not progress) as bar:
            for count in itertools.count():
                now = perf_counter()
                recent = solver.trained[-_MOST_BROKEN_STEPS:]
                reasons = {
                    "it reached its goal": score <= goal,
                    "the residual was not finite": count >= _MOST_BROKEN_STEPS
                    and not solver.scores(recent).isfinite().any(),
                    "further steps did not help": solver.has_stalled,
                    "it ran out of steps": count == steps,
                    "it ran out of time": now + duration > deadline,
                }
                if any(reasons.values()):
                    break
                solver.step()
                score = self._remember(solver, solver.judged[-1])
                if score <= goal:  # which must also hold against the solution's present size
                    solver.rebalance()
                    score = self._remember(solver, solver.judged[-1])
                duration = perf_counter() - now
                text = f"residual: {score:.2e} | weights: {solver.weights.size}"
                bar.set_description_str(text, refresh=False)
                bar.update()
            bar.total = bar.n  # stopping early is a finished job
        return next(reason for reason, applies in reasons.items() if applies)

    def _remember(self, solver: Solver, squares: torch.Tensor) -> float:
        """Keep the present state if it is the best, and return the best score."""
        best = squares if self.best_squares is None else self.best_squares
        new, old = solver.scores([squares, best]).tolist()
        if new <= old:
            self.best, self.best_squares = Snapshot(solver.model), squares
        return min(new, old)


def _report(solver: Solver, squares: torch.Tensor, reason: str, tolerance: float) -> SolveHistory:
    has_held_out = any(points.held_out for points in solver.points)
    series = {
        "train_loss": solver.trained,
        **({"test_loss": solver.judged} if has_held_out else {}),
    }
    history = SolveHistory({k: solver.scores(v).tolist() if v else [] for k, v in series.items()})
    history.term_residuals = solver.term_scores(squares)
    history.residual = math.hypot(*history.term_residuals)
    history.converged = history.residual <= tolerance
    history.message = (
        f"solve {'converged' if history.converged else 'has not converged'}: the relative residual "
        f"is {history.residual:.2e} on {'held-out' if has_held_out else 'the training'} points, "
        f"and it stopped after {len(solver.trained)} steps because {reason}"
    )
    if not history.converged:
        worst = solver.points[int(torch.tensor(history.term_residuals).argmax())]
        history.message += f"; {worst.term.name} is furthest from zero"
        if worst.may_be_measurements:
            history.message += ", as it must be if it holds noisy measurements"
    return history
