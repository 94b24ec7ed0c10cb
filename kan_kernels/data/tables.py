"""Tensors, arrays, lists and data frames, as tensors."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Table = Tensor | ArrayLike  # data frames and lists too


def column_names(table: object) -> list[str] | None:
    """The names of a data frame's columns, or the name of a series, if they are all strings."""
    columns = getattr(table, "columns", [getattr(table, "name", None)])
    if not all(isinstance(name, str) for name in columns):
        return None
    return [str(name) for name in columns]


def column_label(index: int, names: Sequence[str] | None) -> str:
    return f"column {names[index]!r}" if names else f"column {index}"


def as_tensor(name: str, table: Any, columns: Sequence[str] | None = None) -> Tensor:
    """Numbers as they are. A data frame's columns are put in the order of `columns`."""
    if isinstance(table, Tensor):
        if table.is_complex():
            raise TypeError(f"{name} must hold real numbers, got dtype {table.dtype}")
        return table
    names = column_names(table)
    if names and columns is not None and names != list(columns) and hasattr(table, "columns"):
        _check_same_columns(name, names, columns)
        table, names = table[list(columns)], list(columns)
    if hasattr(table, "toarray"):
        raise TypeError(f"{name} is a sparse matrix: convert it with .toarray()")
    if isinstance(table, np.ma.MaskedArray):
        table = np.ma.filled(table.astype(np.float64), np.nan)
    array = np.asarray(table)
    if array.dtype.kind in "biu":
        return torch.from_numpy(np.array(array, np.int64, order="C"))
    if array.dtype.kind != "f":
        array = _numbers(name, array, names)
    dtype = np.float32 if array.dtype.itemsize <= 4 else np.float64
    return torch.from_numpy(np.array(array, dtype, order="C"))


def _check_same_columns(name: str, names: Sequence[str], expected: Sequence[str]) -> None:
    own, wanted = Counter(names), Counter(expected)
    problems = {
        "lacks the model's columns": list(wanted - own),
        "has columns that the model does not read:": list(own - wanted),
        "cannot be put in the model's order, as it repeats": [n for n in wanted if wanted[n] > 1],
    }
    if found := [f"{problem} {columns}" for problem, columns in problems.items() if columns]:
        raise ValueError(f"{name} {', and '.join(found)}")


def _numbers(name: str, array: NDArray[Any], names: list[str] | None) -> NDArray[np.float64]:
    if array.dtype.kind != "O":
        part = f"{column_label(0, names)} of {name}" if names else name
        raise TypeError(f"{part} must hold real numbers, got dtype {array.dtype}")
    columns = []
    for index, column in enumerate(array.reshape(len(array) if array.ndim else 1, -1).T):
        try:
            columns.append(column.astype(np.float64))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{column_label(index, names)} of {name} holds a missing value or one that is not "
                f"a number ({error})"
            ) from None
    return np.stack(columns, -1).reshape(array.shape)
