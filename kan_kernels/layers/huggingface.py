"""What a layer needs in order to stand in a Hugging Face model. It never imports transformers."""

import sys

import torch
from torch import Tensor, nn

from kan_kernels.layers.base import NoWeight
from kan_kernels.layers.state import RECORD_KEY, StatefulModule


def conv1d_classes() -> list[type[nn.Module]]:
    """GPT-2's `Conv1D`, a transposed linear layer. No model holds one until it is imported."""
    module = sys.modules.get("transformers.pytorch_utils")
    return [] if module is None else [module.Conv1D]


def as_linear(conv1d: nn.Module) -> nn.Linear:
    """An `nn.Linear` on the memory of a `Conv1D`."""
    weight = conv1d.get_parameter("weight")
    linear = nn.Linear(weight.shape[0], weight.shape[1], device="meta")
    linear.weight = nn.Parameter(weight.detach().T, weight.requires_grad)
    linear.bias = conv1d.get_parameter("bias")
    return linear.train(conv1d.training)


def is_from_transformers(model: nn.Module) -> bool:
    """Whether this is one of transformers' models, or a part of one, or holds one."""
    kinds = {kind for module in model.modules() for kind in type(module).mro()}
    return any(kind.__module__.startswith("transformers.") for kind in kinds)


def stand_in(layer: nn.Module, guard: bool) -> None:
    """Prepare a layer to take the place of one that had a `.weight`.

    transformers fills a weight that a checkpoint lacks with random numbers, but it raises for one
    of the wrong shape. With `guard`, the layer's state dict holds such a weight.
    """
    vars(layer)["weight"] = NoWeight(layer)
    if guard:
        layer.register_state_dict_post_hook(_add_guard)
        layer.register_load_state_dict_pre_hook(drop_guard)


def _add_guard(layer: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    # transformers builds on the meta device, and would try to load every key that it finds there.
    # A layer's own state dict, which has no prefix, is for other layers of its kind.
    if next(layer.parameters()).is_meta or not prefix:
        return
    # It may also join several layers' weights by their rows, so the number of those is right.
    rows, inputs = getattr(layer, "out_features", 1), getattr(layer, "in_features", 0)
    state[f"{prefix}weight"] = torch.zeros(rows, 2 if inputs == 1 else 1, device="cpu")


def drop_guard(layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Take that weight out of a state dict, in place."""
    # With no other key, this is a plain layer's state, to which the load has added a record.
    plain = {prefix + name for name in ("weight", "bias", RECORD_KEY)}
    is_guard = any(key.startswith(prefix) for key in state.keys() - plain)
    if is_guard and not isinstance(getattr(layer, "weight", None), Tensor):
        state.pop(f"{prefix}weight", None)


def _guard_swap(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Guard what is put by hand in a plain layer's place, as `replace_linear` guards its layers."""
    # This runs for every module of the process, half-built ones too, so it reads no attribute of
    # theirs, and leaves at once unless the child holds one of our layers.
    if child is None or "transformers" not in sys.modules:
        return
    if not any(isinstance(each, StatefulModule) for each in child.modules()):
        return
    replaced = next((old for key, old in parent.named_children() if key == name), None)
    if not isinstance(replaced, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *conv1d_classes())):
        return
    if not hasattr(child, "weight") and is_from_transformers(parent):
        stand_in(child, guard=True)


nn.modules.module.register_module_module_registration_hook(_guard_swap)
