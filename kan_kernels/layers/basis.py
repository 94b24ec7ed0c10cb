"""The KAN layer on any basis."""

import torch
from torch import Tensor, nn

from kan_kernels.bases.arguments import positive_int
from kan_kernels.bases.base import Basis
from kan_kernels.bases.options import compute_dtype
from kan_kernels.functional.activations import Activation, check_activation
from kan_kernels.functional.bases import basis_linear, fused_form
from kan_kernels.layers.base import Device, FusedLayer, empty_parameter


class BasisKANLayer(FusedLayer):
    """A KAN layer whose edges are weighted sums of any basis, in the place of an `nn.Linear`.

    `y[o] = bias[o] + Σ_i base_weight[i,o] · base_activation(x[i])
    + Σ_i Σ_c coefficients[i,c,o] · basis(x[i])[c]`

    It maps `(..., in_features)` to `(..., out_features)`.

    Args:
        basis: one of `kan_kernels.bases`, which run on fused kernels, or a `Basis` of your own,
            which runs on the dense back end. It becomes a submodule, so its parameters train.
        base_activation: a name such as "silu" or "identity", a callable, or None for no base
            branch.
        generator: draws the starting values; the default is torch's own.

    Example:
        >>> layer = kk.BasisKANLayer(4, 2, basis=kk.bases.Gaussian(8))
        >>> layer(torch.randn(5, 4)).shape, layer.coefficients.shape
        (torch.Size([5, 2]), torch.Size([4, 8, 2]))
    """

    options = ("basis", "base_activation")
    knots: Tensor | None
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
        basis: Basis,
        base_activation: Activation = "silu",
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(in_features, out_features, dtype)
        size = basis_size(basis)
        check_activation(base_activation)
        self.base_activation = base_activation

        def parameter(*shape: int) -> nn.Parameter:
            return empty_parameter(*shape, device=device, dtype=dtype)

        edges = (self.in_features, self.out_features)
        self.coefficients = parameter(self.in_features, size, self.out_features)
        has_base = base_activation is not None
        self.register_parameter("base_weight", parameter(*edges) if has_base else None)
        self.register_parameter("bias", parameter(self.out_features) if bias else None)
        self.basis = basis.to(self.coefficients.device, self.coefficients.dtype)
        self.register_buffer("knots", self._new_knots())
        self.reset_parameters(generator)

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Outputs about as large as a new `nn.Linear`'s. The basis's own parameters stay."""
        if self.knots is not None:
            self.knots.copy_(self._new_knots())  # type: ignore[arg-type]
        bound = self.in_features**-0.5
        for parameter in (self.coefficients, self.base_weight, self.bias):
            if parameter is not None:
                parameter.uniform_(-bound, bound, generator=generator)
        self.coefficients.mul_(self.basis.initial_scales().to(self.coefficients).unsqueeze(1))

    def forward(self, input: Tensor) -> Tensor:
        return basis_linear(
            input, self.basis, self.coefficients, self.base_weight, self.bias,
            base_activation=self.base_activation, knots=self.knots,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, bias={self.bias is not None}, "
            f"base_activation={self.base_activation!r}"
        )

    def _new_knots(self) -> Tensor | None:
        fused = fused_form(self.basis)
        if fused is None:
            return None
        knots = fused.knots(compute_dtype(self.coefficients.dtype))
        return knots.to(self.coefficients.device).repeat(self.in_features, 1)


def basis_size(basis: Basis) -> int:
    """Check a `basis=` argument, and return how many functions it has."""
    if not isinstance(basis, Basis):
        raise TypeError(f"basis must be an instance of kan_kernels.bases.Basis, got {basis!r}")
    return positive_int(f"{type(basis).__name__}.size", getattr(basis, "size", None))
