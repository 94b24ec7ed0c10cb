"""One edge as a SciPy piecewise polynomial."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.stack import KANStack

if TYPE_CHECKING:
    from scipy.interpolate import PPoly

Array = NDArray[np.float64]

_DEGREE = 7  # of the pieces that follow a part that is no polynomial
_TOLERANCE = 1e-13  # of the edge's size
_MOST_PIECES = 20_000  # halving ends here, as it would not near a pole
_MOST_HALVINGS = 40
# Beyond the knots the pieces double in width. By the last, every named activation is straight.
_OUTER_STEPS = 2.0 ** np.arange(-1, 7)


def edge_spline(stack: KANStack, l: int, i: int, j: int) -> "PPoly":  # noqa: E741
    """One edge as a `scipy.interpolate.PPoly`, from its node's values to what it adds to its sum.

    A plain spline comes back as its own polynomial pieces. A base activation, a compressed column
    or a formula is no polynomial, and is followed to about 13 digits by more pieces. The result
    holds on the whole line if the edge ends in straight lines; otherwise it gives NaN far outside
    the grid, and wherever a formula is not defined.

    Args:
        l, i, j: the edge from node i of level l to sum j of the next level. On level 0 the nodes
            are the inputs, in the data's units.

    Example:
        >>> x = torch.linspace(0, 10, 50, dtype=torch.float64)
        >>> model = kk.KAN([1, 1], seed=0, dtype=torch.float64)
        >>> _ = model.fit(x, x**2, progress=False)
        >>> round(float(model.edge_spline(0, 0, 0).derivative()(3.0)), 3)
        6.0
    """
    try:
        from scipy.interpolate import PPoly
    except ImportError as error:
        raise ImportError("edge_spline needs SciPy: pip install scipy") from error
    block = stack.block_with(l, i, j)

    def edge(x: Array) -> Array:
        values = block.edge_values(i, torch.tensor(x.ravel(), device=stack.device))[:, j]
        return values.where(values.isfinite(), torch.nan).numpy(force=True).reshape(x.shape)

    breaks, degree = _corners(block, i), block.splines.spline_order
    size = np.median(np.nan_to_num(np.abs(edge(breaks)))) + np.finfo(float).tiny
    outer = np.ptp(breaks) * _OUTER_STEPS
    if not _is_polynomial(block, i, j):
        outer, degree = np.union1d(outer, float(block.input_scale[i]) * _OUTER_STEPS), _DEGREE
    else:
        outer = outer[:1]
    breaks = np.unique(np.concatenate([breaks[0] - outer, breaks, breaks[-1] + outer]))
    if degree == _DEGREE:
        breaks = _halved_to_fit(edge, breaks, size)
    coefficients = _interpolate(edge, breaks, degree)

    # A straight end piece can stand for all that lies beyond it, if the edge goes on like that.
    ends = np.stack([breaks[:2], breaks[-2:]])
    lines = np.concatenate([_interpolate(edge, end, 1) for end in ends], axis=1)
    probes = ends[:, :1] + np.diff(ends) * np.array([[1, 0.5, -10], [0, 0.5, 10]])
    expected = lines[0, :, None] * (probes - ends[:, :1]) + lines[1, :, None]
    is_straight = np.allclose(
        expected, edge(probes), rtol=1e3 * _TOLERANCE, atol=1e3 * _TOLERANCE * size
    )
    if is_straight:
        coefficients[:, [0, -1]] = np.pad(lines, ((degree - 1, 0), (0, 0)))
    return PPoly(coefficients, breaks, extrapolate=bool(is_straight))


def _corners(block: KANBlock, source: int) -> Array:
    """Where a derivative of the source's edges may jump: at knots, at limits, and at a ReLU's 0."""
    splines, units = block.splines, block.units.select([source])
    knots = splines.knots[source].detach().double()
    if splines.outside == "linear":
        knots = knots[splines.spline_order : -splines.spline_order]
    corners = [knots] if splines.base_weight is None else [knots, knots.new_zeros(1)]
    if units.warp is not None:
        corners += [units.warp.low, units.warp.high]
    places = units.invert(torch.cat(corners)[:, None]).numpy(force=True)
    return np.unique(places[np.isfinite(places)])


def _is_polynomial(block: KANBlock, source: int, target: int) -> bool:
    splines, warp = block.splines, block.units.warp
    has_base = splines.base_weight is not None and splines.base_weight[source, target] != 0
    is_bent = has_base and splines.base_activation not in ("identity", "relu")
    is_bent = is_bent or (warp is not None and warp.compressed[source])
    return not (is_bent and block.mask[source, target]) and not block.function_on(source, target)


def _interpolate(edge: Callable[[Array], Array], breaks: Array, degree: int) -> Array:
    """`(degree + 1, pieces)` coefficients as `PPoly` takes them, through Chebyshev's points."""
    powers = np.arange(degree, -1, -1)
    starts, widths = breaks[:-1, None], np.diff(breaks)[:, None]
    wanted = (1 + np.cos(np.pi * (powers + 0.5) / (degree + 1))) / 2
    x = starts + widths * wanted
    # Far from 0 the points are rounded. Use them as they are, unless that has merged some.
    shares = (x - starts) / widths
    shares = np.where((np.diff(shares) > 0).all(1, keepdims=True), shares, wanted)
    values = edge(x)
    level = values[:, :1]  # taking it off makes a flat piece exactly flat
    coefficients = np.linalg.solve(shares[..., None] ** powers, (values - level)[..., None])[..., 0]
    coefficients[:, -1:] += level
    return (coefficients / widths**powers).T


def _halved_to_fit(edge: Callable[[Array], Array], breaks: Array, size: float) -> Array:
    """Halve the pieces on which a polynomial misses the edge, or on which the edge ends."""
    for _ in range(_MOST_HALVINGS):
        starts, widths = breaks[:-1], np.diff(breaks)
        x = starts + widths * np.array([[0], [0.25], [0.5], [0.75], [1]])
        values, coefficients = edge(x), _interpolate(edge, breaks, _DEGREE)
        errors = np.abs(
            np.polynomial.polynomial.polyval(x - starts, coefficients[::-1], False) - values
        )
        fits = (errors <= _TOLERANCE * np.maximum(size, np.abs(values).max(0))).all(0)
        middles = x[2, ~fits & ~np.isnan(values).all(0)]
        if not len(middles) or len(breaks) + len(middles) > _MOST_PIECES:
            break
        breaks = np.union1d(breaks, middles)
    return breaks
