"""Solve -Δu = 2π² sin(πx) sin(πy) on [-1, 1]², with u = 0 on the boundary, without any data."""

import math

import torch
from torch import nn

import kan_kernels as kk

torch.manual_seed(0)
network = nn.Sequential(
    kk.FusedKANLayer(2, 8, spline_order=4), kk.FusedKANLayer(8, 1, spline_order=4)
).double()


def solution(points):
    """The factor is zero on the boundary, so the condition there holds exactly."""
    return network(points)[:, 0] * (1 - points.square()).prod(1)


def exact(points):
    return torch.sin(math.pi * points).prod(1)


def laplacian(function, points):
    points = points.detach().requires_grad_()
    (slope,) = torch.autograd.grad(function(points).sum(), points, create_graph=True)
    return sum(
        torch.autograd.grad(slope[:, axis].sum(), points, create_graph=True)[0][:, axis]
        for axis in range(2)
    )


inside = 2 * torch.rand(1000, 2, dtype=torch.float64) - 1
source = 2 * math.pi**2 * exact(inside)
optimiser = torch.optim.LBFGS(
    network.parameters(), max_iter=300, history_size=50, line_search_fn="strong_wolfe"
)


def closure():
    optimiser.zero_grad()
    loss = (laplacian(solution, inside) + source).square().mean()
    loss.backward()
    return loss.detach()


optimiser.step(closure)

fresh = 2 * torch.rand(5000, 2, dtype=torch.float64) - 1
with torch.no_grad():
    error = (solution(fresh) - exact(fresh)).norm() / exact(fresh).norm()
print(f"relative error: {error:.1e}")
assert error < 1e-2
