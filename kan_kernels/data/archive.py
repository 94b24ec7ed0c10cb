"""A file of plain arrays and a JSON header, which is written whole or not at all."""

import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

FilePath = str | os.PathLike[str]
Header = dict[str, Any]  # anything that JSON can hold


def write_archive(path: FilePath, header: Header, tensors: Mapping[str, Tensor]) -> None:
    """Write a NumPy `.npz` archive. A file already at `path` stays until that has succeeded."""
    arrays: dict[str, Any] = {
        name: (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        for name, value in tensors.items()
    }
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


def read_archive(file: BinaryIO) -> tuple[Header, dict[str, Tensor]]:
    """The header, and the tensors on the CPU. Nothing in the file is run."""
    with zipfile.ZipFile(file) as archive:
        if (broken := archive.testzip()) is not None:
            raise ValueError(f"the checksum of {broken} is wrong")
        arrays = {
            name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
            for name in archive.namelist()
        }
    header = json.loads(arrays.pop("header").tobytes())
    return header, {name: torch.tensor(array, device="cpu") for name, array in arrays.items()}
