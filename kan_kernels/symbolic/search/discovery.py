"""From points to a formula, in one call."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from kan_kernels.data.datasets import Split, read_dataset
from kan_kernels.data.sampling import bounded_rows, seeded
from kan_kernels.layers.library import FunctionLike
from kan_kernels.layers.stack import Sample, Stack
from kan_kernels.symbolic.algebra import to_sympy
from kan_kernels.symbolic.compiling import compile_tree
from kan_kernels.symbolic.edges import read_library
from kan_kernels.symbolic.formulas import make_symbols
from kan_kernels.symbolic.polish import Target, polish
from kan_kernels.symbolic.search.curves import reread
from kan_kernels.symbolic.search.judging import Judge, Verdict
from kan_kernels.symbolic.search.networks import ADDITIVE, Networks, unit_of
from kan_kernels.symbolic.search.pool import OutOfTime, Pool, Rules
from kan_kernels.symbolic.search.stages import MAY_STOP, stages
from kan_kernels.workflow.grids import lay_grids

MIN_ROWS = 20
MAX_COLUMNS = 32
_MOST_ROWS = 4000
_NETWORK_ROWS = 800
_SEARCH_ROWS = 192
_HELD_OUT = 0.25
_SEARCH_SHARE = 0.85  # of the time; the rest is for the final choice
_PRECISE = 1e-5  # an error this small, if it is noise, comes from rounded labels


class Candidate(NamedTuple):
    formula: Any
    size: float
    rmse: float


@dataclass(frozen=True)
class Discovery(Generic[Stack]):
    """Errors are measured on held-out rows."""

    formula: Any  # a SymPy expression, or None if no formula fits
    rmse: float  # the model's
    model: Stack = field(repr=False)  # computes the formula; else the best spline network
    variables: list[Any]
    candidates: list[Candidate]  # the runners-up, the shortest first
    message: str

    def __str__(self) -> str:
        return self.message


def discover(
    make: Callable[..., Stack],
    x: Any,
    y: Any,
    seed: int,
    time_limit: float,
    var: Sequence[Any] | None,
    lib: Iterable[FunctionLike] | None,
    progress: bool,
) -> Discovery[Stack]:
    start = time.monotonic()
    if not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, got {time_limit!r}")
    data, names = _read(x, y, seed)
    symbols = make_symbols(var, names, data.x.shape[1])
    rules = Rules(read_library(lib), start + _SEARCH_SHARE * time_limit)
    cut = round(_HELD_OUT * len(data.x))
    held_out, train = data.rows(slice(cut)), data.rows(slice(cut, None))
    x_units, y_unit = [unit_of(column) for column in train.x.T], unit_of(train.y)

    def rescaled(split: Split) -> Target:
        columns = np.ascontiguousarray((split.x.numpy() / x_units).T)
        return Target(columns, split.y[:, 0].numpy() / y_unit)

    judge = Judge(rescaled(train), rescaled(held_out))
    pool = Pool(judge.train.rows(slice(_SEARCH_ROWS)), rules, judge.exact)
    networks = Networks(make, train.rows(slice(_NETWORK_ROWS)), held_out, x_units, y_unit)
    with tqdm(
        total=100, disable=not progress, bar_format="{desc} {bar} {elapsed}", leave=False
    ) as bar:
        rules.on_tick = lambda: bar.update(
            int(100 * min(1, (time.monotonic() - start) / time_limit)) - bar.n
        )
        finished = _search(pool, judge, networks, lambda text: bar.set_description_str(text, False))
        ranking = judge.ranking(pool)
        rules.deadline = start + time_limit
        answer = _answer(ranking, judge, networks, rules)

    spread = judge.train.spread * y_unit
    written = {
        verdict: judge.in_units(verdict, x_units, y_unit)
        for verdict in ranking
        if verdict.error < math.inf
    }
    formulas = {to_sympy(tree, symbols, final=True): verdict for verdict, tree in written.items()}
    formula = None if answer is None else to_sympy(written[answer], symbols, final=True)
    others = [Candidate(f, v.size, v.error * spread) for f, v in formulas.items() if f != formula]
    model: Any
    if answer is None:
        assert networks.best is not None
        model = networks.best.model
    else:
        model = compile_tree(written[answer], len(symbols), make)
        kept = train.rows(bounded_rows(train.x))
        model.sample = Sample(kept.x, kept.y)
        lay_grids(model.blocks, model.sample.x)
    model.feature_names = names
    rmse = math.sqrt((model.activations(held_out.x)[-1] - held_out.y).square().mean())
    message = f"{formula} has a held-out RMSE of {rmse:.2e}"
    if answer is None:
        message = "no formula fits" if finished else f"no formula found in {time_limit:g} s fits"
        message += f"; the spline model has a held-out RMSE of {rmse:.2e}"
    if progress:
        print(message)
    others.sort(key=lambda candidate: candidate[1:])
    return Discovery(formula, rmse, model, symbols, others, message)


def _read(x: Any, y: Any, seed: int) -> tuple[Split, list[str] | None]:
    """A bounded number of rows, shuffled, in float64 on the CPU."""
    data, _, names, _ = read_dataset(x, y, None, "cpu")
    rows, columns = data.x.shape
    if data.y.numel() != rows:
        raise ValueError(f"discover takes one label for each row, got shape {tuple(data.y.shape)}")
    if rows < MIN_ROWS or columns > MAX_COLUMNS:
        raise ValueError(
            f"discover takes at least {MIN_ROWS} rows and at most {MAX_COLUMNS} columns, got "
            f"shape {(rows, columns)}"
        )
    data = data.rows(torch.randperm(rows, generator=seeded(seed))[:_MOST_ROWS])
    return Split(data.x.double(), data.y.double().reshape(-1, 1)), names


def _search(pool: Pool, judge: Judge, networks: Networks, show: Callable[[str], None]) -> bool:
    """Whether the search ended before its time did."""
    checked = None
    try:
        for stage in stages(pool, judge.train, networks):
            best = pool.best
            show(f"{stage}, error {best.error:.1e}")
            convincing = best.error < (100 * _PRECISE if best.skeleton <= 7 else _PRECISE)
            if best is not checked and (convincing or stage == MAY_STOP):
                checked = best
                refitted = judge.measure(polish(best.tree, judge.train).tree)
                if refitted.leaves_only_noise and _matches(refitted, networks):
                    if pool.is_solved and len(pool.target.x) > 1:
                        reread(pool)
                    break
            pool.rules.tick()
    except OutOfTime:
        return False
    return True


def _matches(verdict: Verdict, networks: Networks) -> bool:
    spline = networks.best
    return verdict.error < _PRECISE or spline is None or verdict.error <= 1.15 * spline.error


def _answer(
    ranking: list[Verdict], judge: Judge, networks: Networks, rules: Rules
) -> Verdict | None:
    """The best formula, if it leaves only noise, explains something, and rivals the splines."""
    best = ranking[0]
    if best.leaves_only_noise and best.error < _PRECISE:
        return best
    if networks.best is None:
        networks.grow(ADDITIVE, lambda: None)
    with contextlib.suppress(OutOfTime):
        networks.finest(rules.tick)
    explains = (
        not best.tree.is_number and best.error < 0.95 * judge.held_out.spread / judge.train.spread
    )
    return best if best.leaves_only_noise and explains and _matches(best, networks) else None
