import torch

import kan_kernels as kk


def slope(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def line(low, high):
    return lambda count: low + (high - low) * torch.rand(count, 1)


def oscillator(points=None):
    """u'' + 4u = 0 on (0, 2) with u(0) = 0 and u'(0) = 2, which sin(2t) solves."""

    def equation(model, t):
        u = model(t)
        return slope(slope(u, t), t) + 4 * u

    def start(model, t):
        u = model(t)
        return torch.cat([u, slope(u, t) - 2], 1)

    return [(equation, line(0, 2) if points is None else points), (start, torch.zeros(1, 1))]


def solved(model, terms, **options):
    return kk.solve(model, terms, progress=False, **options)


@torch.no_grad()
def worst_error(model, exact, low=0, high=2):
    x = torch.linspace(low, high, 301, dtype=next(model.parameters()).dtype)[:, None]
    return float((model(x) - exact(x)).abs().max())
