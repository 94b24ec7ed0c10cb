"""Hugging Face models that were saved with KAN layers in them."""

import functools
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from kan_kernels.data.archive import FilePath
from kan_kernels.interop.rebuilding import NeedsCode, rebuild_layer
from kan_kernels.layers.huggingface import drop_guard, stand_in
from kan_kernels.layers.state import RECORD_KEY, StatefulModule

# The options of transformers' `from_pretrained` that say where the files are.
_FILE_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")

Checkpoint = Mapping[str, Callable[[], Tensor]]  # each key, and a function that reads its tensor


def from_pretrained(
    model_class: Any,
    path: FilePath,
    *,
    prepare: Callable[[Any], object] | None = None,
    **options: Any,
) -> Any:
    """Load a Hugging Face model whose linear layers or convolutions were replaced by KAN layers.

    The layers' places, sizes and options are read from the safetensors files, sharded or not.

    Args:
        model_class: a transformers class, such as `GPT2LMHeadModel` or `AutoModel`.
        path: the folder that `save_pretrained` or the `Trainer` wrote, or its name on the Hub.
        prepare: puts into the model, before their weights are loaded, the modules that the files
            cannot describe. That is any but the spline, basis and convolution layers, and those
            too if they use a basis or an activation of your own.
        options: for `model_class.from_pretrained`, such as `dtype` or `revision`.

    Returns:
        The model, in evaluation mode.

    Example:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_embd=8, n_head=2, n_layer=1))
        >>> kk.replace_linear(model, "*.mlp.c_fc", grid_size=8).save_pretrained("tuned")
        >>> kk.interop.from_pretrained(GPT2Model, "tuned").h[0].mlp.c_fc.grid_size
        8
    """
    allow_mismatch = options.pop("ignore_mismatched_sizes", False)
    wants_report = options.pop("output_loading_info", False)
    with _without_load_report():
        model, report = model_class.from_pretrained(
            path, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise ValueError("a model with KAN layers loads onto one device, but device_map has more")
    resized = {key for key, *_ in report["mismatched_keys"]}
    unset = set(report["missing_keys"]) | resized
    plain, plain_keys = set(model.modules()), set(model.state_dict())

    with ExitStack() as files:
        checkpoint = _open_checkpoint(model, path, options, files)
        if prepare is not None:
            prepare(model)
        restored = dict(_new_modules(model, plain))
        for name, module in restored.items():
            _load(name, module, _read_below(checkpoint, name))
        for name in _places_to_rebuild(model, checkpoint):
            if _restore(model, name, _read_below(checkpoint, name), unset):
                restored[name] = model.get_submodule(name)

    def is_left(key: str) -> bool:
        return not any(key.startswith(f"{name}.") for name in restored)

    mismatched = [entry for entry in report["mismatched_keys"] if is_left(entry[0])]
    if mismatched and not allow_mismatch:
        raise RuntimeError(
            f"the sizes of {sorted(key for key, *_ in mismatched)} in {path} do not fit this "
            f"{type(model).__name__}; ignore_mismatched_sizes=True starts them afresh"
        )
    if fresh := sorted(filter(is_left, unset & plain_keys & model.state_dict().keys())):
        warnings.warn(f"{path} has no weights that fit {fresh}, so they are random", stacklevel=2)
    model.eval()
    if not wants_report:
        return model
    left = {key: set(filter(is_left, report[key])) for key in ("missing_keys", "unexpected_keys")}
    return model, {**report, **left, "mismatched_keys": set(mismatched)}


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would list every KAN layer as lost, just before it is restored."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def _open_checkpoint(
    model: Any, path: FilePath, options: Mapping[str, Any], files: ExitStack
) -> Checkpoint:
    """The saved tensors under the model's names, which many models change when they save."""
    from safetensors import safe_open
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    changes = get_model_conversion_mapping(model, options.get("key_mapping"))
    renamings = [change for change in changes if isinstance(change, WeightRenaming)]
    opened = [files.enter_context(safe_open(name, "pt")) for name in _weight_files(path, options)]
    owners = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
    places = {name for name, _ in model.named_modules(remove_duplicate=False)}
    checkpoint = {}
    for key in sorted(owners):
        name = _with_model_prefix(model, key)
        if name.rpartition(".")[0] not in places:
            name = _with_model_prefix(model, rename_source_key(key, renamings, [])[0])
        checkpoint[name] = functools.partial(owners[key].get_tensor, key)
    return checkpoint


def _weight_files(path: FilePath, options: Mapping[str, Any]) -> list[str]:
    from transformers.utils import cached_file

    def find(name: str) -> str:
        place = {key: options[key] for key in _FILE_OPTIONS if key in options}
        return str(cached_file(path, name, **place))

    variant = f"{options['variant']}." if options.get("variant") else ""
    try:
        return [find(f"model.{variant}safetensors")]
    except OSError:
        index = json.loads(Path(find(f"model.safetensors.index.{variant}json")).read_text())
        return [find(name) for name in sorted(set(index["weight_map"].values()))]


def _with_model_prefix(model: Any, key: str) -> str:
    """A model with a head can load a bare model's checkpoint, and the other way round."""
    prefix, first = f"{model.base_model_prefix}.", key.partition(".")[0]
    if first in dict(model.named_children()):
        return key
    if model.base_model is model:
        return key.removeprefix(prefix)
    return prefix + key if first in dict(model.base_model.named_children()) else key


def _read_below(checkpoint: Checkpoint, name: str) -> dict[str, Tensor]:
    below = (key for key in checkpoint if key.startswith(f"{name}."))
    return {key.removeprefix(f"{name}."): checkpoint[key]() for key in below}


def _new_modules(parent: nn.Module, old: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that are not among the `old` ones, with their dotted names."""
    for name, child in parent.named_children():
        if child in old:
            yield from ((f"{name}.{inner}", new) for inner, new in _new_modules(child, old))
        else:
            yield name, child


def _places_to_rebuild(model: nn.Module, checkpoint: Checkpoint) -> list[str]:
    """Where only the checkpoint has one of our layers, unless in a head that the model lacks."""
    modules = dict(model.named_modules(remove_duplicate=False))
    ours = (key for key in checkpoint if key.endswith((f".{RECORD_KEY}", ".spline_scale")))
    names = dict.fromkeys(key.rpartition(".")[0] for key in ours)
    return [
        name
        for name in names
        if name.partition(".")[0] in modules and not isinstance(modules.get(name), StatefulModule)
    ]


def _restore(model: nn.Module, name: str, tensors: dict[str, Tensor], unset: set[str]) -> bool:
    """Put the saved layer in its place, unless the model now has other sizes there."""
    old = dict(model.named_modules(remove_duplicate=False)).get(name)
    bias = getattr(old, "bias", None)
    if bias is not None and f"{name}.bias" not in unset:  # it may be saved joined to another
        tensors["bias"] = bias
    try:
        layer = rebuild_layer(old, tensors)
    except NeedsCode as error:
        raise ValueError(
            f"the saved layer {name} cannot be rebuilt, as {error}. Pass prepare=, a function that "
            "puts the same module into the model"
        ) from None
    if layer is None:
        unset.add(f"{name}.weight")
        return False
    stand_in(layer, guard=True)
    _load(name, layer, tensors)
    model.set_submodule(name, layer)
    return True


def _load(name: str, module: nn.Module, tensors: dict[str, Tensor]) -> None:
    drop_guard(module, tensors, "")
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        raise RuntimeError(f"the checkpoint does not fit {name}: {error}") from None
