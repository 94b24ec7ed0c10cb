"""Five boundary value problems on (-1, 1)², with their exact solutions."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Residual = Callable[[nn.Module, Tensor], Tensor]
Terms = list[tuple[Residual, Tensor | Callable[[int], Tensor]]]

PI = math.pi
VISCOSITY = 0.01 / PI
DIFFUSIVITY = 0.1
REYNOLDS = 20.0


class Problem(NamedTuple):
    terms: Callable[[nn.Module], Terms]  # the equation comes first; it may add unknown constants
    exact: Callable[[Tensor], Tensor]  # (rows, 2) -> (rows, outputs)
    outputs: int = 1


class BuiltIn(nn.Module):
    """A network inside a form that meets the boundary conditions whatever it computes."""

    def __init__(self, network: nn.Module, name: str) -> None:
        super().__init__()
        self.network, self.form = network, BOUNDARY_FORMS[name]

    def forward(self, x: Tensor) -> Tensor:
        return self.form(*x.split(1, 1), self.network(x))


def mlp(*width: int) -> nn.Module:
    linear = (nn.Linear(*pair) for pair in zip(width, width[1:], strict=False))
    return nn.Sequential(*[part for layer in linear for part in (layer, nn.Tanh())][:-1])


def gradient(values: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), x, create_graph=True)[0]


def laplacian(slopes: Tensor, x: Tensor) -> Tensor:
    return gradient(slopes[:, 0], x)[:, 0] + gradient(slopes[:, 1], x)[:, 1]


def inside(count: int) -> Tensor:
    return 2 * torch.rand(count, 2, dtype=torch.float64) - 1


def edges(count: int, sides: int = 4) -> Tensor:
    """Points with x = -1, x = 1, y = -1 and y = 1 in turn; three sides leave y = 1 open."""
    points, side = inside(count), torch.arange(count) % sides
    points[torch.arange(count), side // 2] = 2.0 * (side % 2).double() - 1
    return points


def dirichlet(exact: Callable[[Tensor], Tensor]) -> Residual:
    return lambda model, x: model(x) - exact(x.detach())


def helmholtz(waves: float, wavenumber: float) -> Problem:
    """Δu + k² u = f, with the solution sin(πx) sin(waves · πy)."""

    def exact(x: Tensor) -> Tensor:
        return torch.sin(PI * x[:, :1]) * torch.sin(waves * PI * x[:, 1:])

    def equation(model: nn.Module, x: Tensor) -> Tensor:
        u, source = model(x), (wavenumber**2 - PI**2 * (1 + waves**2)) * exact(x.detach())
        return laplacian(gradient(u, x), x) + (wavenumber**2 * u - source)[:, 0]

    return Problem(lambda _: [(equation, inside), (lambda model, x: model(x), edges)], exact)


def burgers_exact(x: Tensor) -> Tensor:
    """The Cole-Hopf integral by Gauss-Hermite quadrature. Time is (y + 1) / 2."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite.hermgauss(200))
    places = PI * (x[:, :1] - (2 * VISCOSITY * (x[:, 1:] + 1)).sqrt() * nodes)
    shares = (weights.log() - places.cos() / (2 * PI * VISCOSITY)).softmax(1)
    return -(places.sin() * shares).sum(1, keepdim=True)


def burgers_terms(_: nn.Module) -> Terms:
    """u_t + u u_x = ν u_xx, from u = -sin(πx), which is also zero at x = ±1."""

    def equation(model: nn.Module, x: Tensor) -> Tensor:
        u = model(x)[:, 0]
        u_x, u_y = gradient(u, x).unbind(1)
        return 2 * u_y + u * u_x - VISCOSITY * gradient(u_x, x)[:, 0]

    start = dirichlet(lambda x: -torch.sin(PI * x[:, :1]))
    return [(equation, inside), (start, lambda count: edges(count, 3))]


def heat_exact(x: Tensor) -> Tensor:
    """Two decaying modes. Time is (y + 1) / 2."""
    rates = PI * torch.tensor([1.0, 2.0], dtype=torch.float64)
    modes = torch.sin(rates * x[:, :1]) * torch.exp(-DIFFUSIVITY * rates**2 * (x[:, 1:] + 1) / 2)
    return modes[:, :1] + 0.5 * modes[:, 1:]


def heat_terms(model: nn.Module) -> Terms:
    """u_t = κ u_xx, where κ starts at 1 and follows from 30 measurements."""
    model.diffusivity = nn.Parameter(torch.ones((), dtype=torch.float64))

    def equation(model: nn.Module, x: Tensor) -> Tensor:
        u_x, u_y = gradient(model(x), x).unbind(1)
        return 2 * u_y - model.get_parameter("diffusivity") * gradient(u_x, x)[:, 0]

    known = dirichlet(heat_exact)
    return [(equation, inside), (known, lambda count: edges(count, 3)), (known, inside(30))]


def kovasznay_exact(x: Tensor) -> Tensor:
    """u, v and p on (-0.5, 1) × (-0.5, 1.5), which the square is stretched to."""
    rate = REYNOLDS / 2 - math.sqrt(REYNOLDS**2 / 4 + 4 * PI**2)
    decay, angle = torch.exp(rate * (0.25 + 0.75 * x[:, 0])), 2 * PI * (0.5 + x[:, 1])
    v = rate / (2 * PI) * decay * angle.sin()
    return torch.stack([1 - decay * angle.cos(), v, (1 - decay**2) / 2], 1)


def kovasznay_terms(_: nn.Module) -> Terms:
    """The steady Navier-Stokes equations, with all three fields given on the boundary."""
    stretch = torch.tensor([1 / 0.75, 1.0], dtype=torch.float64)

    def equation(model: nn.Module, x: Tensor) -> Tensor:
        fields = model(x)
        du, dv, dp = (gradient(field, x) * stretch for field in fields.unbind(1))
        momentum = [
            (fields[:, :2] * slopes).sum(1) + push - laplacian(slopes * stretch, x) / REYNOLDS
            for slopes, push in ((du, dp[:, 0]), (dv, dp[:, 1]))
        ]
        return torch.stack([*momentum, du[:, 0] + dv[:, 1]], 1)

    return [(equation, inside), (dirichlet(kovasznay_exact), edges)]


PROBLEMS = {
    "poisson": helmholtz(1, 0),
    "helmholtz": helmholtz(4, 1),
    "burgers": Problem(burgers_terms, burgers_exact),
    "heat": Problem(heat_terms, heat_exact),
    "kovasznay": Problem(kovasznay_terms, kovasznay_exact, 3),
}
BOUNDARY_FORMS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "poisson": lambda x, y, free: (1 - x**2) * (1 - y**2) * free,
    "helmholtz": lambda x, y, free: (1 - x**2) * (1 - y**2) * free,
    "burgers": lambda x, y, free: (1 - x**2) * (1 + y) * free - torch.sin(PI * x),
}


@functools.cache
def _truth(problem: Problem) -> tuple[Tensor, Tensor]:
    axes = (torch.linspace(-1, 1, count, dtype=torch.float64) for count in (256, 50))
    points = torch.cartesian_prod(*axes)
    return points, problem.exact(points)


@torch.no_grad()
def relative_error(problem: Problem, model: nn.Module) -> float:
    """The unknown constant's relative error if there is one, else the solution's, in L2."""
    if hasattr(model, "diffusivity"):
        return abs(float(model.get_parameter("diffusivity")) / DIFFUSIVITY - 1)
    points, exact = _truth(problem)
    return float((model(points) - exact).norm() / exact.norm())
