"""The cases for Chebyshev and Fourier layers, (batch, in, out, degree), and their peers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import kan_kernels as kk
from benchmarks.case import Case, Contender, Setting, compiled, training
from benchmarks.products import Product, onednn_linear

Terms = Callable[[Tensor, int], Tensor]  # from (batch, in) and a degree to (batch, function, in)


def chebyshev_by_recurrence(x: Tensor, degree: int) -> Tensor:
    u = x.tanh()
    terms = [torch.ones_like(u), u]
    while len(terms) <= degree:
        terms.append(2 * u * terms[-1] - terms[-2])
    return torch.stack(terms, 1)


def chebyshev_by_angles(x: Tensor, degree: int) -> Tensor:
    """ChebyKAN's method."""
    return torch.cos(x.tanh().acos().unsqueeze(1) * torch.arange(degree + 1).to(x).unsqueeze(1))


def fourier_by_recurrence(x: Tensor, frequencies: int) -> Tensor:
    cosines, sines = [torch.ones_like(x), x.cos()], [torch.zeros_like(x), x.sin()]
    for terms in (cosines, sines):
        while len(terms) <= frequencies:
            terms.append(2 * cosines[1] * terms[-1] - terms[-2])
    return torch.stack(cosines[1:] + sines[1:], 1)


def fourier_by_angles(x: Tensor, frequencies: int) -> Tensor:
    """FourierKAN's basis."""
    angles = x.unsqueeze(1) * torch.arange(1, frequencies + 1).to(x).unsqueeze(1)
    return torch.cat([angles.cos(), angles.sin()], 1)


class PlainBasisLayer(nn.Module):
    """The dense basis, and then a matrix product."""

    def __init__(self, layer: kk.BasisKANLayer, terms: Terms, product: Product = F.linear) -> None:
        super().__init__()
        self.terms, self.degree = terms, layer.basis.options.degree
        self.product = product
        self.weight = nn.Parameter(layer.coefficients.detach().permute(2, 1, 0).flatten(1).clone())

    def forward(self, x: Tensor) -> Tensor:
        basis = self.terms(x, self.degree).flatten(1)
        return self.product(basis, self.weight, None)


def chebyshev(setting: Setting, *shape: int) -> Case:
    basis = kk.bases.Chebyshev(shape[-1])
    return _case(setting, shape, basis, chebyshev_by_recurrence, chebyshev_by_angles)


def fourier(setting: Setting, *shape: int) -> Case:
    basis = kk.bases.Fourier(shape[-1])
    return _case(setting, shape, basis, fourier_by_recurrence, fourier_by_angles)


def _case(
    setting: Setting,
    shape: tuple[int, ...],
    basis: kk.bases.Basis,
    recurrence: Terms,
    angles: Terms,
) -> Case:
    batch, in_features, out_features, _ = shape
    layer = kk.BasisKANLayer(
        in_features, out_features, False, basis=basis, base_activation=None, **setting.like
    )
    peers: dict[str, Contender] = {
        "angles": PlainBasisLayer(layer, angles),
        "recurrence": PlainBasisLayer(layer, recurrence),
        "recurrence compiled": compiled(PlainBasisLayer(layer, recurrence)),
        "recurrence compiled, convolution": compiled(
            PlainBasisLayer(layer, recurrence, onednn_linear)
        ),
    }
    yardsticks: dict[str, Contender] = {
        "nn.Linear": nn.Linear(in_features, out_features, **setting.like)
    }
    x = setting.normal(batch, in_features)
    return Case(str(shape), x, layer, peers, yardsticks, {"training": training})
