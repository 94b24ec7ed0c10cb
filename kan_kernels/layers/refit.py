"""Carry splines over to new knots by least squares, in time linear in rows and in grid size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.backends.forcing import use_backend
from kan_kernels.functional.splines import kan_linear

# The old spline is also sampled in every new interval. Against a data row's weight of 1, these
# samples decide only what the data leaves open, such as the shape in an empty interval.
_FILLER_WEIGHT = 1e-5
_ROWS_AT_ONCE = 1 << 15
_BLOCK = 48  # of the banded solve; at least the degree


def refit(
    knots: Tensor, coefficients: Tensor, new_knots: Tensor, x: Tensor | None, outside: str
) -> Tensor:
    """The coefficients on `new_knots` that best match the old splines at `(rows, in)` data."""
    _, count, out_features = coefficients.shape
    degree = knots.shape[1] - count - 1
    with torch.inference_mode(False), use_backend(None):
        knots, new_knots, old = (
            tensor.detach().to(torch.float64, copy=True)
            for tensor in (knots, new_knots, coefficients)
        )
        # With many outputs it is cheaper to refit the old basis functions and combine them after.
        by_basis = out_features > count
        curves = torch.eye(count).to(old).expand(len(old), -1, -1) if by_basis else old

        def sums_at(points: Tensor) -> Tensor:
            return _normal_equations(knots, curves, new_knots, points, outside)

        sums = _FILLER_WEIGHT * sums_at(_filler_points(new_knots, degree, outside))
        for rows in () if x is None else x.detach().split(_ROWS_AT_ONCE):
            sums += sums_at(rows.T.to(torch.float64, copy=True))
        solution = _solve_banded(sums[..., : 2 * degree + 1], sums[..., 2 * degree + 1 :])
        result = (solution @ old if by_basis else solution).to(coefficients.dtype)
    if not result.isfinite().all():
        raise ValueError(
            f"the splines cannot be carried to the new grid: their values there are not finite in "
            f"{coefficients.dtype}"
        )
    return result


def _filler_points(knots: Tensor, degree: int, outside: str) -> Tensor:
    grid = knots[:, degree:-degree] if outside == "linear" else knots
    shares = (torch.arange(2 * degree + 2).to(knots) + 0.5) / (2 * degree + 2)
    return grid[:, :-1, None].lerp(grid[:, 1:, None], shares).flatten(1)


def _normal_equations(
    knots: Tensor, curves: Tensor, new_knots: Tensor, points: Tensor, outside: str
) -> Tensor:
    """`Bᵀ [B comb, old curves]` per input, for the new basis B at `(in, rows)` points.

    Row c of `BᵀB` is zero outside columns c ± k, so summing the columns that are equal modulo
    2k + 1 loses nothing. `Bᵀ` is the layer's own weight gradient, so B is never stored.
    """
    degree = knots.shape[1] - curves.shape[1] - 1
    count, period = new_knots.shape[1] - degree - 1, 2 * degree + 1
    comb = F.one_hot(torch.arange(count) % period, period).to(curves)
    probe = F.pad(comb, (0, curves.shape[2])).unsqueeze(0).requires_grad_()
    sums = []
    for column, old_row, new_row, old_curves in zip(points, knots, new_knots, curves, strict=True):
        column = column.unsqueeze(1)
        with torch.enable_grad():
            combed = kan_linear(column, new_row[None], probe, outside=outside)
        targets = combed.detach().clone()
        targets[:, period:] = kan_linear(column, old_row[None], old_curves[None], outside=outside)
        sums.append(torch.autograd.grad(combed, probe, targets)[0])
    return torch.cat(sums)


def _solve_banded(combed: Tensor, right: Tensor) -> Tensor:
    """Block Cholesky, where entry (r, c) of each banded matrix is `combed[r, c % period]`."""
    count, period = combed.shape[1:]
    blocks = torch.arange(count, device=combed.device).split(_BLOCK)

    def entries(rows: Tensor, columns: Tensor) -> Tensor:
        in_band = (rows[:, None] - columns).abs() <= period // 2
        return combed[:, rows[:, None], columns % period] * in_band

    eliminated: list[tuple[Tensor, Tensor]] = []  # x[block] = partial - coupling @ x[next block]
    for index, rows in enumerate(blocks):
        matrix, values = entries(rows, rows), right[:, rows]
        diagonal = matrix.diagonal(dim1=1, dim2=2)
        diagonal += 1e-14 * diagonal + (diagonal == 0)  # repeated knots can zero a basis function
        if eliminated:
            below = entries(rows, blocks[index - 1])
            partial, coupling = eliminated[-1]
            matrix, values = matrix - below @ coupling, values - below @ partial
        factor = torch.linalg.cholesky(matrix)
        above = entries(rows, blocks[index + 1] if index + 1 < len(blocks) else rows[:0])
        eliminated.append((values.cholesky_solve(factor), above.cholesky_solve(factor)))

    solution = [right[:, :0]]
    for partial, coupling in reversed(eliminated):
        solution.append(partial - coupling @ solution[-1])
    return torch.cat(solution[::-1], 1)
