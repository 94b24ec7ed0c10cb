"""The group KAN layer."""

import torch
from torch import Tensor, nn

from kan_kernels.bases.arguments import positive_int
from kan_kernels.functional.activations import Activation
from kan_kernels.functional.arguments import check_input, map_rows
from kan_kernels.functional.groups import group_spline
from kan_kernels.functional.products import onednn_linear, onednn_pays
from kan_kernels.layers.base import Device, Generator, is_plain, new_linear, reset_linear
from kan_kernels.layers.spline import SplineLayer


class GroupKANLayer(SplineLayer):
    """A learnable activation for each of `groups` runs of inputs, and then an `nn.Linear`.

    It has about as many parameters as the Linear alone, for models too wide for a spline per edge.

    Args:
        groups: how many activations there are. With fewer inputs, each input has its own. The other
            options are those of `FusedKANLayer`.

    Example:
        >>> kk.GroupKANLayer(64, 16, groups=4)(torch.rand(10, 64)).shape
        torch.Size([10, 16])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        groups: int = 8,
        grid_size: int = 5,
        spline_order: int = 3,
        grid_range: tuple[float, float] = (-1.0, 1.0),
        base_activation: Activation = "silu",
        outside: str = "linear",
        generator: Generator = None,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            dtype,
            grid_size,
            spline_order,
            grid_range,
            base_activation,
            outside,
        )
        self.groups = min(positive_int("groups", groups), self.in_features)
        self.add_splines(self.groups, (), device, dtype)
        self.add_base_weight()
        self.linear = new_linear(self.in_features, self.out_features, bias, device, dtype)
        self.reset_parameters(generator)

    @property
    def bias(self) -> Tensor | None:
        return self.linear.bias

    @torch.no_grad()
    def reset_parameters(self, generator: Generator = None) -> None:
        """Each activation starts near the base activation, or the identity without one."""
        self.reset_splines(1, generator)
        if self.base_weight is None:
            self.coefficients.add_(self.straight_line())
        else:
            self.base_weight.fill_(self.base_gain())
        reset_linear(self.linear, generator)

    def forward(self, input: Tensor) -> Tensor:
        coefficients = self.coefficients
        check_input(input, self.in_features, coefficients)
        values = group_spline(
            input, self.knots, coefficients, self.base_weight,
            base_activation=self.base_activation, outside=self.outside,
        )  # fmt: skip
        linear = self.linear
        plain = type(linear) is nn.Linear and is_plain(linear, nn.Linear)
        if plain and type(linear.weight) is nn.Parameter and onednn_pays(values, linear.weight):
            return map_rows(onednn_linear, values, (linear.weight, linear.bias))
        return linear(values)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, groups={self.groups}"
