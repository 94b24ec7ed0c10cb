"""What every whole network knows about its data, and how it reads new rows."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kan_kernels.data.datasets import read_inputs
from kan_kernels.data.tables import Table, as_tensor
from kan_kernels.functional.arguments import check_width
from kan_kernels.layers.state import Facts, StatefulModule, Tensors

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_FACTS = ("feature_names", "target_names", "fit_count", "is_fitted")
_ROWS_AT_ONCE = 1 << 12  # bounds the memory that `predict` needs for hidden values


class Model(StatefulModule):
    """A network that `fit` can train. All but `seed` travel in its `state_dict`.

    Attributes:
        feature_names: the columns of the data frame that it was fitted to, or None.
        target_names: the names of the labels' frame or series, or None.
        seed: fixes the starting weights and, with `fit_count`, every fit.
        fit_count: how many times `fit` has trained it.
        is_fitted: whether its units and weights are settled. Until then, `fit` may replace them.
    """

    in_features: int
    feature_names: list[str] | None = None
    target_names: list[str] | None = None
    seed: int = 0
    fit_count: int = 0
    is_fitted: bool = False

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def read(self, x: Table) -> Tensor:
        """`(..., in)` inputs as floating-point numbers, with a frame's columns in fitted order."""
        if not isinstance(x, Tensor):
            x = as_tensor("x", x, self.feature_names).to(self.device)
        if not x.is_floating_point():
            x = as_tensor("x", x).double()  # float32 would round large integers
        check_width(x, self.in_features)
        return x

    @torch.no_grad()
    def predict(self, x: Table) -> "NDArray[np.floating]":
        """The outputs as a NumPy array, computed without gradients and a few rows at a time.

        Args:
            x: `(rows, in)` finite numbers, as a tensor on any device, an array, a list or a data
                frame. A model of one input also takes `(rows,)`.

        Returns:
            `(rows, out)`. A classifier's outputs are logits, so `argmax(1)` gives the classes.

        Example:
            >>> kk.KAN([2, 1]).predict([[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]]).shape
            (3, 1)
        """
        rows = read_inputs("x", x, self.in_features, None, self.feature_names, least_rows=0)
        device, dtype = self.device, torch.promote_types(self.dtype, torch.float32)
        parts = [self(part.to(device)).to("cpu", dtype) for part in rows.split(_ROWS_AT_ONCE)]
        return torch.cat(parts).numpy()

    def facts(self) -> Facts:
        return {**super().facts(), **{name: getattr(self, name) for name in _FACTS}}

    def infer_facts(self, tensors: Tensors) -> Facts:
        facts = super().infer_facts(tensors)
        if any(name.endswith("input_scale") and not tensors[name].is_meta for name in tensors):
            facts["is_fitted"] = has_units(tensors)
        return facts

    def check_facts(self, facts: Facts, tensors: Tensors) -> None:
        super().check_facts(facts, tensors)
        names, width = facts["feature_names"], facts.get("in_features", self.in_features)
        if names is not None and len(names) != width:
            raise ValueError(f"the checkpoint names {len(names)} columns, but x has {width}")

    def restore(self, facts: Facts, tensors: Tensors) -> None:
        super().restore(facts, tensors)
        for name in _FACTS:
            setattr(self, name, facts[name])


def has_units(tensors: Tensors) -> bool:
    """Whether a state of version 0.1.0 holds any shift or scale that a fit has measured."""
    neutral = {"input_shift": 0, "input_scale": 1, "output_shift": 0, "output_scale": 1}
    kinds = {name: name.rpartition(".")[2] for name in tensors}
    return any((tensors[n] != neutral[kind]).any() for n, kind in kinds.items() if kind in neutral)
