"""Changes that may improve a formula: a term or a function more, one less, or another one.

A change at any place moves the output in proportion to that place's influence. So a few matrix
products rank every term and every argument at every place, net of what refitting the other
constants and exponents would gain. Only the best changes are then fitted.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.algebra import with_completed_squares
from kan_kernels.symbolic.evaluation import evaluate
from kan_kernels.symbolic.expressions import Sum
from kan_kernels.symbolic.polish import polish
from kan_kernels.symbolic.search.pool import Entry, Pool, entry_of
from kan_kernels.symbolic.search.powers import whole_powers
from kan_kernels.symbolic.search.rules import nyquist
from kan_kernels.symbolic.search.shapes import MOST_TURN, TURN_STEP, Cost, Edge, Matches
from kan_kernels.symbolic.search.sites import Mode, Neighbourhood, Site
from kan_kernels.symbolic.search.terms import Stocks, Terms

# These counts give ranking and fitting about equal shares of a turn's time.
_TERM_TRIALS, _CURVE_TRIALS = 4, 8  # fits for each formula, of stock terms and of functions
_LOOSE_TRIALS = 2  # of the functions, also with their arguments' exponents free
_SCANS = 3  # pairs of a place and an argument, for each way of choosing them
_SWAPS = 4  # functions and powers whose replacement is looked for
_FAMILIES = 2  # the best stock terms for each place
_CURVES = 5  # the best functions for each place and argument
_SAME_ERROR = 1e-5  # relative; well above the rounding error of the quadratic form
_REPEAT = 0.05  # added to a change's cost for each better one of its kind, to spread the trials
_CONSTANT_SIZE = 3.0  # of the α or the exponent that a mode adds
_WAVE_SIZE = 16.0  # of a wave with a phase and an offset
_MOST_SHIFTED = 3  # constants of a formula whose columns all get a free origin
_BIN_ROWS = 384  # rows that the search for arguments uses; it looks for large effects only
_BINS = 20  # four to a period, for five periods
_CACHED_EDGES = 48  # each holds about a megabyte
_WAVE_COLUMNS = 3  # each costs megabytes, and fast waves are rare among many columns
_MOST_PERIODS = 200  # over a column's range, in the scan for fast waves


class Change(NamedTuple):
    cost: float
    site: Site
    curve: Sum
    mode: Mode
    loosely: bool = False  # whether its own exponents are in doubt


class Mover:
    """Tries changes to the formulas of one pool."""

    def __init__(self, pool: Pool, stocks: Stocks) -> None:
        self.pool, self.stocks = pool, stocks
        self.edges: dict[Sum, Edge | None] = {}

    @functools.cached_property
    def corrections(self) -> Terms:
        return self.stocks.corrections()

    @functools.cached_property
    def squares(self) -> Array:
        return np.square(self.corrections.values)

    @functools.cached_property
    def arguments(self) -> Terms:
        return self.stocks.arguments()

    @functools.cached_property
    def bins(self) -> Array:
        """`(arguments · bins, rows)`: which rows fall into each argument's quantile bins."""
        values = self.arguments.values[:, :_BIN_ROWS]
        count = max(min(_BINS, values.shape[1] // 4), 2)
        places = values.argsort(1, kind="stable").argsort(1) * count // values.shape[1]
        members = places[:, None] == np.arange(count)[:, None]
        return members.reshape(-1, values.shape[1]).astype(np.float32)

    def expand(
        self, entry: Entry, loosely: bool, ranking: Cost, shorten_only: bool = False
    ) -> None:
        """Fit the most promising changes; with `shorten_only`, those that add no part."""
        pool = self.pool
        parent = pool.loosened(entry.formula) if loosely else entry.formula
        around = Neighbourhood(parent, pool.target)
        if not math.isfinite(around.total):
            return
        cost = around.cost(ranking)
        changes = [c for site, u in self.swaps(around) for c in self.curves(site, u, cost)]
        trials = _best(changes, _CURVE_TRIALS // 2)
        if not shorten_only:
            sites = [site for site in around.sites() if site.is_usable]
            terms = self.terms(around, sites, cost)
            scans = [(c.site, c.curve) for c in terms if c.site.present is not None][:_SCANS]
            scans += self.promising_arguments(around, sites, cost)
            changes = [c for site, u in dict.fromkeys(scans) for c in self.curves(site, u, cost)]
            changes += self.fast_waves(around, sites, cost)
            best = _best(changes, _CURVE_TRIALS)
            doubtful = [*terms[:_TERM_TRIALS], *best[:_LOOSE_TRIALS]]
            trials += [change._replace(loosely=loosely) for change in doubtful]
            trials += best if loosely else best[_LOOSE_TRIALS:]
        if self.try_out(trials, entry):
            return
        if (squared := with_completed_squares(entry.formula)) != entry.formula:
            pool.offer(squared, entry.source)
        for formula in around.removals():
            pool.offer(formula, entry.source, loosely)
        if not shorten_only:
            pool.offer(entry.formula, entry.source, loosely=True)
        if not shorten_only and entry.constants <= _MOST_SHIFTED:
            pool.offer(self.shifted(entry.formula), entry.source)

    def vary_exponents(self, entry: Entry) -> None:
        """Keep the formula with other powers of its brackets, for the final choice."""
        for formula in Neighbourhood(entry.formula, self.pool.target).other_exponents():
            fit = polish(self.pool.tidy(self.pool.tidy(formula)), self.pool.target, 5)
            self.pool.keep(entry_of(fit, entry.source))

    def try_out(self, changes: list[Change], entry: Entry) -> bool:
        """Fit the changes, and say if one of them has made the pool exact."""
        was_exact = self.pool.is_exact
        for change in sorted(changes, key=lambda change: change.cost):
            if (formula := change.site.filled(change.curve, change.mode)) is not None:
                self.pool.offer(formula, entry.source, change.loosely)
            if self.pool.is_exact and not was_exact:
                return True
        return False

    def reread(self, parents: list[Entry], argument: Sum, ranking: Cost) -> None:
        """Look for one function of this argument that does what a long formula patches together."""
        factors = argument.terms[0].factors
        is_positive = all(f.base in self.pool.positive for f in factors)
        has_root = is_positive and any(abs(f.exponent) > 1 for f in factors)
        exponents = (1, -1, 0.5, -0.5) if has_root else (1, -1)
        arguments = [
            ex.product(*(f._replace(exponent=f.exponent * e) for f in factors)) for e in exponents
        ]
        for entry in parents:
            around = Neighbourhood(self.pool.loosened(entry.formula), self.pool.target)
            if not math.isfinite(around.total):
                continue
            cost = around.cost(ranking)
            sites = [site for site in around.sites() if site.present is not None][:_SWAPS]
            sites += list(dict.fromkeys(site for site, _ in around.swaps()))[1:_SWAPS]
            scans = itertools.product((site for site in sites if site.is_usable), arguments)
            changes = [change for scan in scans for change in self.curves(*scan, cost)]
            if self.try_out(_best(changes, _CURVE_TRIALS // 2), entry):
                return

    def shifted(self, formula: Sum) -> Sum:
        """With a free origin for every column wherever it occurs."""
        count = len(self.pool.target.x)
        return ex.substitute(formula, [ex.line(1, ex.variable(c), 0) for c in range(count)])

    def swaps(self, around: Neighbourhood) -> Iterator[tuple[Site, Sum]]:
        for site, argument in list(around.swaps())[: 1 + _SWAPS]:
            if site.is_usable:
                yield from ((site, each) for each in self.powers_of(argument))

    def powers_of(self, argument: Sum) -> Iterator[Sum]:
        """The argument, or a product and its reciprocal; and its column, if it has only one."""
        argument = self.pool.tidy(argument)
        whole, columns = whole_powers(argument), ex.columns(argument)
        if len(columns) == 1 and (alone := ex.variable(*columns)) != whole:
            yield alone
        if whole is None:
            yield argument
        else:
            yield from (whole, self.pool.tidy(ex.power(whole, -1)))

    def terms(self, around: Neighbourhood, sites: list[Site], cost: Cost) -> list[Change]:
        """The stock's best terms, to add at a site or to multiply by as `α + β·term`."""
        stock, changes = self.corrections, []
        directions = np.vstack([around.residuals, around.axes])
        for site in sites:
            products = stock.values @ (directions * site.reach).T
            whole = self.squares @ np.square(site.reach)
            lengths = whole - np.einsum("ij,ij->i", products[:, 1:], products[:, 1:])
            gains = np.square(products[:, 0]) / np.maximum(lengths, 1e-8 * whole + 1e-300)
            costs = cost(around.total - gains, stock.sizes + _CONSTANT_SIZE)
            mode: Mode = "scaled" if site.present is None else "affine"
            for rank, index in enumerate(np.argsort(costs, kind="stable")[:_FAMILIES]):
                term = ex.product(*stock.products[index])
                changes.append(Change(costs[index] + _REPEAT * rank, site, term, mode))
        return sorted(changes, key=lambda change: change.cost)

    def promising_arguments(
        self, around: Neighbourhood, sites: list[Site], cost: Cost
    ) -> list[tuple[Site, Sum]]:
        """The sites and arguments at which a step function would remove the most error."""
        stock, residuals = self.arguments, around.residuals[:_BIN_ROWS]
        if not len(stock) or not sites:
            return []
        reaches = np.array([site.reach[:_BIN_ROWS] for site in sites])
        reaches /= np.abs(reaches).max(1, keepdims=True)
        residuals = residuals / math.sqrt(residuals @ residuals + 1e-300)
        columns = np.vstack([reaches * residuals, np.square(reaches)]).T.astype(np.float32)
        matches, weights = np.split(self.bins @ columns, 2, axis=1)
        gains = (np.square(matches) / (weights + 1e-20)).reshape(len(stock), -1, len(sites)).sum(1)
        costs = cost((1 - gains.astype(float)) * around.total, stock.sizes[:, None])
        costs += _REPEAT * costs.argsort(0).argsort(0)
        best = np.unravel_index(costs.argsort(None, kind="stable")[:_SCANS], costs.shape)
        return [(sites[s], ex.product(*stock.products[a])) for a, s in zip(*best, strict=True)]

    def edge(self, argument: Sum) -> Edge | None:
        if argument not in self.edges:
            if len(self.edges) == _CACHED_EDGES:
                del self.edges[next(iter(self.edges))]
            values = evaluate(argument, self.pool.target.points)
            varies = 1e-9 * np.abs(values).max() < np.ptp(values) < 1e100
            self.edges[argument] = Edge(argument, values, self.pool.rules) if varies else None
        self.edges[argument] = self.edges.pop(argument)  # now the last to be dropped
        return self.edges[argument]

    def curves(self, site: Site, argument: Sum, cost: Cost) -> list[Change]:
        """The best functions of the argument at this site."""
        if (edge := self.edge(argument)) is None:
            return []
        axes = site.refit[0]
        form = edge.quadratic(site.reach, site.wanted, axes)
        plain = edge.matches(edge.table, form, (False, True))
        modes: dict[Mode, Matches] = dict(zip(("scaled", "affine"), plain, strict=True))
        if site.logarithmic is not None:
            form = edge.quadratic(*site.logarithmic, axes)
            (modes["power"],) = edge.matches(edge.logarithms, form, (True,))
        options = []
        for mode, matches in modes.items():
            costs = cost(matches.left, edge.sizes + _CONSTANT_SIZE * (mode != "scaled"))
            for family in np.argsort(costs, kind="stable")[: 2 * _FAMILIES].tolist():
                options.append((costs[family], matches.left[family], mode, family))
        changes: list[Change] = []
        lefts: list[float] = []
        for own, left, mode, family in sorted(options):
            # Curves that leave the very same error are one function, written in two ways.
            is_repeat = any(math.isclose(left, each, rel_tol=_SAME_ERROR) for each in lefts)
            if len(lefts) < _CURVES and not is_repeat:
                curve = edge.curve(modes[mode], family)
                changes.append(Change(own + _REPEAT * len(lefts), site, curve, mode))
                lefts.append(left)
        return changes

    @functools.cached_property
    def waves(self) -> list[tuple[int, Array, Array]]:
        """For the first columns: frequencies too high for an edge, and the waves at the rows."""
        found = []
        for column in self.stocks.columns[:_WAVE_COLUMNS] if "sin" in self.pool.rules.calls else ():
            values = self.pool.target.x[column, :_BIN_ROWS]
            reach = np.ptp(values) / 2 or 1.0
            highest = min(nyquist(self.pool.every_row.x[column]) * reach, np.pi * _MOST_PERIODS)
            frequencies = np.arange(MOST_TURN, highest, TURN_STEP) / reach
            if len(frequencies):
                phases = np.outer(frequencies, values - values.mean()).astype(np.float32)
                found.append((column, frequencies, np.stack([np.sin(phases), np.cos(phases)])))
        return found

    def fast_waves(self, around: Neighbourhood, sites: list[Site], cost: Cost) -> Iterator[Change]:
        """The peak of the residuals' periodogram along each column."""
        residuals = around.residuals[:_BIN_ROWS]
        for site in sites[:1] + [each for each in sites if each.present is not None][:1]:
            reach = site.reach[:_BIN_ROWS]
            signal = reach * residuals / math.sqrt(reach @ reach * (residuals @ residuals) + 1e-300)
            for column, frequencies, waves in self.waves:
                sines, cosines = waves @ signal.astype(np.float32)
                peak = int(np.hypot(sines, cosines).argmax())
                left = (1 - 2 * float(sines[peak] ** 2 + cosines[peak] ** 2)) * around.total
                frequency, middle = frequencies[peak], self.pool.target.x[column, :_BIN_ROWS].mean()
                phase = math.atan2(cosines[peak], sines[peak]) - frequency * middle
                wave = ex.call("sin", ex.line(frequency, ex.variable(column), phase))
                yield Change(float(cost(left, _WAVE_SIZE)), site, wave, "affine")


def _best(changes: list[Change], count: int) -> list[Change]:
    return sorted((c for c in changes if c.cost < math.inf), key=lambda c: c.cost)[:count]
