"""Which function of one argument best fills a place in a formula.

The wanted curve is treated as a spline of the argument, as on a KAN's edge. The rows then
reduce to one small quadratic form, against which a thousand library curves are scored at once.
"""

import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kan_kernels.layers.library import BUILT_IN_NAMES
from kan_kernels.optim.least_squares import Array
from kan_kernels.symbolic import expressions as ex
from kan_kernels.symbolic.conversion import template
from kan_kernels.symbolic.evaluation import Points, Values, evaluate
from kan_kernels.symbolic.expressions import Sum
from kan_kernels.symbolic.search.rules import Rules, nyquist
from kan_kernels.symbolic.sizes import size

_KNOTS = 64  # a scan's cost grows with their square
_ORDER = 4  # of the pieces between them: cubics
MOST_TURN = 36.0  # radians of a wave over half the range: five knots to a period
TURN_STEP = 0.8  # in the same unit, between the frequencies of waves with a phase
_PHASE_STEP = 0.4  # radians at the farthest row, well inside the basin of the right frequency
_MOST_FREQUENCIES = 150  # through the origin; a distant argument has its phases instead
_STRAIGHT, _SATURATED = 0.15, 10.0  # arguments beyond which functions of the library look alike
_SCALES = 24  # slopes between those, in equal ratios
_NEAR_ENDS = np.array([0.6, 0.8, 0.9, 0.97, 0.995])  # of the way to a pole or a domain's end at 1
_RATES = np.array([0.7, 1.4, 2.8, 5.6, 11.0])  # of bumps and steps, over half the range
_CENTRES = np.linspace(-1.2, 1.2, 13)  # the same unit, from the middle
_FINE = np.linspace(0, 1, 61)  # between a slope's two neighbours
_OFFSET_SIZE = 5.0  # of a phase or a centre: one more term, and its constant


class Grid(enum.Enum):
    """A set of slopes and intercepts to try on an argument."""

    RISING = enum.auto()  # positive slopes, through the origin
    FALLING = enum.auto()  # negative ones; an odd or even function needs none
    FREQUENCIES = enum.auto()  # evenly spaced slopes, through the origin
    PHASES = enum.auto()  # the same, each with several intercepts
    CENTRES = enum.auto()  # a few widths at each of several places


_ONE_WAY, _BOTH_WAYS = (Grid.RISING,), (Grid.RISING, Grid.FALLING)
_WAVE, _CENTRED = (Grid.FREQUENCIES,), (Grid.CENTRES,)


class Family(NamedTuple):
    template: Sum  # of column 0
    grids: tuple[Grid, ...]


_U = ex.variable(0)
GAUSSIAN = ex.call("exp", ex.mul(ex.number(-1, False), ex.power(_U, 2)))
LORENTZIAN = ex.power(ex.add(ex.number(1, False), ex.power(_U, 2)), -1)


@functools.lru_cache(maxsize=8)
def _families(rules: Rules) -> list[Family]:
    u, one = ex.variable(0), ex.number(1, False)

    def of(name: str, argument: Sum = u) -> Sum:
        return ex.call(name, argument)

    sinc, minus = ex.mul(of("sin"), ex.power(u, -1)), ex.number(-1, False)
    families = [
        Family(ex.add(one, u), _BOTH_WAYS),
        Family(ex.add(one, ex.power(u, 2)), _ONE_WAY + _CENTRED),
        Family(LORENTZIAN, _CENTRED),
        Family(ex.power(ex.add(one, u), -1), _BOTH_WAYS),
        Family(of("exp"), _BOTH_WAYS),
        Family(ex.add(of("exp"), minus), _BOTH_WAYS),
        Family(GAUSSIAN, _ONE_WAY + _CENTRED),
        Family(ex.power(ex.add(one, of("exp")), -1), _BOTH_WAYS + _CENTRED),
        Family(of("log"), _BOTH_WAYS),
        Family(ex.power(ex.add(one, ex.power(u, 2)), 0.5), _ONE_WAY),
        Family(of("log", ex.add(one, u)), _BOTH_WAYS),
        Family(of("sin"), (*_WAVE, Grid.PHASES)),
        Family(of("cos"), _WAVE),
        Family(sinc, _WAVE),
        Family(ex.power(sinc, 2), _WAVE),
        *(Family(of(name), _ONE_WAY + _CENTRED) for name in ("tanh", "atan")),
        *(Family(of(name), _ONE_WAY) for name in ("tan", "sinh", "cosh", "asin", "acos", "atanh")),
        *(Family(of(name), _CENTRED) for name in ("Abs", "sign")),
    ]
    own = (f for f in rules.functions if not (f.name in BUILT_IN_NAMES and f.is_registered))
    families += [Family(template(function), _BOTH_WAYS + _CENTRED) for function in own]
    return [family for family in families if rules.allows(family.template)]


