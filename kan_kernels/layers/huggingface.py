"""What a layer needs in order to stand in a Hugging Face model. It never imports transformers."""

import sys

import torch
from torch import Tensor, nn

from kan_kernels.layers.base import NoWeight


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
    if next(layer.parameters()).is_meta:
        return
    # It may also join several layers' weights by their rows, so the number of those is right.
    rows, inputs = getattr(layer, "out_features", 1), getattr(layer, "in_features", 0)
    state[f"{prefix}weight"] = torch.zeros(rows, 2 if inputs == 1 else 1, device="cpu")


def drop_guard(layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Take that weight out of a state dict, in place."""
    if f"{prefix}coefficients" in state:  # without them it is a real weight, and so unexpected
        state.pop(f"{prefix}weight", None)
