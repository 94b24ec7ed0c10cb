"""Turn a model's `nn.Linear` layers into KAN layers that start as the same function."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from kan_kernels.compat import has_own_hooks
from kan_kernels.layers.base import NoWeight
from kan_kernels.layers.kan import FusedKANLayer

Model = TypeVar("Model", bound=nn.Module)

# These compute with their Linear's weight and never call it.
_WEIGHT_READERS = ("MultiheadAttention", "LinearCrossEntropyLoss")


def replace_linear(
    model: Model,
    where: str | Sequence[str] | Callable[[str, nn.Linear], bool] | None = None,
    **options: Any,
) -> Model:
    """Replace `nn.Linear` layers in place with `FusedKANLayer.from_linear(linear, **options)`.

    `where` selects them: a pattern for the dotted name such as `"*.mlp.*"`, a list of those, or a
    function of the name and the layer. A selected layer whose behaviour could not be kept stays as
    it is, and a warning says why. Build the optimiser afterwards. Returns `model`.
    """
    if isinstance(model, nn.Linear):
        raise TypeError("model is itself an nn.Linear: use FusedKANLayer.from_linear")
    names: dict[nn.Linear, list[str]] = defaultdict(list)  # one layer may stand in several places
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear):
            names[module].append(name)
    owners: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            owners[parameter].append(name)

    selected = [
        linear for linear in names if any(_selects(where, name, linear) for name in names[linear])
    ]
    if where is not None and not selected:
        raise ValueError(f"where={where!r} selects no nn.Linear of the model")
    layers, kept = {}, []
    for linear in selected:  # build them all first, so that an error changes nothing
        parents = [model.get_submodule(name.rpartition(".")[0]) for name in names[linear]]
        if any(kind.__name__ in _WEIGHT_READERS for each in parents for kind in type(each).mro()):
            if where is not None:
                kept.append(f"{names[linear][0]} (its parent never calls it)")
            continue
        reason = _reason_to_keep(linear, owners)
        if reason:
            kept.append(f"{names[linear][0]} ({reason})")
        else:
            layers[linear] = FusedKANLayer.from_linear(linear, **options)
    if kept:
        warnings.warn(f"replace_linear kept {', '.join(kept)}", stacklevel=2)

    for linear, layer in layers.items():
        vars(layer)["weight"] = NoWeight(layer)
        for name in names[linear]:
            model.set_submodule(name, layer)
    return model


def _selects(where: Any, name: str, linear: nn.Linear) -> bool:
    if where is None:
        return True
    if callable(where):
        return bool(where(name, linear))
    patterns = [where] if isinstance(where, str) else where
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _reason_to_keep(linear: nn.Linear, owners: dict[nn.Parameter, list[str]]) -> str | None:
    if type(linear) is not nn.Linear:
        return f"{type(linear).__name__} is a subclass, which may compute something else"
    if has_own_hooks(linear):
        return "it has forward hooks or backward hooks"
    for parameter in linear.parameters():
        if len(owners[parameter]) > 1:
            return f"{' and '.join(owners[parameter])} have tied weights"
    return None
