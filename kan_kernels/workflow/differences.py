"""Divided differences of a spline's coefficients, by which its roughness is measured."""

import torch
from torch import Tensor


def derivative_rows(knots: Tensor, degree: int, order: int) -> tuple[Tensor, Tensor]:
    """The map from a spline's coefficients to those of its derivative of this order, from 1.

    Returns that, as `(in, rows, coefficients)`, and the mean width of the intervals under each row.
    """
    count = knots.shape[1] - degree - 1
    rows = torch.eye(count).to(knots).expand(len(knots), -1, -1)
    for taken in range(1, order + 1):
        widths = (knots[:, degree + 1 : -taken] - knots[:, taken:count]) / (degree + 1 - taken)
        rows = rows.diff(dim=1) / widths.where(widths > 0, torch.inf)[..., None]
    return rows, widths