_size = functools.lru_cache(maxsize=256)(size)


def _grid(kind: Grid, knots: Array, frequency_limit: float) -> tuple[Array, Array]:
    """Slopes and intercepts of the argument."""
    centre, reach = (knots[-1] + knots[0]) / 2, (knots[-1] - knots[0]) / 2
    farthest, highest = np.abs(knots).max(), min(MOST_TURN / reach, frequency_limit)
    if kind in _BOTH_WAYS:
        typical = max(np.quantile(np.abs(knots), 0.25), 1e-3 * farthest)
        slopes = np.geomspace(_STRAIGHT / farthest, _SATURATED / typical, _SCALES)
        gentle, steep = slopes[slopes * farthest < 0.5], slopes[slopes * farthest > 1.05]
        slopes = np.concatenate([gentle, _NEAR_ENDS / farthest, steep])
        slopes = slopes if kind is Grid.RISING else -slopes
        return slopes, 0 * slopes
    if kind is Grid.FREQUENCIES:
        slopes = np.arange(1, _MOST_FREQUENCIES) * _PHASE_STEP / farthest
        slopes = slopes[slopes <= highest]
        return slopes, 0 * slopes
    if kind is Grid.PHASES:
        slopes, phases = np.meshgrid(np.arange(1, highest * reach, TURN_STEP) / reach, np.arange(4))
        return slopes.ravel(), (phases * np.pi / 4 - slopes * centre).ravel()
    slopes, centres = np.meshgrid(_RATES / reach, centre + reach * _CENTRES)
    return slopes.ravel(), -(slopes * centres).ravel()


