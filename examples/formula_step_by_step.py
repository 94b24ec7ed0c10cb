"""From points to exp(sin(πx) + y²), one step at a time. `kk.discover` does it in one call."""

import sympy
import torch

import kan_kernels as kk


def f(x):
    return torch.exp(torch.sin(torch.pi * x[:, 0]) + x[:, 1] ** 2)


data = kk.create_dataset(f, n_var=2, seed=0, dtype=torch.float64)
model = kk.KAN([2, 5, 1], grid=5, seed=0, dtype=torch.float64)
model.plot().savefig("untrained.png")

sparse = model.fit(data, lamb=1e-3)
model.plot(in_vars=["x", "y"], out_vars=["f"]).savefig("sparse.png")

model = model.prune().refine(10)
assert model.width_in == [2, 1, 1]
refined = model.fit(data)

for edge in [(0, 0, 0), (0, 1, 0), (1, 0, 0)]:
    best = model.suggest_symbolic(*edge, topk=3)
    model.fix_symbolic(*edge, best.name)
symbolic = model.fit(data)
model.plot(in_vars=["x", "y"], out_vars=["f"]).savefig("symbolic.png")
kk.plot_history(sparse, refined, symbolic).savefig("history.png")

(formula,), (x, y) = model.symbolic_formula(var=["x", "y"])
print(formula)
assert formula == sympy.exp(sympy.sin(sympy.pi * x) + y**2)
