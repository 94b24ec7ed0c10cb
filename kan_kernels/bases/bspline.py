"""B-splines on any knots, continued along their tangents or tapered to zero outside the grid."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.bases.arguments import finite_range, positive_int
from kan_kernels.bases.base import FusedBasis, Support
from kan_kernels.bases.options import LINEAR_SPLINE, MAX_DEGREE, TAPERED_SPLINE, EdgeOptions

_OUTSIDE = {"linear": LINEAR_SPLINE, "taper": TAPERED_SPLINE}


class BSpline(FusedBasis):
    """The G + k B-splines of an even grid, as in a new `FusedKANLayer`.

    Args:
        grid_size: the number of intervals G in `grid_range`.
        spline_order: the degree k, from 1 to 5.
        grid_range: the ends of the grid.
        outside: beyond the grid, "linear" continues each function's tangent, and "taper" fades it
            to zero over k more intervals.

    Example:
        >>> kk.bases.BSpline(grid_size=2, spline_order=1)(torch.tensor(0.25))
        tensor([0.0000, 0.7500, 0.2500])
    """

    numbers = (LINEAR_SPLINE, TAPERED_SPLINE)
    degrees = range(1, MAX_DEGREE + 1)

    def __init__(
        self,
        grid_size: int = 5,
        spline_order: int = 3,
        grid_range: tuple[float, float] = (-1.0, 1.0),
        outside: str = "linear",
    ) -> None:
        super().__init__()
        self.grid_size = positive_int("grid_size", grid_size)
        self.grid_range = finite_range("grid_range", grid_range)
        self.outside = outside
        self.options = EdgeOptions(basis_kind(outside), check_spline_order(spline_order))
        self.size = self.grid_size + self.options.degree

    def extra_repr(self) -> str:
        return (
            f"grid_size={self.grid_size}, spline_order={self.options.degree}, "
            f"grid_range={self.grid_range}, outside={self.outside!r}"
        )

    def knots(self, dtype: torch.dtype) -> Tensor:
        return even_knots(self.grid_size, self.options.degree, self.grid_range, dtype)[0]

    def initial_scales(self) -> Tensor:
        """Noise whose slope outside the grid stays small, however fine the grid is."""
        return torch.full((self.size,), 0.25 / self.grid_size, device="cpu")

    @staticmethod
    def least_knots(degree: int) -> int:
        return 2 * degree + 2

    @staticmethod
    def window(degree: int, size: int) -> int:
        return degree + 1

    @staticmethod
    def evaluate(options: EdgeOptions, x: Tensor, knots: Tensor) -> Tensor:
        """The Cox-de Boor recursion."""
        x, degree, linear = x.unsqueeze(-1), options.degree, options.basis == LINEAR_SPLINE
        margin = degree if linear else 0
        low, high = knots[:, margin, None], knots[:, -1 - margin, None]
        inner = torch.where(x < low, low, torch.where(x >= high, high, x))

        left, right = knots[:, :-1], knots[:, 1:]
        inside = (left <= x) & (x < right)
        if linear:  # the tangent comes from the first or last interval that is not empty
            last = (left < high) & (high <= right)
            inside = ((left <= inner) & (inner < right) & (inner < high)) | (last & (inner >= high))
        values = inside.to(x.dtype)

        for p in range(1, degree + 1):
            offset = inner - knots
            if linear and p == degree:
                # B' is `degree` times the slope of this step, so this adds (x - inner) B'(inner).
                offset = offset + degree * (x - inner)
            span = knots[:, p:] - knots[:, :-p]
            share = values / torch.where(span > 0, span, 1)  # 0/0 = 0: values is 0 where span is
            values = offset[..., : -p - 1] * share[..., :-1] - offset[..., p + 1 :] * share[..., 1:]
        return values + 0 * x  # an infinite x must not pass for a far-away one

    @staticmethod
    def support(options: EdgeOptions, x: Tensor, knots: Tensor) -> Support:
        return _Recursion(options, x, knots).support(options.derivative)

    @classmethod
    def support_and_slopes(
        cls, options: EdgeOptions, x: Tensor, knots: Tensor
    ) -> tuple[Support, Support]:
        recursion = _Recursion(options, x, knots)
        slopes = recursion.support(options.derivative + 1)
        return recursion.support(options.derivative), slopes


class _Recursion:
    """Cox-de Boor on the k + 1 functions of each point's interval, in an `(in, batch)` layout.

    Derivative n takes its last n steps by the derivative's rule. The steps before those are kept,
    so ask for a higher derivative before a lower one.
    """

    def __init__(self, options: EdgeOptions, x: Tensor, knots: Tensor) -> None:
        self.degree = degree = options.degree
        self.is_linear = options.basis == LINEAR_SPLINE
        count = knots.shape[1] - degree - 1
        if not self.is_linear:  # repeated end knots give the margins' intervals all neighbours
            ends = (knots[:, :1].expand(-1, degree), knots, knots[:, -1:].expand(-1, degree))
            knots = torch.cat(ends, 1)
        self.points = x.T.contiguous()
        self.low, self.high = knots[:, degree, None], knots[:, -1 - degree, None]
        self.inner = self.points.clamp(min=self.low).clamp_(max=self.high)
        # A point at the top belongs to the last interval that is not empty.
        boundaries = knots[:, degree + 1 : -1 - degree]
        boundaries = boundaries.masked_fill(boundaries >= self.high, torch.inf).contiguous()
        first = torch.searchsorted(boundaries, self.inner, right=True)
        near = knots[:, 1:-1].unfold(1, boundaries.shape[1] + 1, 1).transpose(0, 1)
        # To the k knots below each point, and to the k above it.
        self.offsets = near.gather(2, first.expand(2 * degree, -1, -1)).sub_(self.inner)

        lowest = 0 if self.is_linear else -degree
        self.indices = first + torch.arange(lowest, lowest + degree + 1, device=x.device).view(
            -1, 1, 1
        )
        self.exists = None
        if not self.is_linear:
            places, self.indices = self.indices, self.indices.clamp(0, count - 1)
            self.exists = places == self.indices
        self.values = self.points.new_zeros(degree + 1, *self.points.shape)
        self.values[0] = 1
        self.reached = 0  # the degree of the functions in `values`

    def support(self, order: int) -> Support:
        degree, values = self.degree, self.values
        for p in range(self.reached + 1, degree - order + 1):
            below, above, shares = self._shares(values, p)
            if self.is_linear and p == degree:
                # B' is `degree` times the slope of this step, so this adds (x - inner) B'(inner).
                self.offsets.sub_(self.points - self.inner, alpha=degree)
            torch.mul(above, shares, out=values[:p])
            values[1 : p + 1].addcmul_(below, shares, value=-1)
            self.reached = p
        for p in range(self.reached + 1, degree + 1):
            shares = self._shares(values, p)[2].mul_(p)
            values = F.pad(shares, (0, 0, 0, 0, 1, 0))
            values[:p].sub_(shares)
        if not self.is_linear or order > 1:  # these are zero outside the knots
            is_live = (self.low <= self.points) & (self.points < self.high) & (order <= degree)
            values = values * (is_live if self.exists is None else is_live & self.exists)
        if order or not self.is_linear:
            values += 0 * self.points  # an infinite x must not pass for a far-away one
        return Support(self.indices.permute(2, 1, 0), values.permute(2, 1, 0))

    def _shares(self, values: Tensor, p: int) -> tuple[Tensor, Tensor, Tensor]:
        """For the step to degree p: the offsets that it reads, and the values over their spans."""
        below, above = self.offsets[self.degree - p : self.degree + p].split(p)
        span = above - below
        return below, above, torch.div(values[:p], span, out=span)


def even_knots(
    grid_size: int, degree: int, grid_range: tuple[float, float], dtype: torch.dtype
) -> Tensor:
    """One row of evenly spaced knots, as `(1, G + 2k + 1)` on the CPU."""
    low, high = grid_range
    steps = torch.arange(-degree, grid_size + degree + 1, dtype=torch.float64, device="cpu")
    share = steps / grid_size
    knots = (low * (1 - share) + high * share).to(dtype)
    if not (knots.isfinite().all() and (knots.diff() > 0).all()):
        raise ValueError(f"{dtype} cannot split grid_range {grid_range} into {grid_size} intervals")
    return knots.unsqueeze(0)


def basis_kind(outside: str) -> int:
    """The kernels' number for a spline that behaves so outside its grid."""
    if not isinstance(outside, str) or outside not in _OUTSIDE:
        raise ValueError(f'outside must be "linear" or "taper", got {outside!r}')
    return _OUTSIDE[outside]


def check_spline_order(spline_order: int) -> int:
    if isinstance(spline_order, bool | float) or spline_order not in BSpline.degrees:
        raise ValueError(
            f"spline_order must be an integer from 1 to {MAX_DEGREE}, got {spline_order!r}"
        )
    return int(spline_order)
