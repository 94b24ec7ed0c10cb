"""From -Δu = 2π² sin(πx) sin(πy) on [-1, 1]², with u = 0 on the boundary, to u as a formula."""

import math

import matplotlib.pyplot as plt
import sympy
import torch

import kan_kernels as kk

TOLERANCE = 1e-5

torch.manual_seed(0)


def gradient(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def equation(model, points):
    u_x, u_y = gradient(model(points), points).unbind(1)
    laplacian = gradient(u_x, points)[:, 0] + gradient(u_y, points)[:, 1]
    return laplacian + 2 * math.pi**2 * torch.sin(math.pi * points).prod(1)


def boundary(model, points):
    return model(points)


def inside(count):
    return 2 * torch.rand(count, 2) - 1


def edge(count):
    points = inside(count)
    return points / points.abs().amax(1, keepdim=True)


model = kk.KAN([2, 5, 1], k=5, seed=0).double()
kk.solve(model, [(equation, inside), (boundary, edge)], tolerance=TOLERANCE)

axis = torch.linspace(-1, 1, 101, dtype=torch.float64)
grid = torch.cartesian_prod(axis, axis)
error = model.predict(grid)[:, 0] - torch.sin(math.pi * grid).prod(1).numpy()
largest = abs(error).max()
print(f"largest error: {largest:.1e}")
assert largest < TOLERANCE

figure, axes = plt.subplots(layout="constrained")
image = axes.pcolormesh(axis.numpy(), axis.numpy(), error.reshape(101, 101).T, cmap="RdBu_r")
image.set_clim(-largest, largest)
axes.set(xlabel="x", ylabel="y", title="Error of the solution", aspect="equal")
figure.colorbar(image)
figure.savefig("poisson_error.png", dpi=150)

# Without error bars, the search would try to explain the solution's own small error too.
points = inside(500).double()
found = kk.discover(points, model.predict(points)[:, 0], sigma=[TOLERANCE] * len(points), seed=0)
x, y = sympy.symbols("x y")
formula = found.formula.subs(dict(zip(found.variables, (x, y), strict=True)))
print(f"u = {formula}")
assert sympy.simplify(formula - sympy.sin(sympy.pi * x) * sympy.sin(sympy.pi * y)) == 0
