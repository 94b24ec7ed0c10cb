"""Compile the report's kernels beforehand, on a machine without a GPU, into build/gpu_kit.

`prepare` makes the kit. `install` builds the C++ and CUDA modules in place, or copies the kit's if
they come from the same sources. Triton finds its kernels by itself, and compiles whatever it lacks.
"""

import argparse
import hashlib
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.gpu_report.runner import KIT, ROOT, TRITON_CACHE

PACKAGE = Path("kan_kernels")


def modules_folder() -> Path:
    """Named after the sources, so that modules of other sources are never taken."""
    sources = [Path("setup.py"), *sorted(Path("csrc").rglob("*.*"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    return KIT / f"modules-{digest.hexdigest()[:16]}"


def copy_modules(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for module in source.glob("_*.so"):
        (target / module.name).unlink(missing_ok=True)  # a running process may have it mapped
        shutil.copy(module, target)


def install() -> None:
    if modules_folder().exists():
        copy_modules(modules_folder(), PACKAGE)
    else:
        subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], check=True)


def prepare(capability: int) -> None:
    install()
    copy_modules(PACKAGE, modules_folder())
    # Only the machine code is kept, which makes the kit small enough to carry.
    os.environ.update(
        TRITON_CACHE_DIR=str(TRITON_CACHE), TRITON_STORE_BINARY_ONLY="1", TRITON_INTERPRET="0"
    )
    from benchmarks.gpu_report.workloads import WORKLOADS, compile_workload

    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for name in pool.map(compile_workload, WORKLOADS, [capability] * len(WORKLOADS)):
            print(f"compiled {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["prepare", "install"])
    parser.add_argument("--capability", type=int, default=90, choices=[80, 90, 100])
    arguments = parser.parse_args()
    os.chdir(ROOT)
    if arguments.command == "prepare":
        prepare(arguments.capability)
    else:
        install()


if __name__ == "__main__":
    main()
