"""What the layers made of B-splines share: their options, knots and starting values."""

import torch
from torch import Tensor, nn

from kan_kernels.bases.arguments import finite_range, positive_int
from kan_kernels.bases.bspline import basis_kind, check_spline_order, even_knots
from kan_kernels.bases.options import compute_dtype
from kan_kernels.functional.activations import Activation, check_activation
from kan_kernels.layers.base import Device, FusedLayer, Generator, empty_parameter
from kan_kernels.layers.knots import check_knots

_RECTIFIER_GAIN = 1.6  # SiLU, ReLU, GELU and tanh all shrink a standard normal by about this


class SplineLayer(FusedLayer):
    """A layer with `knots`, spline `coefficients` and an optional base branch."""

    options = ("base_activation", "outside")

    knots: Tensor
    base_weight: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        dtype: torch.dtype | None,
        grid_size: int,
        spline_order: int,
        grid_range: tuple[float, float],
        base_activation: Activation,
        outside: str,
    ) -> None:
        super().__init__(in_features, out_features, dtype)
        self.grid_size = positive_int("grid_size", grid_size)
        self.spline_order = check_spline_order(spline_order)
        self.grid_range = finite_range("grid_range", grid_range)
        check_activation(base_activation)
        self.base_activation = base_activation
        basis_kind(outside)
        self.outside = outside

    def add_splines(
        self, grids: int, outputs: tuple[int, ...], device: Device, dtype: torch.dtype | None
    ) -> None:
        """Register `knots` for so many grids, and their `coefficients`."""
        count = self.grid_size + self.spline_order
        self.coefficients = empty_parameter(grids, count, *outputs, device=device, dtype=dtype)
        knots_dtype = compute_dtype(self.coefficients.dtype)
        knots = torch.empty(grids, count + self.spline_order + 1, device=device, dtype=knots_dtype)
        self.register_buffer("knots", knots)

    def per_spline(self) -> nn.Parameter:
        """A new parameter with one number for each spline."""
        grids, _, *outputs = self.coefficients.shape
        return nn.Parameter(self.coefficients.new_empty(grids, *outputs))

    def add_base_weight(self) -> None:
        has_base = self.base_activation is not None
        self.register_parameter("base_weight", self.per_spline() if has_base else None)

    def reset_splines(self, size: float, generator: Generator = None) -> None:
        """Even knots, and noise that is small beside `size`, in its slope outside the grid too."""
        self.knots.copy_(
            even_knots(self.grid_size, self.spline_order, self.grid_range, self.knots.dtype)
        )
        noise = 0.25 * size / self.grid_size
        self.coefficients.uniform_(-noise, noise, generator=generator)

    def straight_line(self) -> Tensor:
        """The coefficients of the line from -1 to 1 across an even grid."""
        reach = 1 + (self.spline_order - 1) / self.grid_size
        count = self.grid_size + self.spline_order
        return torch.linspace(-reach, reach, count).to(self.coefficients)

    def base_gain(self) -> float:
        return 1 if self.base_activation == "identity" else _RECTIFIER_GAIN

    def check_buffer(self, name: str, value: Tensor) -> None:
        check_knots(name, value, self.spline_order)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, bias={self.bias is not None}, grid_size={self.grid_size}, "
            f"spline_order={self.spline_order}, base_activation={self.base_activation!r}, "
            f"outside={self.outside!r}"
        )
