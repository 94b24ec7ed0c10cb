"""The KAN layer."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kan_kernels.bases.arguments import positive_int
from kan_kernels.data.sampling import Ranks, sample_rows, sharing_group
from kan_kernels.data.tables import Table
from kan_kernels.functional.activations import Activation
from kan_kernels.functional.splines import kan_linear
from kan_kernels.functional.statistics import EdgeStatistics, edge_statistics, sparsity_penalty
from kan_kernels.layers.base import Device, Generator, check_editable, empty_parameter
from kan_kernels.layers.knots import data_knots, subdivided_knots
from kan_kernels.layers.refit import refit
from kan_kernels.layers.spline import SplineLayer


class FusedKANLayer(SplineLayer):
    """A learnable spline on every edge, in the place of an `nn.Linear`.

    `y[o] = bias[o] + Σ_i base_weight[i,o] · base_activation(x[i])
    + spline_scale[i,o] · Σ_c coefficients[i,c,o] · B_c(x[i])`

    It maps `(..., in_features)` to `(..., out_features)`.

    Args:
        in_features: as in `nn.Linear`, and so are `out_features`, `bias`, `device` and `dtype`.
        grid_size: the number of intervals G.
        grid_range: the inputs between which a spline can bend. `update_grid` moves it to the data.
        spline_order: the degree k, from 1 to 5.
        base_activation: a name such as "silu" or "identity", a callable, or None for no base
            branch.
        outside: beyond the grid, "linear" continues each spline's tangent, and "taper" fades it to
            zero over k more intervals.
        generator: draws the starting weights in place of torch's global generator.

    Example:
        >>> kk.FusedKANLayer(3, 2, grid_size=8)(torch.rand(10, 3)).shape
        torch.Size([10, 2])
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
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
        self.add_splines(self.in_features, (self.out_features,), device, dtype)
        self.spline_scale = self.per_spline()
        self.add_base_weight()
        own_bias = empty_parameter(self.out_features, device=device, dtype=dtype) if bias else None
        self.register_parameter("bias", own_bias)
        self.reset_parameters(generator)

    @torch.no_grad()
    def reset_parameters(self, generator: Generator = None) -> None:
        """Even knots over `grid_range`, and outputs about as large as a new `nn.Linear`'s."""
        bound = self.in_features**-0.5
        self.reset_splines(bound, generator)
        self.spline_scale.fill_(1)
        if self.base_weight is not None:
            reach = self.base_gain() * bound
            self.base_weight.uniform_(-reach, reach, generator=generator)
        else:  # the splines start as random straight lines instead
            slopes = torch.empty_like(self.spline_scale).uniform_(
                -bound, bound, generator=generator
            )
            self.coefficients.add_(self.straight_line()[:, None] * slopes[:, None])
        if self.bias is not None:
            self.bias.uniform_(-bound, bound, generator=generator)

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """`(..., in) -> (..., out)`. An `(in, out)` boolean `mask` keeps only those edges."""
        knots, coefficients, scale, base_weight = self.edge_weights(mask)
        return kan_linear(
            input, knots, coefficients, scale, base_weight, self.bias,
            base_activation=self.base_activation, outside=self.outside,
        )  # fmt: skip

    def edge_weights(
        self, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The knots, coefficients, spline scales and base weights, zero where `mask` is off."""
        scale: Tensor = self.spline_scale
        base_weight: Tensor | None = self.base_weight
        if mask is not None:
            scale, base_weight = scale * mask, None if base_weight is None else base_weight * mask
        return self.knots, self.coefficients, scale, base_weight

    def edge_statistics(self, x: Tensor, mask: Tensor | None = None) -> EdgeStatistics:
        """The mean of `|φ|`, and the mean and spread of φ, for every edge over the rows of x.

        Args:
            x: `(..., in)` inputs.
            mask: as for `forward`.

        Returns:
            `mean_abs`, `mean` and `std`, each `(in, out)` and with gradients.

        Example:
            >>> kk.FusedKANLayer(3, 2).edge_statistics(torch.rand(10, 3)).std.shape
            torch.Size([3, 2])
        """
        return edge_statistics(
            x, *self.edge_weights(mask), base_activation=self.base_activation, outside=self.outside
        )

    def sparsity_penalty(
        self, x: Tensor, lamb_l1: float = 1.0, lamb_entropy: float = 2.0
    ) -> Tensor:
        """The L1 and entropy penalty on the edges' mean `|φ(x)|`; add a multiple to the loss.

        Args:
            x: `(..., in)` inputs.
            lamb_l1, lamb_entropy: the factors of the scores' sum and of their entropy.

        Example:
            >>> layer, x = kk.FusedKANLayer(3, 2), torch.rand(10, 3)
            >>> (layer(x).square().mean() + 1e-3 * layer.sparsity_penalty(x)).backward()
        """
        return sparsity_penalty(self.edge_statistics(x).mean_abs, lamb_l1, lamb_entropy)

    @torch.no_grad()
    def update_grid(self, x: Table, process_group: Ranks = None) -> None:
        """Move the knots to the data, and keep the function on it. Optimisers go on working.

        Args:
            x: `(..., in)` data.
            process_group: needed among several processes. Every rank of a group must call this, and
                all get the same result from their joint rows. "local" updates this one's alone.

        Example:
            >>> layer = kk.FusedKANLayer(1, 2, grid_size=2, spline_order=1)
            >>> layer.update_grid([[10.0], [20.0], [30.0]])
            >>> layer.knots.round().tolist()
            [[0.0, 10.0, 20.0, 30.0, 40.0]]
        """
        check_editable(self, "coefficients")
        group = sharing_group(process_group)
        rows = sample_rows(x, self.in_features, self.coefficients, group)
        knots = data_knots(rows, self.grid_size, self.spline_order, self.knots.dtype)
        self.check_buffer("the knots for x", knots)
        coefficients = refit(self.knots, _whole(self.coefficients), knots, rows, self.outside)
        if group is not None:  # ranks may round differently
            for tensor in (knots, coefficients):
                dist.broadcast(tensor, group=group, group_src=0)
        self.coefficients.copy_(_sharded_like(self.coefficients, coefficients))
        self.knots.copy_(knots)

    def refine(self, grid_size: int, x: Table | None = None) -> "FusedKANLayer":
        """A new layer with `grid_size` intervals over the same range, and the same function.

        Args:
            grid_size: a multiple of this layer's is exact.
            x: `(..., in)` data to match any other size on; by default the whole grid.

        Example:
            >>> kk.FusedKANLayer(3, 2, grid_size=5).refine(20).coefficients.shape
            torch.Size([3, 23, 2])
        """
        grid_size = positive_int("grid_size", grid_size)
        keep_margins = self.outside == "taper"  # there, the margins are part of the function
        knots = subdivided_knots(self.knots.detach(), grid_size, self.spline_order, keep_margins)
        return self.with_knots(knots, x)

    def with_knots(self, knots: Tensor, x: Table | None = None) -> "FusedKANLayer":
        """A new layer on other knots, whose function is as close to this one's as they allow.

        Args:
            knots: `(in, G + 2k + 1)`, not decreasing along a row.
            x: `(..., in)` data to match the function on; by default the whole grid.

        Example:
            >>> kk.FusedKANLayer(1, 2).with_knots(torch.linspace(-2, 2, 15)[None]).grid_size
            8
        """
        check_editable(self, "coefficients")
        degree = self.spline_order
        if knots.dim() != 2 or len(knots) != self.in_features or knots.shape[1] < 2 * degree + 2:
            raise ValueError(
                f"knots must have shape ({self.in_features}, G + {2 * degree + 1}), "
                f"got {tuple(knots.shape)}"
            )
        knots = knots.detach().to(self.knots, copy=True).contiguous()
        self.check_buffer("knots", knots)
        rows = None if x is None else sample_rows(x, self.in_features, self.coefficients)
        coefficients = refit(self.knots, self.coefficients, knots, rows, self.outside)
        layer = copy.deepcopy(self)
        layer.grid_size = knots.shape[1] - 2 * degree - 1
        layer.knots = knots
        layer.coefficients = nn.Parameter(coefficients, self.coefficients.requires_grad)
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> "FusedKANLayer":
        """A layer that starts as exactly `linear`: an identity base branch and zero splines.

        Args:
            linear: gives the sizes, weights, device, dtype, and which weights are frozen.
            options: the constructor's, such as `grid_size` and `grid_range`.

        Example:
            >>> linear, x = nn.Linear(3, 2), torch.randn(10, 3)
            >>> torch.allclose(kk.FusedKANLayer.from_linear(linear)(x), linear(x), atol=1e-6)
            True
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        activation = options.pop("base_activation", "identity")
        if activation != "identity":
            raise ValueError(
                f'only base_activation="identity" can equal an nn.Linear, got {activation!r}'
            )
        weight, bias = linear.weight, linear.bias
        options = {"device": weight.device, "dtype": weight.dtype, **options}
        sizes = (linear.in_features, linear.out_features)
        layer = cls(*sizes, bias is not None, base_activation="identity", **options)
        with torch.no_grad():
            layer.coefficients.zero_()
            for own, value in ((layer.base_weight, weight), (layer.bias, bias)):
                if own is not None:
                    own.copy_(value.t()).requires_grad_(value.requires_grad)
        return layer.train(linear.training)


def _whole(parameter: Any) -> Tensor:
    """All of a parameter that FSDP may have sharded."""
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter


def _sharded_like(parameter: Any, whole: Tensor) -> Tensor:
    if not hasattr(parameter, "full_tensor"):
        return whole
    from torch.distributed.tensor import distribute_tensor  # slow to import

    return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
