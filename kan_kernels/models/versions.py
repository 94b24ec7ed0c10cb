"""The copies that `KAN(auto_save=True)` keeps in memory, so that a step can be undone."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from kan_kernels.layers.stack import KANStack, Stack

Method = TypeVar("Method", bound=Callable[..., Any])


class Version(NamedTuple):
    """Written "0.3" for the third step. Going on from an earlier version starts a new branch."""

    branch: int
    step: int

    def __str__(self) -> str:
        return f"{self.branch}.{self.step}"


class Entry(NamedTuple):
    model: KANStack
    origin: str  # the version before it, and the method that led from there


class Versions(NamedTuple):
    """A model's own version, and the log that it shares with its copies."""

    current: Version
    log: dict[Version, Entry]

    def __deepcopy__(self, memo: dict[int, object]) -> "Versions":
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a pickle holds one model, as a file does


def keeps_versions(stack: KANStack) -> bool:
    """Whether `rewind` works. A model that was loaded or unpickled keeps none until this is set."""
    return _versions_of(stack) is not None


def keep_versions(stack: KANStack, wanted: bool) -> None:
    if not wanted:
        vars(stack).pop("_versions", None)
    elif not keeps_versions(stack):
        _keep(stack, Versions(Version(0, 0), {}), "new")


def versioned(method: Method) -> Method:
    """Make a method keep the model that it changes or returns, if that model has a log."""

    @functools.wraps(method)
    def keeping(stack: KANStack, *arguments: Any, **options: Any) -> Any:
        result = method(stack, *arguments, **options)
        if (versions := _versions_of(stack)) is not None:
            current, log = versions
            after = current._replace(step=current.step + 1)
            if after in log:
                after = after._replace(branch=max(log).branch + 1)
            changed = result if isinstance(result, KANStack) else stack
            _keep(changed, Versions(after, log), f"{current} -> {method.__name__}")
        return result

    return cast(Method, keeping)


def rewind(stack: Stack, model_id: str) -> Stack:
    """A copy of the model as it was at an earlier version. It needs `auto_save=True`.

    Args:
        model_id: a key of `history()`. The new model is "0.0".

    Example:
        >>> model = kk.KAN([2, 1], auto_save=True)
        >>> model.remove_edge(0, 1, 0)
        >>> model.edge_count, model.rewind("0.0").edge_count
        (1, 2)
    """
    entries = {str(version): entry for version, entry in _log_of(stack).items()}
    if model_id not in entries:
        raise ValueError(f"there is no version {model_id!r}, only {list(entries)}")
    return cast(Stack, copy.deepcopy(entries[model_id].model))


def history(stack: KANStack) -> dict[str, str]:
    """The versions that `rewind` can go back to, each with the step that made it.

    Example:
        >>> kk.KAN([2, 1], auto_save=True).refine(6).history()
        {'0.0': 'new', '0.1': '0.0 -> refine'}
    """
    return {str(version): entry.origin for version, entry in _log_of(stack).items()}


def _versions_of(stack: KANStack) -> Versions | None:
    return vars(stack).get("_versions")


def _log_of(stack: KANStack) -> dict[Version, Entry]:
    if (versions := _versions_of(stack)) is None:
        raise ValueError(
            "this model keeps no versions: make it with auto_save=True, or keep a model.copy()"
        )
    return versions.log


def _keep(stack: KANStack, versions: Versions, origin: str) -> None:
    vars(stack)["_versions"] = versions
    versions.log[versions.current] = Entry(copy.deepcopy(stack), origin)
