"""Compiles `csrc/cuda/` for the host, and lets it stand in for the GPU's module.

The kernels, their launch plans, the binding and the Python around them are the real ones. Only
CUDA's own headers are replaced, by those in `host/`.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from unittest import mock

from filelock import FileLock

from kan_kernels.backends import cuda
from kan_kernels.backends.cuda import native

ROOT = Path(__file__).parents[2]
HOST = Path(__file__).parent / "host"
AVAILABLE = shutil.which("g++") is not None and sysconfig.get_platform().startswith("linux")
H100_SHARED_BYTES = 228 * 1024  # per multiprocessor

_FLAGS = [
    "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique", "-fno-strict-aliasing",
    "-DKAN_MODULE=_cuda", "-DPy_LIMITED_API=0x030A0000",
]  # fmt: skip
_PLAIN = ["-O1"]
_SANITIZED = [
    "-O1", "-g1", "-fsanitize=address,alignment,signed-integer-overflow",
    "-fno-sanitize-recover=all",
]  # fmt: skip


def build(sanitized=False, sources=None):
    """The path of the module, which is compiled only when a source has changed."""
    kernels = sources or sorted((ROOT / "csrc/cuda").glob("*.cu"))
    sources = [*kernels, ROOT / "csrc/binding.cpp", HOST / "scheduler.cpp"]
    headers = []
    for folder in (ROOT / "csrc", ROOT / "csrc/basis", ROOT / "csrc/cuda", HOST):
        headers += sorted(folder.glob("*.h"))
    flags = _FLAGS + (_SANITIZED if sanitized else _PLAIN)
    contents = b"".join(path.read_bytes() for path in sources + headers)
    digest = hashlib.sha256(contents + str(flags).encode()).hexdigest()[:16]

    library = ROOT / "build" / "cuda_on_host" / f"{digest}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            includes = [f"-I{folder}" for folder in (HOST, ROOT, sysconfig.get_path("include"))]
            unfinished = library.with_suffix(".part")
            command = ["g++", "-shared", *flags, *includes, "-o", unfinished, "-x", "c++", *sources]
            subprocess.run(command, check=True)
            unfinished.rename(library)
    return library


def load(library):
    specification = importlib.util.spec_from_file_location("_cuda", library)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@functools.cache
def module():
    """The sanitized build where AddressSanitizer is preloaded, as it has to be."""
    return load(build(sanitized="libasan" in os.environ.get("LD_PRELOAD", "")))


@contextlib.contextmanager
def standing_in(shared_bytes=H100_SHARED_BYTES, backwards=False):
    """Inside, the "cuda" back end takes CPU tensors."""
    module().configure(0, shared_bytes, backwards)
    on_host = {"module": module(), "current_device": lambda: -1, "current_stream": lambda _: 0}
    with (
        mock.patch.multiple(native, **on_host),
        mock.patch.multiple(cuda, ABSENCE=None, device_obstacle=lambda _: None),
    ):
        yield
