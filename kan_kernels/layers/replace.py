"""Turn a model's linear layers or convolutions into KAN layers that start as the same function."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from kan_kernels.compat import has_own_hooks
from kan_kernels.layers.conv import FusedKANConv1d, FusedKANConv2d, FusedKANConv3d
from kan_kernels.layers.huggingface import as_linear, conv1d_classes, is_from_transformers, stand_in
from kan_kernels.layers.kan import FusedKANLayer

Model = TypeVar("Model", bound=nn.Module)
Where = str | Sequence[str] | Callable[[str, Any], bool] | None

Converters = dict[type[nn.Module], Callable[..., nn.Module]]  # by the class that they replace

_CONVOLUTIONS = (FusedKANConv1d, FusedKANConv2d, FusedKANConv3d)

# These compute with their Linear's weight and never call it.
_WEIGHT_READERS = ("MultiheadAttention", "LinearCrossEntropyLoss")


def replace_linear(model: Model, where: Where = None, **options: Any) -> Model:
    """Replace `nn.Linear` layers in place with `FusedKANLayer.from_linear(linear, **options)`.

    GPT-2's `Conv1D` counts as a linear layer too. A selected layer whose behaviour could not be
    kept stays as it is, and a warning says why. Build the optimiser afterwards.

    Args:
        model: any module. It is also what is returned.
        where: a pattern for the dotted name such as `"*.mlp.*"`, a list of those, or a function of
            the name and the layer. The default is all of them.
        options: `FusedKANLayer`'s, such as `grid_size` and `grid_range`.

    Example:
        >>> kk.replace_linear(nn.Sequential(nn.Linear(3, 4)), grid_size=8)[0].grid_size
        8
    """
    if isinstance(model, nn.Linear):
        raise TypeError("model is itself an nn.Linear: use FusedKANLayer.from_linear")
    kinds: Converters = {nn.Linear: FusedKANLayer.from_linear}
    kinds |= dict.fromkeys(conv1d_classes(), _from_conv1d)
    _replace("replace_linear", model, where, kinds, options)
    return model


def replace_conv(model: Model, where: Where = None, **options: Any) -> Model:
    """Replace a model's convolutions in place with KAN ones that start as the same function.

    A selected layer whose behaviour could not be kept stays as it is, and a warning says why.
    Transposed convolutions always stay. Build the optimiser afterwards.

    Args:
        model: any module. It is also what is returned.
        where: selects among its `nn.Conv1d`, `nn.Conv2d` and `nn.Conv3d` layers: a pattern for the
            dotted name such as `"layer4.*"`, a list of those, or a function of the name and the
            layer. The default is all of them.
        options: for `FusedKANConv2d.from_conv`. Each new layer gets its own copy of a `basis`.

    Example:
        >>> kk.replace_conv(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3)), grid_size=8)[0].grid_size
        8
    """
    kinds: Converters = {each.torch_class: each.from_conv for each in _CONVOLUTIONS}
    if isinstance(model, tuple(kinds)):
        raise TypeError("model is itself a convolution: use FusedKANConv2d.from_conv, or 1d or 3d")
    _replace("replace_conv", model, where, kinds, options)
    return model


def _from_conv1d(conv1d: nn.Module, **options: Any) -> FusedKANLayer:
    return FusedKANLayer.from_linear(as_linear(conv1d), **options)


def _replace(
    caller: str,
    model: nn.Module,
    where: Where,
    kinds: Converters,
    options: dict[str, Any],
) -> None:
    names: dict[nn.Module, list[str]] = defaultdict(list)  # one layer may stand in several places
    for name, module in model.named_modules(remove_duplicate=False):
        if issubclass(type(module), tuple(kinds)):
            names[module].append(name)
    owners: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            owners[parameter].append(name)

    selected = [old for old in names if any(_selects(where, name, old) for name in names[old])]
    if where is not None and not selected:
        wanted = " or ".join(f"nn.{kind.__name__}" for kind in kinds if kind in vars(nn).values())
        raise ValueError(f"where={where!r} selects no {wanted} of the model")
    layers, kept = {}, []
    for old in selected:  # build them all first, so that an error changes nothing
        parents = [model.get_submodule(name.rpartition(".")[0]) for name in names[old]]
        if any(kind.__name__ in _WEIGHT_READERS for each in parents for kind in type(each).mro()):
            if where is not None:
                kept.append(f"{names[old][0]} (its parent never calls it)")
        elif type(old) not in kinds:
            reason = f"{type(old).__name__} is a subclass, which may compute something else"
            kept.append(f"{names[old][0]} ({reason})")
        elif obstacle := _reason_to_keep(old, owners):
            kept.append(f"{names[old][0]} ({obstacle})")
        else:
            own = {"basis": copy.deepcopy(options["basis"])} if "basis" in options else {}
            layers[old] = kinds[type(old)](old, **options | own)
    if kept:
        warnings.warn(f"{caller} kept {', '.join(kept)}", stacklevel=3)

    guard = is_from_transformers(model)
    for old, layer in layers.items():
        stand_in(layer, guard)
        for name in names[old]:
            model.set_submodule(name, layer)


def _selects(where: Where, name: str, layer: nn.Module) -> bool:
    if where is None:
        return True
    if callable(where):
        return bool(where(name, layer))
    patterns = [where] if isinstance(where, str) else where
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _reason_to_keep(layer: nn.Module, owners: dict[nn.Parameter, list[str]]) -> str | None:
    if has_own_hooks(layer):
        return "it has forward hooks or backward hooks"
    for parameter in layer.parameters():
        if len(owners[parameter]) > 1:
            return f"{' and '.join(owners[parameter])} have tied weights"
    return None
