"""Models from pykan 0.2.8, live or from its checkpoint files. pykan itself is never imported."""

import os
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from kan_kernels.data.archive import FilePath
from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.library import LIBRARY, SYNONYMS, SymbolicFunction, find_function
from kan_kernels.layers.symbolic import SymbolicEdge
from kan_kernels.models.kan import KAN

_BASE_MODULES = {nn.SiLU: "silu", nn.Identity: "identity"}
_TRAINABLE = {"coefficients": "coef", "spline_scale": "scale_sp", "base_weight": "scale_base"}


def from_pykan(
    model_or_checkpoint_path: nn.Module | FilePath,
    *,
    input_id: Iterable[int] | None = None,
    in_features: int | None = None,
) -> KAN:
    """The same function as a `KAN`, from a pykan model or its checkpoint.

    Args:
        model_or_checkpoint_path: a pykan 0.2.8 model, or the path given to its `saveckpt`.
        input_id: the columns that remain after `prune_input`, which pykan's files do not record.
        in_features: the width of x before `prune_input`, which pykan does not record at all.

    Example:
        >>> import kan  # doctest: +SKIP
        >>> kk.interop.from_pykan(kan.KAN([2, 5, 1], auto_save=False)).width_in  # doctest: +SKIP
        [2, 5, 1]
    """
    source = model_or_checkpoint_path
    if isinstance(source, str | os.PathLike):
        config, state = _read_files(Path(source))
    elif isinstance(source, nn.Module) and hasattr(source, "act_fun"):
        config, state = _read_live(source)
        input_id = cast(Iterable[int], source.input_id) if input_id is None else input_id
    else:
        raise TypeError(
            f"from_pykan takes a pykan model or a checkpoint's path, got {type(source).__name__}"
        )
    try:
        model = _build(config, state)
    except (KeyError, IndexError, TypeError, RuntimeError) as error:
        raise ValueError(f"this is not a whole pykan 0.2.8 model: {error!r}") from error
    if input_id is not None:
        model.input_id = [int(column) for column in input_id]
        model.in_features = in_features or max(model.input_id) + 1
    columns, count = set(model.input_id), model.blocks[0].in_features
    in_range = all(0 <= column < model.in_features for column in columns)
    if len(columns) != count or not in_range or in_features not in (None, model.in_features):
        raise ValueError(f"input_id must list {count} columns below in_features")
    return model


