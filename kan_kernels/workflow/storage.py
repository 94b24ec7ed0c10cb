"""One file per model: a NumPy archive of plain arrays, and a JSON header that describes them."""

import json
import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from kan_kernels.functional.arguments import FLOAT_DTYPES
from kan_kernels.layers.block import KANBlock
from kan_kernels.layers.kan import FusedKANLayer
from kan_kernels.layers.library import BUILT_IN_NAMES, LIBRARY, SymbolicFunction
from kan_kernels.layers.stack import KANStack, Stack
from kan_kernels.layers.symbolic import SymbolicEdge

FORMAT = "kan_kernels.KAN"
VERSION = 1

FilePath = str | os.PathLike[str]

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}
_PROBES = (-2.3, -0.6, 0.3, 0.8, 1.9)


class _MissingFunction(ValueError):
    """The file is sound, but names a function that this process lacks."""


def save(stack: KANStack, path: FilePath) -> None:
    """Write the model, but no training rows. A file already at `path` stays until that succeeds."""
    header = _header(stack)
    arrays: dict[str, Any] = {
        name: (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        for name, value in stack.state_dict().items()
    }
    try:
        restored = _restore(KANStack, header, arrays)
        if _modules(restored) != _modules(stack):
            raise ValueError("it has modules of its own")
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"cannot save this model, as it could not be restored: {error}") from None
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)

    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    try:
        with open(draft, "xb") as file:
            if target.is_file():
                shutil.copymode(target, draft)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def load(kind: type[Stack], path: FilePath) -> Stack:
    """Read a model onto the CPU. Nothing in the file is run."""
    damage = (ValueError, KeyError, TypeError, IndexError, AttributeError, RuntimeError)
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if (broken := archive.testzip()) is not None:
                    raise ValueError(f"the checksum of {broken} is wrong")
                arrays = {
                    name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                    for name in archive.namelist()
                }
            header = json.loads(arrays.pop("header").tobytes())
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] <= VERSION:
                return _restore(kind, header, arrays)
        except _MissingFunction as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except (*damage, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged, or is not from KAN.save: {error}") from error
    raise ValueError(
        f"{path} has format version {header['version']}, but this kan_kernels reads up to "
        f"{VERSION}: upgrade it"
    )


def _modules(stack: KANStack) -> list[tuple[str, type]]:
    return [(name, type(module)) for name, module in stack.named_modules() if name]


def _header(stack: KANStack) -> dict[str, Any]:
    own_functions = {}
    for level, block in enumerate(stack.blocks):
        if callable(block.splines.base_activation):
            raise ValueError(
                f"cannot save layer {level}: its base function is code, which a file does not "
                "hold. Use a named one, or save the state_dict"
            )
        for source, target, function in block.symbolic.edges:
            if not function.is_registered:
                raise ValueError(
                    f"cannot save edge ({level}, {source}, {target}): its function is code, which "
                    "a file does not hold. Name it with add_symbolic, and fix the edge to that name"
                )
            if function.name not in BUILT_IN_NAMES:
                own_functions[function.name] = _fingerprint(function)
    return {
        "format": FORMAT,
        "version": VERSION,
        "layers": [_describe(block) for block in stack.blocks],
        "functions": own_functions,
        "in_features": stack.in_features,
        "input_id": stack.input_id,
        "feature_names": stack.feature_names,
        "frozen": [name for name, weight in stack.named_parameters() if not weight.requires_grad],
        "seed": stack.seed,
        "fit_count": stack.fit_count,
        "untrained": stack.is_untrained,
        "training": stack.training,
    }


def _describe(block: KANBlock) -> dict[str, Any]:
    splines = block.splines
    return {
        "dtype": str(splines.coefficients.dtype).removeprefix("torch."),
        "spline_order": splines.spline_order,
        "grid_range": splines.grid_range,
        "base_activation": splines.base_activation,
        "outside": splines.outside,
        "arities": block.arities,
        "symbolic": [[source, target, f.name] for source, target, f in block.symbolic.edges],
    }


def _fingerprint(function: SymbolicFunction) -> list[float]:
    values = function.apply(torch.tensor(_PROBES, dtype=torch.float64))
    return values.nan_to_num(0, 0, 0).tolist()


def _restore(kind: type[Stack], header: dict[str, Any], arrays: dict[str, Any]) -> Stack:
    for name, values in header["functions"].items():
        if name not in LIBRARY:
            raise _MissingFunction(f"it uses the function {name!r}; call add_symbolic first")
        if not np.allclose(_fingerprint(LIBRARY[name]), values, rtol=1e-6, atol=1e-12):
            raise _MissingFunction(f"it was saved with a different function named {name!r}")
    blocks = [
        _empty_block(layer, arrays[f"layers.{level}.splines.coefficients"].shape)
        for level, layer in enumerate(header["layers"])
    ]
    if any(a.out_features != b.in_features for a, b in zip(blocks, blocks[1:], strict=False)):
        raise ValueError("the layers' widths do not match")
    stack = kind.__new__(kind)
    KANStack.__init__(stack, blocks, int(header["seed"]))
    nn.Module.load_state_dict(stack, {name: torch.tensor(array) for name, array in arrays.items()})
    stack.in_features, stack.input_id = int(header["in_features"]), list(header["input_id"])
    columns = sorted(index for index in set(stack.input_id) if 0 <= index < stack.in_features)
    if len(columns) != blocks[0].in_features or len(columns) != len(stack.input_id):
        raise ValueError("input_id does not match the first layer")
    stack.feature_names, stack.fit_count = header["feature_names"], int(header["fit_count"])
    for name in header["frozen"]:
        stack.get_parameter(name).requires_grad_(False)
    stack.is_untrained = header["untrained"]
    return stack.train(header["training"])


def _empty_block(layer: dict[str, Any], shape: tuple[int, int, int]) -> KANBlock:
    inputs, count, sums = shape
    options = ("spline_order", "grid_range", "base_activation", "outside")
    dtype = _DTYPES[layer["dtype"]]
    with torch.random.fork_rng(devices=[]):
        splines = FusedKANLayer(
            inputs,
            sums,
            device="cpu",
            dtype=dtype,
            grid_size=count - layer["spline_order"],
            **{name: layer[name] for name in options},
        )
    block = KANBlock(splines, layer["arities"])
    if block.plain_count < 0 or any(arity < 2 for arity in block.arities):
        raise ValueError(f"{sums} sums cannot feed products of {block.arities}")
    edges = [SymbolicEdge(i, j, LIBRARY[name]) for i, j, name in layer["symbolic"]]
    if not all(i in range(inputs) and j in range(sums) for i, j, _ in edges):
        raise ValueError("a symbolic edge lies outside its layer")
    block.symbolic.assign((edge, torch.zeros(4, dtype=dtype, device="cpu")) for edge in edges)
    return block
