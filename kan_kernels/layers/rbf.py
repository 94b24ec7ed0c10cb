"""The RBF layer."""

import math

import torch
from torch import Tensor, nn

from kan_kernels.data.kmeans import kmeans, squared_spacing
from kan_kernels.data.sampling import sample_rows
from kan_kernels.data.tables import Table
from kan_kernels.functional.radial import rbf, rbf_linear, rbf_options
from kan_kernels.layers.base import (
    Device,
    FusedLayer,
    Generator,
    check_editable,
    empty_parameter,
    is_plain,
)

_SMALL_ACTIVATIONS = 1 << 16  # so few cost no memory worth saving


class FusedRBFLayer(FusedLayer):
    """One radial basis function per output, each with a learnable centre and width.

    With `d[o] = Σ_i (x[i] - centres[o,i])² / exp(log_sigmas[o])`, the `kernel` "gaussian" gives
    `exp(-d)`, "inverse_quadratic" `1 / (1 + d)`, and "inverse_multiquadric" `1 / sqrt(1 + d)`.

    It maps `(..., in_features)` to `(..., out_features)`.

    Args:
        out_features: the number of centres.
        per_dimension_sigma: whether each centre has a width per input, `log_sigmas[o,i]`.
        generator: draws the starting centres in place of torch's global generator.

    Example:
        >>> kk.FusedRBFLayer(2, 50)(torch.randn(10, 2)).shape
        torch.Size([10, 50])
    """

    options = ("kernel",)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        kernel: str = "gaussian",
        per_dimension_sigma: bool = False,
        generator: Generator = None,
    ) -> None:
        if isinstance(device, bool):
            raise TypeError("FusedRBFLayer has no bias: its third argument is the device")
        super().__init__(in_features, out_features, dtype)
        rbf_options(kernel)
        self.kernel = kernel
        shape = (self.out_features, self.in_features)
        self.centres = empty_parameter(*shape, device=device, dtype=dtype)
        sigmas = shape if per_dimension_sigma else shape[:1]
        self.log_sigmas = empty_parameter(*sigmas, device=device, dtype=dtype)
        self.reset_parameters(generator)

    @torch.no_grad()
    def reset_parameters(self, generator: Generator = None) -> None:
        """For standard-normal inputs: centres among them, and widths that reach the next centre."""
        self.centres.normal_(generator=generator)
        # Two points lie 2 * in_features apart, squared; the nearest of many centres is closer.
        crowding = self.out_features ** (-1 / self.in_features)
        self.log_sigmas.fill_(math.log(2 * self.in_features * crowding))

    def forward(self, input: Tensor) -> Tensor:
        return rbf(input, self.centres, self.log_sigmas, kernel=self.kernel)

    def read_out(self, input: Tensor, linear: nn.Module) -> Tensor:
        """`linear(self(input))`, without a large batch × centres tensor in either direction.

        That tensor is made after all if a hook or a subclass of either module might need it.

        Args:
            input: `(..., in)`.
            linear: an `nn.Linear` with an input for each centre.

        Example:
            >>> kk.FusedRBFLayer(2, 50).read_out(torch.randn(10, 2), nn.Linear(50, 1)).shape
            torch.Size([10, 1])
        """
        # Compiled code cannot branch on a batch size that may vary.
        large = torch.compiler.is_compiling() or (
            input.numel() // self.in_features * self.out_features > _SMALL_ACTIVATIONS
        )
        if not (large and is_plain(self, FusedRBFLayer) and is_plain(linear, nn.Linear)):
            return linear(self(input))
        assert isinstance(linear, nn.Linear)
        weights = (self.centres, self.log_sigmas, linear.weight, linear.bias)
        return rbf_linear(input, *weights, kernel=self.kernel)

    @torch.no_grad()
    def init_from_data(self, x: Table, seed: int | None = None) -> None:
        """Put the centres on the data by k-means, with widths from their spacing.

        With a width per input, distances are taken in units of each column's spread. With fewer
        distinct rows than centres, some centres coincide.

        Args:
            x: `(..., in)` data.
            seed: None draws from torch's generator.

        Example:
            >>> layer = kk.FusedRBFLayer(1, 2)
            >>> layer.init_from_data([[10.0], [10.0], [30.0]])
            >>> sorted(layer.centres.round().flatten().tolist())
            [10.0, 30.0]
        """
        check_editable(self, "centres", "log_sigmas")
        rows = sample_rows(x, self.in_features, self.centres).double()
        origin, unit = rows.mean(0), rows.std(0, correction=0)
        if self.log_sigmas.dim() == 1:
            unit = unit.square().mean(0, keepdim=True).sqrt()
        unit = torch.where(unit > 0, unit, 1)
        rows = (rows - origin) / unit
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        centres, scatter = kmeans(rows, self.out_features, generator)
        sigmas = torch.maximum(2 * squared_spacing(centres), 2 * scatter)
        sigmas = torch.where(sigmas > 0, sigmas, 1)
        self.centres.copy_(origin + unit * centres)
        self.log_sigmas.copy_((sigmas[:, None] * unit.square()).log().view_as(self.log_sigmas))

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, kernel={self.kernel!r}, "
            f"per_dimension_sigma={self.log_sigmas.dim() == 2}"
        )