def _read_live(model: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    state = dict(model.state_dict(keep_vars=True))
    config = {name: getattr(model, name) for name in ("width", "mult_arity", "symbolic_enabled")}
    config["base_fun_name"] = _BASE_MODULES.get(type(model.base_fun), model.base_fun_name)
    for level, layer in enumerate(model.symbolic_fun):
        for kind in ("node_scale", "node_bias", "subnode_scale", "subnode_bias"):
            state[f"{kind}_{level}"] = getattr(model, kind)[level]  # expand_depth registers none
        config[f"symbolic.funs_name.{level}"] = [
            [_live_function(*each) for each in zip(*row, strict=True)]
            for row in zip(layer.funs_name, layer.funs, layer.funs_sympy, strict=True)
        ]
    return config, state


def _live_function(name: str, apply: Any, write: Any) -> str | SymbolicFunction:
    """The library's function of that name if it is the same one, else the user's own."""
    probe = torch.tensor([0.2, 0.7], dtype=torch.float64)
    known = find_function(name) if name in (*LIBRARY, *SYNONYMS) else None
    if known is not None and (name == "0" or torch.allclose(known.apply(probe), apply(probe))):
        return name
    return SymbolicFunction(name, apply, find_function(apply).write if write is apply else write)


def _read_files(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    stem = str(path).removesuffix("_config.yml").removesuffix("_state")
    stem = str(path) if Path(f"{path}_state").exists() else stem
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """Reads the Python tags that pykan writes as plain data, and builds no object."""

    def plain(loader: Any, tag: str, node: Any) -> Any:
        if tag == "tuple":
            return loader.construct_sequence(node, deep=True)
        if tag.endswith("multiarray.scalar"):
            content = loader.construct_yaml_binary(node.value[1])
            kind = loader.construct_object(node.value[0].value[0][1].value[0])
            return np.frombuffer(content, {"i8": "<i8", "i4": "<i4", "f8": "<f8"}[kind])[0].item()
        return {
            "object:torch.nn.modules.activation.SiLU": "silu",
            "object:torch.nn.modules.linear.Identity": "identity",
        }.get(tag, f"the Python object {tag}")

    Loader.add_multi_constructor("tag:yaml.org,2002:python/", plain)
    with open(f"{stem}_config.yml", "rb") as config_file, open(f"{stem}_state", "rb") as state_file:
        try:
            config = yaml.load(config_file, Loader)
            state = torch.load(state_file, map_location="cpu", weights_only=True)
        except (
            yaml.YAMLError,
            pickle.UnpicklingError,
            RuntimeError,
            EOFError,
            LookupError,
            OSError,
        ) as error:
            raise ValueError(
                f"the pykan checkpoint {stem} is damaged, or holds more than plain data"
            ) from error
    if not (isinstance(config, dict) and isinstance(state, Mapping)):
        raise ValueError(f"{stem} is not a pykan checkpoint")
    frozen = {
        "scale_sp": not config.get("sp_trainable"),
        "scale_base": not config.get("sb_trainable"),
    }
    for name, value in state.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            value.requires_grad_(not frozen.get(name.rpartition(".")[2]))
    return config, dict(state)


@torch.no_grad()
def _build(config: dict[str, Any], state: dict[str, Tensor]) -> KAN:
    width = [[int(count) for count in level] for level in config["width"]]
    levels = range(len(width) - 1)
    knots = [state[f"act_fun.{level}.grid"].shape[1] for level in levels]
    counts = [state[f"act_fun.{level}.coef"].shape[2] for level in levels]
    degrees = [total - count - 1 for total, count in zip(knots, counts, strict=True)]
    like = state["act_fun.0.coef"]
    model = KAN(
        width,
        [count - degree for count, degree in zip(counts, degrees, strict=True)],
        degrees,
        seed=0,
        mult_arity=config["mult_arity"],
        base_fun=config["base_fun_name"],
        outside="taper",
        device=like.device,
        dtype=like.dtype,
    )
    for level, block in enumerate(model.blocks):
        _copy_splines(block, state, level)
        if config["symbolic_enabled"]:
            _copy_symbolic(block, state, level, config[f"symbolic.funs_name.{level}"])
    model.is_fitted = True
    return model


def _factors(block: KANBlock, state: dict[str, Tensor], level: int) -> Tensor:
    """Each sum's share of its node's scale: all of it for a product's first factor."""
    shares = torch.ones_like(state[f"subnode_scale_{level}"])
    shares[[factors[0] for factors in block.factors]] = state[f"node_scale_{level}"].to(shares)
    return shares


def _copy_splines(block: KANBlock, state: dict[str, Tensor], level: int) -> None:
    splines, prefix = block.splines, f"act_fun.{level}."
    shares, mask = _factors(block, state, level), state[prefix + "mask"]
    weight = mask.where(mask != 0, 1) * shares * state[f"subnode_scale_{level}"]
    own = {
        "knots": state[prefix + "grid"],
        "coefficients": state[prefix + "coef"].transpose(1, 2),
        "spline_scale": state[prefix + "scale_sp"] * weight,
        "base_weight": state[prefix + "scale_base"] * weight,
        "bias": state[f"subnode_bias_{level}"] * shares,
    }
    splines.load_state_dict(
        {name: value for name, value in own.items() if getattr(splines, name) is not None}
    )
    for name, parameter in splines.named_parameters():
        if name in _TRAINABLE:
            parameter.requires_grad_(state[prefix + _TRAINABLE[name]].requires_grad)
    block.mask.copy_(mask != 0)
    block.offset.copy_(state[f"node_bias_{level}"])


def _copy_symbolic(
    block: KANBlock, state: dict[str, Tensor], level: int, names: list[list[str | SymbolicFunction]]
) -> None:
    mask, affine = (state[f"symbolic_fun.{level}.{name}"] for name in ("mask", "affine"))
    scales = _factors(block, state, level) * state[f"subnode_scale_{level}"]
    entries = []
    for target, source in mask.nonzero().tolist():
        if names[target][source] == "anonymous":
            raise ValueError(
                f"edge ({level}, {source}, {target}) has a function that pykan did not save; "
                "convert the live model instead"
            )
        row = affine[target, source].to(block.splines.coefficients, copy=True)
        row[2:] *= mask[target, source] * scales[target]
        entries.append((SymbolicEdge(source, target, find_function(names[target][source])), row))
    block.symbolic.assign(entries)
