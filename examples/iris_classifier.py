"""Classify the irises from their unscaled measurements, then prune the network."""

from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split

import kan_kernels as kk

iris = load_iris(as_frame=True)
x, x_test, y, y_test = train_test_split(
    iris.data, iris.target, test_size=0.2, random_state=0, stratify=iris.target
)

model = kk.KAN([4, 9, 3], seed=0)
model.fit(x, y, lamb=0.01)  # integer labels and several outputs mean cross-entropy
pruned = model.prune()
pruned.plot(out_vars=iris.target_names).savefig("network.png")
pruned.plot_importance().savefig("features.png")

for each in (model, pruned):
    right = (each(x_test).argmax(1).numpy() == y_test).sum()
    print(f"{each.width_in}: {right} of {len(y_test)} right")
    assert right >= 28
