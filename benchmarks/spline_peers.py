"""Other spline layers, each loaded with the weights of one of ours."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import kan_kernels as kk
from benchmarks.products import Product


def dense_basis(x: Tensor, knots: Tensor, degree: int) -> Tensor:
    """Cox-de Boor over every basis function."""
    x = x.unsqueeze(-1)
    values = ((x >= knots[:, :-1]) & (x < knots[:, 1:])).to(x.dtype)
    for p in range(1, degree + 1):
        ramp = (x - knots[:, :-p]) / (knots[:, p:] - knots[:, :-p]) * values
        values = ramp[..., :-1] + (values - ramp)[..., 1:]
    return values


class DenseKANLayer(nn.Module):
    """efficient-kan's method: write the whole basis to memory, then multiply matrices."""

    def __init__(self, layer: kk.FusedKANLayer) -> None:
        super().__init__()
        self.degree = layer.spline_order
        self.register_buffer("knots", layer.knots.clone())
        for name in ("coefficients", "spline_scale", "base_weight", "bias"):
            value = getattr(layer, name)
            self.register_parameter(name, None if value is None else nn.Parameter(value.clone()))

    def forward(self, x: Tensor) -> Tensor:
        basis = dense_basis(x.to(self.knots.dtype), self.knots, self.degree).to(x.dtype)
        weights = self.coefficients * self.spline_scale.unsqueeze(1)
        base = F.linear(F.silu(x), self.base_weight.T, self.bias)
        return torch.addmm(base, basis.flatten(1), weights.flatten(0, 1))


def closed_form_cubics(x: Tensor, knots: Tensor) -> Tensor:
    """The cubics on one row of even knots: `(batch, in) -> (batch, G + 3, in)`."""
    steps = ((x.unsqueeze(1) - knots[2:-2, None]) * (1 / (knots[1] - knots[0]))).abs()
    return ((F.relu(2 - steps) ** 3 - 4 * F.relu(1 - steps) ** 3) * (1 / 6)).to(x.dtype)


def closed_form_columns(x: Tensor, knots: Tensor) -> Tensor:
    """The cubics, then SiLU: `(batch, in) -> (batch, G + 4, in)`."""
    return torch.cat([closed_form_cubics(x, knots), F.silu(x).unsqueeze(1)], 1)


class ClosedFormKANLayer(nn.Module):
    """Cubics on even knots with no recursion, and one product. It is meant to be compiled.

    It has a single weight for each function, so it is spared the work of a spline scale.
    """

    def __init__(self, layer: kk.FusedKANLayer, product: Product = F.linear) -> None:
        super().__init__()
        self.product = product
        self.register_buffer("knots", layer.knots[0].clone())
        splines = layer.coefficients * layer.spline_scale.unsqueeze(1)
        weights = torch.cat([splines, layer.base_weight.unsqueeze(1)], 1).detach()
        self.weight = nn.Parameter(weights.permute(2, 1, 0).flatten(1).contiguous())
        self.bias = None if layer.bias is None else nn.Parameter(layer.bias.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        return self.product(closed_form_columns(x, self.knots).flatten(1), self.weight, self.bias)


class PlainGroupKANLayer(nn.Module):
    """A dense basis, by the recursion or, for cubics on even knots, in closed form."""

    def __init__(
        self, layer: kk.GroupKANLayer, closed_form: bool = False, product: Product = F.linear
    ) -> None:
        super().__init__()
        self.layer, self.closed_form, self.product = layer, closed_form, product
        parts = torch.arange(layer.in_features).tensor_split(layer.groups)
        self.group = torch.cat([torch.full_like(part, index) for index, part in enumerate(parts)])

    def forward(self, x: Tensor) -> Tensor:
        layer, group = self.layer, self.group
        if self.closed_form:
            weights = layer.coefficients[group].T
            values = (closed_form_cubics(x, layer.knots[0]) * weights).sum(1)
        else:
            basis = dense_basis(x.to(layer.knots.dtype), layer.knots[group], layer.spline_order)
            values = (basis.to(x.dtype) * layer.coefficients[group]).sum(-1)
        values = values + F.silu(x) * layer.base_weight[group]
        return self.product(values, layer.linear.weight, layer.bias)


@torch.no_grad()
def inkan_layer(layer: kk.FusedKANLayer, **options: object) -> nn.Module:
    """It has no bias, and only even, cubic splines."""
    import inkan

    sizes = (layer.in_features, layer.out_features, layer.grid_size)
    peer = inkan.KANLayer(*sizes, **{"compile_basis": False} | options)
    peer.to(layer.coefficients.device, layer.coefficients.dtype)
    peer.grid_starts = layer.knots[0, : peer.n_bases].to(peer.weight, copy=True)
    spline = (layer.coefficients * layer.spline_scale.unsqueeze(1)).flatten(0, 1)
    peer.weight.copy_(torch.cat([spline, layer.base_weight]).T)
    return peer


class PykanLayer(nn.Module):
    """It has no bias."""

    @torch.no_grad()
    def __init__(self, layer: kk.FusedKANLayer) -> None:
        from kan.KANLayer import KANLayer

        super().__init__()
        sizes = (layer.in_features, layer.out_features, layer.grid_size, layer.spline_order)
        self.peer = nn.Module.to(KANLayer(*sizes), layer.coefficients)
        self.peer.device = layer.coefficients.device
        self.peer.grid.data = layer.knots.to(layer.coefficients.dtype, copy=True)
        self.peer.coef.copy_(layer.coefficients.transpose(1, 2))
        self.peer.scale_sp.copy_(layer.spline_scale)
        self.peer.scale_base.copy_(layer.base_weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.peer(x)[0]