class Edge:
    """An argument, the spline basis over its values, and the library's curves at the knots."""

    def __init__(self, argument: Sum, values: Array, rules: Rules) -> None:
        self.argument, self.size, knots = argument, size(argument), np.unique(values)
        # An argument of one sign is interpolated in its logarithm, where powers are smooth.
        scale = np.sign(knots[0]) * np.log(np.abs(values)) if knots[0] * knots[-1] > 0 else values
        if len(knots) > _KNOTS:  # the knots follow the rows, the range and the logarithm alike
            knots, first = np.unique(values, return_index=True)
            measures = np.array([np.arange(len(knots)), knots, scale[first]])
            shares = ((measures - measures[:, :1]) / np.ptp(measures, axis=1, keepdims=True)).sum(0)
            knots = np.interp(np.linspace(0, 3, _KNOTS), shares, knots)
        places = np.sign(knots[0]) * np.log(np.abs(knots)) if scale is not values else knots
        self.count, width = len(knots), min(_ORDER, len(knots))
        first = np.clip(np.searchsorted(places, scale) - width // 2, 0, len(knots) - width)
        self.stencils = first[:, None] + np.arange(width)
        self.weights = _lagrange(places[self.stencils], scale[:, None])[:, 0]
        grids = {kind: _grid(kind, knots, nyquist(values)) for kind in Grid}
        self.templates, has_offset, parts = [], [], []
        for family in _families(rules):
            for kind in family.grids:
                slopes, intercepts = grids[kind]
                arguments = (np.outer(slopes, knots) + intercepts[:, None]).reshape(1, -1)
                table = evaluate(family.template, Points(arguments)).reshape(-1, len(knots))
                usable = np.abs(table).max(1, initial=0) < 1e30
                if usable.any():
                    self.templates.append(family.template)
                    has_offset.append(kind in (Grid.PHASES, Grid.CENTRES))
                    parts.append((table[usable], slopes[usable], intercepts[usable]))
        self.starts = np.cumsum([0, *(len(table) for table, _, _ in parts)])
        self.table, self.slopes, self.intercepts = map(np.concatenate, zip(*parts, strict=True))
        self.has_offset = np.array(has_offset)
        self.is_line = ~self.has_offset & (np.diff(self.starts) > 2)  # of slopes, to refine along
        self.sizes = self.size + _OFFSET_SIZE * self.has_offset + list(map(_size, self.templates))

    @functools.cached_property
    def logarithms(self) -> Array:
        """Of the curves that keep their sign, and 0 for the others."""
        is_signed = (self.table.min(1) > 0) | (self.table.max(1) < 0)
        return np.log(np.abs(np.where(is_signed[:, None], self.table, 1)))

    def quadratic(self, reach: Array, wanted: Array, axes: Array) -> "Quadratic":
        """`|wanted - reach · spline|²` beyond the axes, by the spline's values at the knots."""
        basis, rows = np.zeros((self.count, len(reach))), np.arange(len(reach))
        basis[self.stencils, rows[:, None]] = reach[:, None] * self.weights
        overlaps, wanted = basis @ axes.T, wanted - (axes @ wanted) @ axes
        gram = basis @ basis.T
        # The ridge keeps a curve that the axes all but contain from seeming to explain anything.
        gram += 1e-10 * np.diag(gram.diagonal()) - overlaps @ overlaps.T
        return Quadratic(gram, basis @ wanted, float(wanted @ wanted))

    def matches(
        self, table: Array, form: "Quadratic", constants: Sequence[bool]
    ) -> Iterator["Matches"]:
        """Each family's best multiple of a curve: alone, or with a constant added.

        The best row of the table is refined between its neighbours, as the grid alone is too
        coarse to tell a law from its look-alikes.
        """
        products = table @ form.gram
        moments = np.einsum("ij,ij->i", products, table), table @ form.slope, products.sum(1)
        for with_constant in constants:
            left = form.left(*moments, with_constant)
            best = np.array([a + left[a:b].argmin() for a, b in itertools.pairwise(self.starts)])
            middle = np.clip(best, self.starts[:-1] + 1, self.starts[1:] - 2)
            three = np.where(
                self.is_line[:, None], middle[:, None] + np.arange(-1, 2), best[:, None]
            )
            nodes = self.slopes[three]
            fine = nodes[:, :1] + (nodes[:, 2:] - nodes[:, :1]) * _FINE
            weights = np.where(self.is_line[:, None, None], _lagrange(nodes, fine), 1 / 3)
            grams = products[three] @ table[three].transpose(0, 2, 1)
            matches, means = (np.einsum("gsk,gk->gs", weights, each[three]) for each in moments[1:])
            left = form.left(((weights @ grams) * weights).sum(2), matches, means, with_constant)
            slopes = fine[np.arange(len(fine)), left.argmin(1)]
            yield Matches(left.min(1), slopes, self.intercepts[best])

    def curve(self, matches: "Matches", family: int) -> Sum:
        inner = ex.mul(ex.number(matches.slopes[family]), self.argument)
        if self.has_offset[family]:
            inner = ex.add(inner, ex.number(matches.intercepts[family]))
        return ex.substitute(self.templates[family], [inner])


def _lagrange(nodes: Array, places: Array) -> Array:
    """From `(n, k)` nodes and `(n, m)` places, the `(n, m, k)` weights of interpolation."""
    weights = np.ones((*places.shape, nodes.shape[1]))
    for own, other in itertools.permutations(range(nodes.shape[1]), 2):
        weights[..., own] *= (places - nodes[:, [other]]) / (nodes[:, [own]] - nodes[:, [other]])
    return weights


class Matches(NamedTuple):
    """For each family."""

    left: Array  # the sum of squares that it leaves
    slopes: Array
    intercepts: Array


class Quadratic(NamedTuple):
    gram: Array
    slope: Array
    total: float

    def left(self, squares: Array, matches: Array, means: Array, with_constant: bool) -> Array:
        """What a curve's best multiple leaves, from its products with itself, the data and 1."""
        total = self.total
        if with_constant:
            weight, constant = self.gram.sum(), self.slope.sum()
            squares = squares - means**2 / weight + 1e-12 * squares
            matches, total = matches - means * constant / weight, total - constant**2 / weight
        return np.where(squares > 0, np.fmin(total - np.square(matches) / squares, total), total)


class Cost(NamedTuple):
    """Ranks by the logarithm of the error that is left, plus a price on the size."""

    price: float  # of a nat
    noise: float  # the part of the error that no formula can remove
    floor: float  # the least error that counts

    def __call__(self, error: Values, size: Values) -> Array:
        return np.log(np.maximum(error - self.noise, 0) + self.floor) / 2 + self.price * size
