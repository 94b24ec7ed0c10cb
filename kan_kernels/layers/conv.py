"""KAN convolutions, in the place of `nn.Conv1d`, `nn.Conv2d` and `nn.Conv3d`."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Self

from kan_kernels.backends.geometry import Geometry
from kan_kernels.bases.arguments import positive_int
from kan_kernels.bases.base import Basis
from kan_kernels.bases.bspline import basis_kind
from kan_kernels.bases.options import EdgeOptions
from kan_kernels.data.sampling import Ranks
from kan_kernels.data.tables import Table, as_tensor
from kan_kernels.functional.activations import Activation
from kan_kernels.functional.bases import fused_form
from kan_kernels.functional.conv import kan_conv
from kan_kernels.layers.base import Device, Generator, empty_parameter
from kan_kernels.layers.basis import BasisKANLayer
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.layers.knots import check_knots
from kan_kernels.layers.state import StatefulModule
from kan_kernels.ops.checks import check_float

Sizes = int | Iterable[int]

_WEIGHTS = ("coefficients", "spline_scale", "base_weight")
_SPLINE_DEFAULTS = {
    "grid_size": 5, "spline_order": 3, "grid_range": (-1.0, 1.0), "outside": "linear",
}  # fmt: skip


class FusedKANConv(StatefulModule):
    """What the convolutions share. `FusedKANConv2d` describes the arguments."""

    axes: ClassVar[int]
    torch_class: ClassVar[type[nn.Conv1d | nn.Conv2d | nn.Conv3d]]
    options = (
        "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode", "basis",
        "base_activation", "outside",
    )  # fmt: skip

    knots: Tensor | None
    coefficients: nn.Parameter
    spline_scale: nn.Parameter | None
    base_weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        grid_size: int = 5,
        spline_order: int = 3,
        grid_range: tuple[float, float] = (-1.0, 1.0),
        base_activation: Activation = "silu",
        outside: str = "linear",
        basis: Basis | None = None,
        generator: Generator = None,
    ) -> None:
        super().__init__()
        self.in_channels = positive_int("in_channels", in_channels)
        self.out_channels = positive_int("out_channels", out_channels)
        self.kernel_size = self._sizes("kernel_size", kernel_size)
        self.stride = self._sizes("stride", stride)
        self.padding = padding if isinstance(padding, str) else self._sizes("padding", padding, 0)
        self.dilation = self._sizes("dilation", dilation)
        self.groups = positive_int("groups", groups)
        self.padding_mode = padding_mode
        # torch's own layer checks how these fit together.
        make: Callable[..., nn.Module] = self.torch_class
        sizes = (self.kernel_size, self.stride, self.padding, self.dilation)
        make(in_channels, out_channels, *sizes, groups, False, padding_mode, "meta")

        self.grid_size, self.spline_order, self.grid_range = grid_size, spline_order, grid_range
        self.outside, self.base_activation, self.basis = outside, base_activation, basis
        if basis is not None:
            for name, default in _SPLINE_DEFAULTS.items():
                if getattr(self, name) != default:
                    raise ValueError(f"{name} is an option of the splines, which basis= replaces")
        self._take_tensors(self._new_edges(basis, device, dtype, generator))
        own_bias = empty_parameter(self.out_channels, device=device, dtype=dtype) if bias else None
        self.register_parameter("bias", own_bias)
        self._finish_reset(generator)

    def forward(self, input: Tensor) -> Tensor:
        """`(batch, in_channels, *size)`, or the same without the batch, to `out_channels`."""
        check_float("x", input)
        self._check_shape(input)
        is_batch = input.dim() == self.axes + 2
        x = input if is_batch else input.unsqueeze(0)
        before, after = self._margins()
        if self.padding_mode != "zeros":
            margins = [
                each for pair in zip(before[::-1], after[::-1], strict=True) for each in pair
            ]
            x = F.pad(x, margins, self.padding_mode)
            before = after = (0,) * self.axes

        geometry = Geometry(self.kernel_size, self.stride, after, self.dilation, self.groups)
        weights = (self.coefficients, self.spline_scale, self.base_weight, self.bias)
        y = kan_conv(x, geometry, self._kernel_basis(), self.knots, weights, self.base_activation)
        if before != after:  # "same" pads an even kernel less in front
            starts = (slice(more - less, None) for less, more in zip(before, after, strict=True))
            y = y[(slice(None), slice(None), *starts)].clone()
        return y if is_batch else y.squeeze(0)

    def reset_parameters(self, generator: Generator = None) -> None:
        """Even knots, and outputs about as large as a new `nn.ConvNd`'s."""
        self._edges().reset_parameters(generator)
        self._finish_reset(generator)

    def update_grid(self, x: Table, process_group: Ranks = None) -> None:
        """Move each channel's knots to its values in the images `x`, and keep the function there.

        The parameters stay the same objects, so optimisers go on working.

        Args:
            x: images of a shape that `forward` takes.
            process_group: needed among several processes, as for `FusedKANLayer.update_grid`.

        Example:
            >>> layer = kk.FusedKANConv1d(1, 4, 3)
            >>> layer.update_grid(torch.linspace(0, 10, 50).view(1, 1, 50))
            >>> float(layer.knots[0, -4])
            10.0
        """
        self._splines("update_grid").update_grid(self._pixels(x), process_group)

    def refine(self, grid_size: int, x: Table | None = None) -> Self:
        """A new layer with `grid_size` intervals over the same range, and the same function.

        That is exact when `grid_size` is a multiple of this layer's. Otherwise it is the closest
        match on the images `x`, or over the whole grid without them.

        Args:
            grid_size: the new number of intervals.
            x: images of a shape that `forward` takes.

        Example:
            >>> kk.FusedKANConv1d(1, 4, 3).refine(10).grid_size
            10
        """
        finer = self._splines("refine").refine(grid_size, None if x is None else self._pixels(x))
        layer = copy.deepcopy(self)
        layer.grid_size, layer.knots = finer.grid_size, finer.knots
        layer.coefficients = finer.coefficients
        return layer

    @classmethod
    def from_conv(cls, conv: nn.Conv1d | nn.Conv2d | nn.Conv3d, **options: Any) -> Self:
        """A layer that starts as exactly `conv`: an identity base branch and zero coefficients.

        Args:
            conv: a convolution with this class's number of axes.
            options: the spline options or `basis`, and `device` or `dtype` to change those.

        Example:
            >>> conv, x = torch.nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
            >>> torch.allclose(kk.FusedKANConv2d.from_conv(conv)(x), conv(x), atol=1e-5)
            True
        """
        if not isinstance(conv, cls.torch_class):
            wanted = cls.torch_class.__name__
            raise TypeError(f"conv must be an nn.{wanted}, got {type(conv).__name__}")
        activation = options.pop("base_activation", "identity")
        if activation != "identity":
            raise ValueError(
                f'only base_activation="identity" can equal a convolution, got {activation!r}'
            )
        weight, bias = conv.weight, conv.bias
        options = {"device": weight.device, "dtype": weight.dtype, **options}
        layer = cls(
            conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding,
            conv.dilation, conv.groups, bias is not None, conv.padding_mode,
            base_activation="identity", **options,
        )  # fmt: skip
        assert layer.base_weight is not None
        with torch.no_grad():
            layer.coefficients.zero_()
            layer.base_weight.copy_(layer.from_filters(weight).squeeze(1))
            layer.base_weight.requires_grad_(weight.requires_grad)
            if layer.bias is not None and bias is not None:
                layer.bias.copy_(bias).requires_grad_(bias.requires_grad)
        return layer.train(conv.training)

    def from_filters(self, filters: Tensor) -> Tensor:
        """Weights in `nn.ConvNd`'s layout, for n functions of each channel, in this layer's.

        That is `(out, in / groups · n, *kernel_size)` to `(in, n, taps · out / groups)`.
        """
        geometry = Geometry(self.kernel_size, self.stride, (), self.dilation, self.groups)
        return geometry.from_filters(filters, self.in_channels)

    def check_buffer(self, name: str, value: Tensor) -> None:
        if self.basis is None:
            check_knots(name, value, self.spline_order)

    def extra_repr(self) -> str:
        names = ["kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"]
        if self.basis is None:
            names += ["grid_size", "spline_order", "outside"]
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return (
            f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}, "
            f"base_activation={self.base_activation!r}"
        )

    def _sizes(self, name: str, value: Sizes, least: int = 1) -> tuple[int, ...]:
        sizes = tuple(value) if isinstance(value, Iterable) else (value,)
        if len(sizes) not in (1, self.axes):
            raise ValueError(f"{name} must be one integer or {self.axes} of them, got {value!r}")
        return tuple(positive_int(name, size, least) for size in sizes) * (self.axes // len(sizes))

    def _check_shape(self, x: Tensor) -> None:
        dims = x.dim() - self.axes
        if x.is_nested or dims not in (1, 2) or x.shape[dims - 1] != self.in_channels:
            size = ", ".join(("depth", "height", "width")[-self.axes :])
            got = "a nested tensor" if x.is_nested else tuple(x.shape)
            raise ValueError(
                f"x must have {self.in_channels} channels, in shape (batch, {self.in_channels}, "
                f"{size}) or ({self.in_channels}, {size}); got {got}"
            )

    def _margins(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The padding before each axis, and after it."""
        if not isinstance(self.padding, str):
            return self.padding, self.padding
        axes = zip(self.kernel_size, self.dilation, strict=True)
        totals = [step * (taps - 1) if self.padding == "same" else 0 for taps, step in axes]
        return tuple(total // 2 for total in totals), tuple((total + 1) // 2 for total in totals)

    def _kernel_basis(self) -> EdgeOptions | Basis:
        if self.basis is None:
            return EdgeOptions(basis_kind(self.outside), self.spline_order)
        fused = fused_form(self.basis)
        return self.basis if fused is None else fused.options

    def _new_edges(
        self, basis: Basis | None, device: Device, dtype: torch.dtype | None, generator: Generator
    ) -> FusedKANLayer | BasisKANLayer:
        """The layer from one pixel's channels to each tap's outputs."""
        outputs = math.prod(self.kernel_size) * self.out_channels // self.groups
        arguments = (self.in_channels, outputs, False, device, dtype)
        shared: dict[str, Any] = {"base_activation": self.base_activation, "generator": generator}
        if basis is not None:
            return BasisKANLayer(*arguments, basis=basis, **shared)
        shared |= {name: getattr(self, name) for name in _SPLINE_DEFAULTS}
        return FusedKANLayer(*arguments, **shared)

    def _take_tensors(self, edges: FusedKANLayer | BasisKANLayer) -> None:
        for name in _WEIGHTS:
            self.register_parameter(name, getattr(edges, name, None))
        self.register_buffer("knots", edges.knots)
        if isinstance(edges, FusedKANLayer):  # it has checked them, and made them plain numbers
            for name in _SPLINE_DEFAULTS:
                setattr(self, name, getattr(edges, name))

    def _edges(self) -> FusedKANLayer | BasisKANLayer:
        """That layer on this one's own tensors, so that its methods work on them."""
        edges = self._new_edges(copy.deepcopy(self.basis), "meta", self.coefficients.dtype, None)
        for name in ("basis", "knots", *_WEIGHTS):
            setattr(edges, name, getattr(self, name))
        return edges

    def _splines(self, method: str) -> FusedKANLayer:
        edges = self._edges()
        if not isinstance(edges, FusedKANLayer):
            raise TypeError(f"{method} needs the spline options, but this layer has {self.basis}")
        return edges

    @torch.no_grad()
    def _finish_reset(self, generator: Generator) -> None:
        """The edges start as if each output had `in_channels` of them, but it has `fan_in`."""
        fan_in = self.in_channels // self.groups * math.prod(self.kernel_size)
        for weights in (self.coefficients, self.base_weight):
            if weights is not None:
                weights.mul_((self.in_channels / fan_in) ** 0.5)
        if self.bias is not None:
            self.bias.uniform_(-(fan_in**-0.5), fan_in**-0.5, generator=generator)

    def _pixels(self, x: Table) -> Tensor:
        images = as_tensor("x", x)
        self._check_shape(images)
        return images.movedim(-1 - self.axes, -1)


class FusedKANConv1d(FusedKANConv):
    """A KAN convolution in the place of an `nn.Conv1d`. `FusedKANConv2d` describes the arguments.

    Example:
        >>> kk.FusedKANConv1d(3, 8, 5, padding="same")(torch.randn(2, 3, 50)).shape
        torch.Size([2, 8, 50])
    """

    axes, torch_class = 1, nn.Conv1d


class FusedKANConv2d(FusedKANConv):
    """A convolution with a learnable function for each input channel, tap and output channel.

    `y[o, p] = bias[o] + Σ_i Σ_t φ[i, t, o](x[i, p · stride + t · dilation - padding])`

    Each φ is an edge of a `FusedKANLayer`, or with `basis=` of a `BasisKANLayer`. A padded zero
    adds nothing. The layer maps `(batch, in_channels, height, width)`, or the same without the
    batch, to `out_channels`, and keeps a channels-last memory format.

    Args:
        in_channels: as in `nn.Conv2d`, and so are the arguments up to `dtype`.
        grid_size: as in `FusedKANLayer`, and so are `spline_order`, `grid_range`, `outside` and
            `base_activation`. Each input channel has one grid, which its taps share.
        basis: one of `kan_kernels.bases`, or a `Basis` of your own, in place of the splines.
        generator: draws the starting weights in place of torch's global generator.

    Example:
        >>> layer = kk.FusedKANConv2d(3, 8, 3, stride=2, padding=1)
        >>> layer(torch.randn(2, 3, 16, 16)).shape, layer.coefficients.shape
        (torch.Size([2, 8, 8, 8]), torch.Size([3, 8, 72]))
    """

    axes, torch_class = 2, nn.Conv2d


class FusedKANConv3d(FusedKANConv):
    """A KAN convolution in the place of an `nn.Conv3d`. `FusedKANConv2d` describes the arguments.

    Example:
        >>> layer = kk.FusedKANConv3d(1, 4, 3, basis=kk.bases.Chebyshev(3))
        >>> layer(torch.randn(2, 1, 6, 6, 6)).shape
        torch.Size([2, 4, 4, 4, 4])
    """

    axes, torch_class = 3, nn.Conv3d
