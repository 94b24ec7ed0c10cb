"""This package's KAN and pykan's behind one call, since their methods have the same names."""

import contextlib
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import kan_kernels as kk


@dataclass(frozen=True)
class Library:
    name: str
    model: Callable[..., Any]
    fit: Callable[..., Any]  # (model, data, steps for pykan, **options)


def _pykan_model(width: list[int], **options: Any) -> Any:
    import kan

    os.makedirs("model", exist_ok=True)  # refine and prune write here whatever auto_save says
    return kan.KAN(list(width), auto_save=False, **options)


def _pykan_fit(model: Any, data: Any, steps: int, **options: Any) -> None:
    model.auto_save = False
    model.fit(data, opt="LBFGS", steps=steps, **options)


OURS = Library("kan_kernels", kk.KAN, lambda model, data, _, **options: model.fit(data, **options))
PYKAN = Library("pykan", _pykan_model, _pykan_fit)


@contextlib.contextmanager
def silent_scratch_folder() -> Iterator[None]:
    home, text = os.getcwd(), io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
                yield
        finally:
            os.chdir(home)


def timed(run: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    with silent_scratch_folder():
        start = time.perf_counter()
        return run(*arguments) | {"seconds": time.perf_counter() - start}


def prepare(libraries: list[Library]) -> None:
    """One thread and float64, with every import paid for before the clock runs."""
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    with silent_scratch_folder():
        for library in libraries:
            data = kk.create_dataset(lambda x: x, 1, train_num=20, test_num=20, seed=0)
            library.fit(library.model([1, 1], seed=0), data, 1)


@torch.no_grad()
def held_out_rmse(model: Any, data: dict[str, torch.Tensor]) -> float:
    error = float((model(data["test_input"]) - data["test_label"]).square().mean().sqrt())
    model(data["train_input"])  # pykan prunes and refines by its last forward pass
    return error


def median(runs: list[dict[str, Any]], key: str) -> float:
    return statistics.median(run[key] for run in runs)
