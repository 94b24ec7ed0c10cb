"""From points to a formula, in one call."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np
import sympy
import torch
from tqdm.auto import tqdm

from kan_kernels.data.datasets import Data, Split, read_dataset
from kan_kernels.data.sampling import bounded_rows, seeded
from kan_kernels.data.tables import Table, as_tensor
from kan_kernels.layers.library import FunctionLike
from kan_kernels.layers.stack import Sample, Stack
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.compiling import compile_formula
from kan_kernels.symbolic.edges import read_library
from kan_kernels.symbolic.formulas import make_symbols
from kan_kernels.symbolic.search import networks as kans
from kan_kernels.symbolic.search.frames import frame_at, origins_below, shifted
from kan_kernels.symbolic.search.judging import Judge
from kan_kernels.symbolic.search.problem import Problem
from kan_kernels.symbolic.search.reporting import Report
from kan_kernels.symbolic.search.results import Discoveries, Discovery
from kan_kernels.symbolic.search.rules import OutOfTime, Rules
from kan_kernels.symbolic.search.search import Search
from kan_kernels.workflow.grids import lay_grids

MIN_ROWS = 5  # three constants, and two rows to test them
MAX_COLUMNS = 32  # beyond it, the stocks of terms hold too few products to be of use
_MOST_ROWS = 4000  # more would only narrow the constants, at a cost to every turn
_LARGEST_VALUE = 1e100  # its square, and the inverse of that, must fit float64
_SEARCH_SHARE = 0.9  # of the time; the rest is for the final choice
MOST_TURNS = 3000  # ends a search that has no time limit, after some minutes
_SECOND_FRAME_TURN = 5  # one turn in this many goes to the frame that is not in the lead
_FIRST_NETWORK_TURN, _NETWORK_TURNS = 30, 25  # a KAN takes as long as ten to fifty turns


class Rows(NamedTuple):
    """A bounded number of rows, shuffled, in float64 on the CPU."""

    x: torch.Tensor
    y: torch.Tensor  # (rows, outputs)
    sigma: torch.Tensor | None
    names: list[str] | None
    target_names: list[str] | None


def discover(
    make: Callable[..., Stack],
    table: Rows,
    time_limit: float,
    var: Sequence[str | sympy.Expr] | None,
    lib: Iterable[FunctionLike] | None,
    progress: bool,
) -> Discovery[Stack] | Discoveries[Stack]:
    if not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, got {time_limit!r}")
    symbols, functions = make_symbols(var, table.names, table.x.shape[1]), read_library(lib)
    outputs, found = table.y.shape[1], []
    for output in range(outputs):
        rules = Rules(functions, time_limit)
        sigma = None if table.sigma is None else table.sigma[:, output].numpy()
        data = Split(table.x, table.y[:, output, None])
        bar = tqdm(total=100, disable=not progress, bar_format="{bar} {elapsed}", leave=False)
        rules.on_tick = functools.partial(_show_progress, bar)
        with bar, np.errstate(all="ignore"):
            problem = Problem(data.x.numpy().T, data.y[:, 0].numpy(), sigma, rules)
            found.append(_discover_one(make, problem, data, symbols))
        found[-1].model.feature_names = table.names
        found[-1].model.target_names = table.target_names and [table.target_names[output]]
    result = found[0] if outputs == 1 else Discoveries(found)
    if progress:
        print(result)
    return result


def _show_progress(bar: tqdm, share: float) -> None:
    bar.update(int(100 * min(share, 1)) - bar.n)


def read_table(x: Data, y: Table | None, sigma: Table | float | None, seed: int) -> Rows:
    data, _, names, targets = read_dataset(x, y, None, "cpu")
    rows, columns = data.x.shape
    if rows < MIN_ROWS or columns > MAX_COLUMNS:
        raise ValueError(
            f"discover takes at least {MIN_ROWS} rows and at most {MAX_COLUMNS} columns, got "
            f"shape {(rows, columns)}"
        )
    if data.y.dim() > 2 or not data.y.numel():
        raise ValueError(f"y must have shape (rows,) or (rows, outputs), got {tuple(data.y.shape)}")
    inputs, labels = data.x.double(), data.y.double().reshape(rows, -1)
    for name, sizes in (("x", inputs.abs().amax(0)), ("y", labels.abs().amax(0))):
        if ((sizes > _LARGEST_VALUE) | ((sizes > 0) & (sizes < 1 / _LARGEST_VALUE))).any():
            raise ValueError(
                f"a column of {name} is beyond {_LARGEST_VALUE:g} or its inverse: rescale it"
            )
    # The extremes come first, so that even a few rows show where a formula must be defined.
    priority, both = torch.rand(rows, generator=seeded(seed)), torch.cat([inputs, labels], 1)
    priority[torch.cat([both.argmin(0), both.argmax(0)])] += 1
    order = priority.topk(min(rows, _MOST_ROWS)).indices
    bars = None if sigma is None else _read_sigma(sigma, labels.shape)[order]
    return Rows(inputs[order], labels[order], bars, names, targets)


def _read_sigma(sigma: Table | float, shape: torch.Size) -> torch.Tensor:
    bars = as_tensor("sigma", sigma).detach().double().cpu()
    if bars.shape not in ((), shape[:1], (shape[0], 1), shape):
        raise ValueError(
            f"sigma must be one number, one for each of the {shape[0]} rows, or have y's shape; "
            f"got shape {tuple(bars.shape)}"
        )
    bars = bars.reshape(len(bars) if bars.dim() else 1, -1).expand(shape)
    if len(broken := (~((bars > 0) & bars.isfinite())).nonzero()):
        row, column = broken[0].tolist()
        raise ValueError(
            f"sigma must be positive and finite, but holds {bars[row, column]} in row {row}"
        )
    return bars


def _discover_one(
    make: Callable[..., Stack], problem: Problem, data: Split, symbols: list[sympy.Expr]
) -> Discovery[Stack]:
    rules, networks = problem.rules, kans.Networks(make, data, problem.rules)
    rules.usable_share = math.inf  # the first fits are always made
    searches = [Search(problem, frame_at(np.zeros(len(problem.x)), problem.x, problem.y))]
    rules.usable_share, cut_short = _SEARCH_SHARE, None
    try:
        _take_turns(searches, networks)
    except OutOfTime:
        cut_short = rules.time_limit
    rules.usable_share = 1.0
    verdict = Judge(searches, _leader(searches)).verdict()
    report, is_found = Report(verdict, problem, symbols), verdict.status != "none"
    message = report.message(cut_short)
    model: Stack
    if not is_found:
        spline = networks.fallback()
        model, rmse = cast(Stack, spline.model), spline.error * networks.spread
        message += f" The spline model has a held-out RMSE of {rmse:.2e}."
    else:
        model = compile_formula(report.best, len(symbols), make)
        rmse = report.rmse(verdict.best.formula)
        kept = data.rows(bounded_rows(data.x))
        model.sample = Sample(kept.x, kept.y)
        lay_grids(model.blocks, kept.x)
    return Discovery(
        formula=report.written(verdict.best.formula) if is_found else None,
        status=verdict.status,
        constants=report.constants() if is_found else [],
        rivals=list(report.rivals),
        rmse=rmse,
        model=model,
        variables=symbols,
        candidates=report.candidates(),
        source=verdict.best.source,
        message=message,
    )


def _take_turns(searches: list[Search], networks: kans.Networks) -> None:
    """Search the data as it is; and, since its origins may be arbitrary, from its own corner."""
    first, shapes = searches[0], list(kans.SHAPES)
    problem = first.problem
    for turn in range(1, MOST_TURNS):
        leader = _leader(searches)
        if leader.is_settled:
            return
        if turn % _SECOND_FRAME_TURN == 0 and not leader.is_exact:
            if len(searches) == 1:
                frame = frame_at(origins_below(problem.x), problem.x, problem.y)
                searches.append(Search(problem, frame))
            next(each for each in searches if each is not leader).turn()
        elif not leader.turn():
            return
        is_due = turn >= _FIRST_NETWORK_TURN and (turn - _FIRST_NETWORK_TURN) % _NETWORK_TURNS == 0
        is_open = shapes and len(problem.x) > 1 and not (leader.is_noise or leader.is_exact)
        if is_due and is_open and (formula := networks.formula_of(shapes.pop(0))) is not None:
            columns = [shifted(c, -origin, True) for c, origin in enumerate(problem.origins)]
            first.adopt(first.frame.adopted(ex.substitute(formula, columns)), kans.SOURCE)


def _leader(searches: Sequence[Search]) -> Search:
    """The first frame, unless another has explained the data and done so more briefly."""
    return min(
        (s for s in searches if s is searches[0] or s.is_noise or s.is_exact), key=lambda s: s.score
    )
