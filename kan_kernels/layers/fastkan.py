"""The FastKAN layer."""

import torch
from torch import Tensor, nn

from kan_kernels.backends.interface import EdgeInputs, Norm
from kan_kernels.bases.arguments import finite_range, positive_int
from kan_kernels.bases.bspline import even_knots
from kan_kernels.bases.options import GAUSSIAN, EdgeOptions, compute_dtype
from kan_kernels.functional.activations import (
    Activation,
    activate,
    check_activation,
    fused_activation,
)
from kan_kernels.functional.arguments import check_input, map_rows
from kan_kernels.functional.gaussians import gaussian_linear
from kan_kernels.layers.base import Device, FusedLayer, Generator, empty_parameter, is_plain
from kan_kernels.ops.fastkan import fastkan

_LEAST_NORMALISED_INPUTS = 4  # LayerNorm takes away two degrees of freedom


class FusedFastKANLayer(FusedLayer):
    """A KAN layer whose edges are sums of Gaussians on an even grid.

    With `z = LayerNorm(x)` and h the spacing of the `num_grids` centres over `grid_range`,
    `y[o] = bias[o] + Σ_i base_weight[i,o] · base_activation(x[i])
    + Σ_i Σ_g coefficients[i,g,o] · exp(-((z[i] - centres[g]) / h)²)`.

    Args:
        in_features: as in `nn.Linear`, and so are `out_features`, `bias`, `device` and `dtype`.
        layernorm: True, False, or "auto", which leaves it out below four inputs.
        base_activation, generator: as for `FusedKANLayer`.

    Example:
        >>> kk.FusedFastKANLayer(8, 2, num_grids=5)(torch.rand(10, 8)).shape
        torch.Size([10, 2])
    """

    options = ("base_activation",)

    centres: Tensor
    base_weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        num_grids: int = 8,
        grid_range: tuple[float, float] = (-2.0, 2.0),
        layernorm: bool | str = "auto",
        base_activation: Activation = "silu",
        generator: Generator = None,
    ) -> None:
        super().__init__(in_features, out_features, dtype)
        self.num_grids = positive_int("num_grids", num_grids, least=2)
        self.grid_range = finite_range("grid_range", grid_range)
        check_activation(base_activation)
        self.base_activation = base_activation
        if layernorm not in (True, False, "auto"):
            raise ValueError(f'layernorm must be True, False or "auto", got {layernorm!r}')
        if layernorm == "auto":
            layernorm = self.in_features >= _LEAST_NORMALISED_INPUTS
        self.layernorm = (
            nn.LayerNorm(self.in_features, device=device, dtype=dtype) if layernorm else None
        )

        def parameter(*shape: int) -> nn.Parameter:
            return empty_parameter(*shape, device=device, dtype=dtype)

        edges = (self.in_features, self.out_features)
        self.coefficients = parameter(self.in_features, self.num_grids, self.out_features)
        self.register_parameter(
            "base_weight", None if base_activation is None else parameter(*edges)
        )
        self.register_parameter("bias", parameter(self.out_features) if bias else None)
        centres_dtype = compute_dtype(self.coefficients.dtype)
        self.register_buffer(
            "centres", torch.empty(self.num_grids, device=device, dtype=centres_dtype)
        )
        self.reset_parameters(generator)

    @torch.no_grad()
    def reset_parameters(self, generator: Generator = None) -> None:
        self.centres.copy_(
            even_knots(self.num_grids - 1, 0, self.grid_range, self.centres.dtype)[0]
        )
        if self.layernorm is not None:
            self.layernorm.reset_parameters()
        bound = self.in_features**-0.5
        self.coefficients.uniform_(-bound / 2, bound / 2, generator=generator)
        for parameter in (self.base_weight, self.bias):
            if parameter is not None:
                parameter.uniform_(-bound, bound, generator=generator)

    def forward(self, input: Tensor) -> Tensor:
        if self.layernorm is None:
            return gaussian_linear(
                input, self.centres, self.coefficients, self.bias, self.base_weight,
                base_activation=self.base_activation,
            )  # fmt: skip
        coefficients = self.coefficients
        check_input(input, self.in_features, coefficients)
        return map_rows(self._normalised_rows, input, (self.layernorm, coefficients))

    def _normalised_rows(self, x: Tensor, layernorm: nn.Module, coefficients: Tensor) -> Tensor:
        """The two branches read different inputs here."""
        centres, base_weight, bias = self.centres, self.base_weight, self.bias
        fused = None if base_weight is None else fused_activation(self.base_activation)
        if fused is not None and centres.dim() == 1 and (norm := _plain_norm(layernorm)):
            knots = centres.expand(self.in_features, -1)
            layer = EdgeInputs(x, None, knots, coefficients, None, base_weight, bias)
            y = fastkan(EdgeOptions(GAUSSIAN, 0, fused), layer, norm)
            if y is not None:
                return y
        y = gaussian_linear(layernorm(x), centres, coefficients, bias)
        return y if base_weight is None else y.addmm(activate(self.base_activation, x), base_weight)

    def check_buffer(self, name: str, value: Tensor) -> None:
        steps = value.double().diff()
        if not (steps.min() > 0 and steps.max() - steps.min() < 0.1 * steps.mean()):
            raise ValueError(f"{name} must rise evenly, got {value}")

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, bias={self.bias is not None}, num_grids={self.num_grids}, "
            f"base_activation={self.base_activation!r}"
        )


def _plain_norm(module: nn.Module) -> Norm | None:
    """The LayerNorm's weights, if a kernel may stand in for calling it."""
    if torch.compiler.is_compiling() or type(module) is not nn.LayerNorm:
        return None
    weight, bias = module.weight, module.bias
    plain = weight is not None and bias is not None and is_plain(module, nn.LayerNorm)
    return Norm(weight, bias, module.eps) if plain else None
