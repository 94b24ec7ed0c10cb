"""A network small enough to read, which mimics a large one."""

from collections.abc import Sequence

import numpy as np
import torch

from kan_kernels.estimators.columns import Array
from kan_kernels.models.kan import KAN

# Waves, poles and high powers would fit a little better, and go wild just beyond the data.
PLAIN_FUNCTIONS = ("0", "x", "x^2", "log", "abs", "tanh")
_GRID = 3  # a finer spline would have detail that no one function can follow
_SPARSITY = 0.003  # it removes idle edges; the last fit, without it, undoes its bias
_SIMPLICITY = 0.85  # a little above `auto_symbolic`'s own, since measured data follows no exact law
_RESTARTS, _STEPS = 2, 30  # the formula's own error hides what more would gain


@torch.inference_mode(False)
def distilled(
    x: Array, outputs: Array, inputs: list[int], hidden: Sequence[int], lib: Sequence[str]
) -> KAN:
    """A sparse KAN with symbolic edges that gives `(rows, outputs)` from these inputs of x."""
    if not np.ptp(outputs, axis=0).any():
        raise ValueError("the model predicts the same for all these rows, so it has no formula")
    width = [x.shape[1], *hidden, outputs.shape[1]]
    model = KAN(width, _GRID, seed=0, device="cpu", dtype=torch.float64)
    model = model.prune_input(active_inputs=inputs, verbose=False)
    model.fit(x, outputs, lamb=_SPARSITY, steps=_STEPS, restarts=_RESTARTS, progress=False)
    model = model.prune(verbose=False)
    model.auto_symbolic(lib=lib, weight_simple=_SIMPLICITY, verbose=0)
    model.fit(x, outputs, steps=_STEPS, progress=False)
    return model
