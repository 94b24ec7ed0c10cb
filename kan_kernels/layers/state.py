"""What a module's `state_dict` holds beside its weights, and the checks before one is loaded."""

import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from kan_kernels.compat import ConvertedModule

# The key under which torch stores what `get_extra_state` returns.
RECORD_KEY = "_extra_state"

Facts = dict[str, Any]  # anything that JSON can hold
Tensors = Mapping[str, Tensor]  # a state dict's entries, named relative to one module

# Spaces pad a record to a multiple of this many bytes. Its shape then rarely changes, which suits
# tools that copy one state dict into another, such as `torch.distributed.checkpoint`.
_RECORD_BLOCK = 512
_PROBES = (-2.3, -0.6, 0.3, 0.8, 1.9)  # where two functions must agree to count as the same


class GridModule(ConvertedModule):
    """Keeps its buffers in at least float32: half precision would spoil grids and units."""

    def buffer_dtypes(self, buffers: dict[str, Tensor], dtype: torch.dtype) -> list[torch.dtype]:
        return [torch.promote_types(dtype, torch.float32)] * len(buffers)


class StatefulModule(GridModule):
    """A module whose `state_dict` holds everything that defines its function, as tensors.

    Beside parameters and buffers there is one record, the bytes of a JSON object, with two parts:

    - `options` names the attributes that the constructor sets, and that change the function but no
      tensor's shape. Loading a state with other options raises, as a wrong shape does.
    - `facts()` is what the module has learned that is no tensor. Loading restores it.

    A load checks the module and all its descendants before it changes any of them.
    """

    options: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        super().__init__()
        self._watch_loads()

    def facts(self) -> Facts:
        return {}

    def infer_facts(self, tensors: Tensors) -> Facts:
        """The facts for a state that has no record, as none of version 0.1.0 has."""
        return self.facts()

    def check_facts(self, facts: Facts, tensors: Tensors) -> None:
        """Raise ValueError if `restore` could not use these."""

    def check_buffer(self, name: str, value: Tensor) -> None:
        """Raise ValueError if a loaded buffer of the right shape cannot be used."""

    def restore(self, facts: Facts, tensors: Tensors) -> None:
        """Take on these facts, and make room for the tensors that torch copies in afterwards."""

    def upgrade_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Drop, in place, the entries that only an earlier version had."""

    def upgrade_pickle(self) -> None:
        """Bring up to date the attributes of a module that version 0.1.0 pickled."""

    def get_extra_state(self) -> Tensor:
        return self.record(self.facts())

    def set_extra_state(self, state: Tensor) -> None:
        # Some loaders, such as Hugging Face's, call this without `load_state_dict` and its hook.
        self.restore(self._checked_facts({RECORD_KEY: state}, ""), {})

    def record(self, facts: Facts) -> Tensor:
        """The state dict's entry for this module's options and the given facts."""
        text = json.dumps({"options": self._described_options(), "facts": facts})
        text = text.ljust(-(-len(text) // _RECORD_BLOCK) * _RECORD_BLOCK)
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_load_hook" not in state:
            self._watch_loads()
            self.upgrade_pickle()

    def _watch_loads(self) -> None:
        # Pickling the handle too keeps later hooks from taking this one's number.
        self._load_hook = self.register_load_state_dict_pre_hook(_before_load)

    def _described_options(self) -> dict[str, Any]:
        return {name: _describe(getattr(self, name)) for name in self.options}

    def _checked_facts(self, tensors: Tensors, prefix: str) -> Facts:
        if RECORD_KEY not in tensors or tensors[RECORD_KEY].is_meta:
            return self.infer_facts(tensors)
        saved, facts = read_record(tensors[RECORD_KEY], prefix)
        own, kind = self._described_options(), type(self).__name__
        for name in sorted(saved.keys() | own.keys()):
            if not _same(saved.get(name), own.get(name)):
                raise RuntimeError(
                    f"option mismatch for {prefix}{name}: the checkpoint has {saved.get(name)!r}, "
                    f"but this {kind} has {own.get(name)!r}. Build it with the same options, or "
                    f"delete {prefix + RECORD_KEY!r} from the checkpoint to take its weights only"
                )
        if facts.keys() != self.facts().keys():
            raise RuntimeError(f"{prefix}{RECORD_KEY} is not from a {kind}: it holds {list(facts)}")
        self.check_facts(facts, tensors)
        return facts


class ResizableModule(GridModule):
    """A part whose tensors its parent's `restore` resizes, and whose shapes that parent checks."""


def read_record(entry: Tensor, prefix: str = "") -> tuple[dict[str, Any], Facts]:
    """The options and the facts in a state dict's entry."""
    try:
        # Averaging or casting a whole state dict turns the bytes into floats.
        record = json.loads(bytes(round(byte) for byte in entry.tolist()))
        return dict(record["options"]), dict(record["facts"])
    except (ValueError, TypeError, KeyError) as error:
        raise RuntimeError(f"{prefix}{RECORD_KEY} is damaged: {error!r}") from None


def fingerprint(function: Callable[[Tensor], Tensor]) -> list[float]:
    """An element-wise function's values at a few points, with 0 where it is undefined."""
    values = function(torch.tensor(_PROBES, dtype=torch.float64, device="cpu"))
    return values.nan_to_num(0, 0, 0).tolist()


def same_fingerprint(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-6, atol=1e-12)


def _describe(value: object) -> object:
    """An option as JSON can hold it. Code cannot be stored, but it can be recognised."""
    if isinstance(value, nn.Module):
        return repr(value)
    if isinstance(value, tuple | list):
        return [_describe(item) for item in value]
    if not callable(value):
        return value
    try:
        return {"function": fingerprint(value)}
    except (RuntimeError, IndexError):  # it works only on the layer's own shape, dtype or device
        return f"function {getattr(value, '__qualname__', type(value).__name__)}"


def _same(saved: object, own: object) -> bool:
    if isinstance(saved, dict) and isinstance(own, dict) and "function" in saved.keys() & own:
        return same_fingerprint(saved["function"], own["function"])
    return saved == own


def _before_load(module: StatefulModule, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    # torch copies whichever tensors fit, which would pair one grid with another's weights.
    module.upgrade_state(state, prefix)
    for path, part in module.named_modules():
        inner = f"{prefix}{path}." if path else prefix
        tensors = _below(state, inner)
        if not isinstance(part, ResizableModule):
            _check_tensors(part, tensors, inner)
        if isinstance(part, StatefulModule):
            part._checked_facts(tensors, inner)
    tensors = _below(state, prefix)
    module.restore(module._checked_facts(tensors, prefix), tensors)
    state[prefix + RECORD_KEY] = module.get_extra_state()


def _below(state: Tensors, prefix: str) -> Tensors:
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def _check_tensors(module: nn.Module, tensors: Tensors, prefix: str) -> None:
    buffers = dict(module.named_buffers(recurse=False))
    for name, own in (*buffers.items(), *module.named_parameters(recurse=False)):
        value = tensors.get(name)
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(own):
            continue
        if value.shape != own.shape:
            raise RuntimeError(
                f"size mismatch for {prefix}{name}: the checkpoint has shape {tuple(value.shape)}, "
                f"but {type(module).__name__}({module.extra_repr()}) has {tuple(own.shape)}"
            )
        if isinstance(module, StatefulModule) and name in buffers and not value.is_meta:
            module.check_buffer(prefix + name, value.to(own.dtype))
