"""Each column's map from the user's units to numbers near 1."""

from typing import NamedTuple

import torch
from torch import Tensor

_ROUNDING_LIMIT = 1e-5  # of a column's scale: what storing its units in float32 may move it by


class Warp(NamedTuple):
    """`clamp(gain · asinh(u) + bias, low, high)` where `compressed`, else `clamp(u, low, high)`.

    Each field has one entry per column. It never decreases, so it keeps the order of the values.
    """

    compressed: Tensor
    gain: Tensor
    bias: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def neutral(cls, columns: int) -> "Warp":
        ones = torch.ones(columns, dtype=torch.float64, device="cpu")
        return cls(ones < 0, ones, 0 * ones, -torch.inf * ones, torch.inf * ones)

    def compress(self, values: Tensor) -> Tensor:
        return torch.where(self.compressed, self.gain * values.asinh() + self.bias, values)

    def expand(self, values: Tensor) -> Tensor:
        return torch.where(self.compressed, ((values - self.bias) / self.gain).sinh(), values)


class Units(NamedTuple):
    """`warp((x - shift) / scale)` for each column of `(..., columns)` values."""

    shift: Tensor
    scale: Tensor
    warp: Warp | None = None

    def apply(self, x: Tensor) -> Tensor:
        values, warp = (x - self.shift) / self.scale, self.warp
        return values if warp is None else warp.compress(values).clamp(warp.low, warp.high)

    def invert(self, values: Tensor) -> Tensor:
        values = values if self.warp is None else self.warp.expand(values)
        return values * self.scale + self.shift

    def select(self, columns: list[int]) -> "Units":
        warp = self.warp and Warp(*(field[columns] for field in self.warp))
        return Units(self.shift[columns], self.scale[columns], warp)


def fits_float32(shift: Tensor, scale: Tensor) -> bool:
    """Whether rounding these units to float32 leaves the scaled values as they are."""
    if shift.dtype != torch.float64 or shift.is_meta:
        return True
    moved = (shift.float() - shift).abs() + (scale.float() - scale).abs()
    return bool((moved <= _ROUNDING_LIMIT * scale.abs()).all())
