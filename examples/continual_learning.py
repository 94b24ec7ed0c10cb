"""Learn five peaks one after another without forgetting: a spline changes only where data is."""

import torch

import kan_kernels as kk

centres = torch.linspace(-0.8, 0.8, 5, dtype=torch.float64)


def peaks(x):
    return torch.exp(-300 * (x - centres) ** 2).sum(1, keepdim=True)


# Without the base branch and grid updates, nothing in the model is global.
model = kk.KAN([1, 1], grid=200, seed=0, base_fun="zero", dtype=torch.float64)
everywhere = torch.linspace(-1, 1, 1999, dtype=torch.float64)[:, None]

for centre in centres:
    x = centre + torch.linspace(-0.2, 0.2, 200, dtype=torch.float64)[:, None]
    model.fit(x, peaks(x), update_grid=False, progress=False)
    seen = everywhere[everywhere[:, 0] <= x.max()]
    error = (model(seen) - peaks(seen)).square().mean().sqrt().item()
    print(f"after the peak at {centre:+.1f}: RMSE {error:.1e} on all the peaks so far")

assert error < 5e-6
