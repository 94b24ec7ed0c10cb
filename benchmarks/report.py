"""Tables, and results files that say where they were measured."""

import argparse
import json
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import kan_kernels as kk

_PACKAGES = ("torch", "triton", "numpy", "inkan", "convkan", "pykan", "scikit-learn")
_PACKAGES += ("catboost", "interpret-core", "pyoperon")


def add_machine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu")
    dtypes = ["float32", "float64", "bfloat16", "float16"]
    parser.add_argument("--dtype", default="float32", choices=dtypes)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")


def machine(device: str = "cpu") -> dict[str, Any]:
    installed = {package.name: package.version for package in metadata.distributions()}
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.machine(),
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
        "float32_matmul_precision": torch.get_float32_matmul_precision(),
        "versions": {"python": platform.python_version(), "kan_kernels": kk.__version__}
        | {name: installed[name] for name in _PACKAGES if name in installed},
    }


def write_results(path: Path, results: Any, device: str = "cpu", **settings: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"machine": machine(device), "settings": settings, "results": results}
    path.write_text(json.dumps(content, indent=1, default=str) + "\n")
    print(f"Wrote {path}")


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """An aligned Markdown table. Floats get three significant digits, and None a blank."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
