"""Tell two concentric circles apart with a residual MRBFN."""

from sklearn.datasets import make_circles

import kan_kernels as kk

x, y = make_circles(600, noise=0.08, factor=0.5, random_state=0)

model = kk.MRBFN([2, 8, 8, 2], connections="residual", seed=0)
model.fit(x[:400], y[:400], steps=5)

accuracy = (model(x[400:]).argmax(1).numpy() == y[400:]).mean()
print(f"held-out accuracy {accuracy:.3f}")
assert accuracy > 0.97
