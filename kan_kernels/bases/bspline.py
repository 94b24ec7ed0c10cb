"""B-splines on any knots, continued along their tangents or tapered to zero outside the grid."""

import torch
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
        """The same recursion on the k + 1 functions of each point's interval."""
        degree, order = options.degree, options.derivative
        linear = options.basis == LINEAR_SPLINE
        if not linear:  # repeated end knots give the margins' intervals a full set of neighbours
            ends = (knots[:, :1].expand(-1, degree), knots, knots[:, -1:].expand(-1, degree))
            knots = torch.cat(ends, 1)
        points = x.T.contiguous()
        low, high = knots[:, degree, None], knots[:, -1 - degree, None]
        inner = points.clamp(low, high)
        # A point at the top belongs to the last interval that is not empty.
        inner_knots = knots[:, degree + 1 : -1 - degree]
        boundaries = inner_knots.masked_fill(inner_knots >= high, torch.inf)
        first = torch.searchsorted(boundaries.contiguous(), inner, right=True)

        near = knots[:, 1:-1].unfold(1, boundaries.shape[1] + 1, 1).transpose(0, 1)
        near = near.gather(2, first.expand(2 * degree, -1, -1))  # (2k, in, batch)
        values = (0 * points).add_(1).unsqueeze(0)  # NaN where x is not finite
        if not linear or order > 1:
            values = values * ((low <= points) & (points < high)) * (order <= degree)
        for p in range(1, degree + 1):
            left, right = near[degree - p : degree], near[degree : degree + p]
            shares = values / (right - left)
            values = points.new_empty(p + 1, *points.shape)
            values[0] = 0
            if p > degree - order:
                values[1:] = shares.mul_(p)
                values[:-1] -= shares
                continue
            at = inner.add(points - inner, alpha=degree) if linear and p == degree else inner
            values[1:] = (at - left).mul_(shares)
            values[:-1].addcmul_(right - at, shares)
        indices = first + torch.arange(degree + 1, device=x.device)[:, None, None]
        if not linear:  # the repeated knots made k more functions at each end
            places = indices - degree
            indices = places.clamp(0, knots.shape[1] - 3 * degree - 2)
            values *= indices == places
        return Support(indices.permute(2, 1, 0), values.permute(2, 1, 0))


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
