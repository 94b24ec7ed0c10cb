"""The report's parts and their steps, each in order of value."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_report.runner import Step

Steps = Iterator[Step]

# (dtype, batch, in, out, grid). The widest layers get smaller batches, or the peers' dense bases
# would not fit in 80 GB.
HEADLINE = [
    ("bfloat16", 65536, 64, 64, 5),
    ("bfloat16", 65536, 256, 256, 5),
    ("float32", 65536, 64, 64, 5),
    ("bfloat16", 8192, 1024, 1024, 5),
    ("bfloat16", 65536, 64, 64, 100),
    ("float64", 1000, 2, 5, 5),
    ("bfloat16", 256, 784, 64, 5),
]
OTHER_SPLINES = [
    ("bfloat16", 65536, 128, 128, 5),
    ("bfloat16", 65536, 512, 512, 5),
    ("bfloat16", 8192, 4096, 4096, 5),
    ("float32", 65536, 256, 256, 5),
    ("float32", 8192, 1024, 1024, 5),
]
_TINY = 6  # every size of a layer in a rehearsal
_WORKERS = "12"  # of pytest, whose time goes mostly to compiling
# Leaving torch's and cuBLAS's kernels out, rather than naming ours, cannot miss one of ours.
_OTHER_KERNELS = "kns=_ZN2at,kns=cublas,kns=cutlass,kns=gemm,kns=gemv,kns=nvjet"


class Plan(NamedTuple):
    """Makes the steps' commands."""

    results: Path
    is_rehearsal: bool

    @property
    def backends(self) -> tuple[str, ...]:
        return ("cpu", "dense") if self.is_rehearsal else ("cuda", "dense", "triton")

    def benchmark(self, name: str, module: str, *arguments: object) -> Step:
        device = "cpu" if self.is_rehearsal else "cuda"
        where = ("--device", device, "--output", self.results / name)
        return Step(name, _python(f"benchmarks.{module}", *where, *arguments))

    def layers(self, suite: str, dtype: str, *shape: int, graphs: bool = False) -> Step:
        """A step for one shape, so that a failure loses no other."""
        name = "-".join([suite, dtype, "x".join(map(str, shape)), *["graphs"] * graphs])
        sizes = ",".join(str(_TINY if self.is_rehearsal else size) for size in shape)
        options = ["--rounds", 1] if self.is_rehearsal else ["--graphs"] * graphs
        chosen = ("--suite", suite, "--dtype", dtype, "--shape", sizes)
        return self.benchmark(name, "layers", *chosen, *options)

    def pytest(self, name: str, *arguments: str, workers: str = _WORKERS) -> Step:
        how = ["--collect-only"] if self.is_rehearsal else ["-n", workers]
        command = _python("pytest", "-q", "--tb=short", *how, *arguments)
        return Step(name, ["env", "OMP_NUM_THREADS=1", *command])


def build(plan: Plan) -> Steps:
    """Every run starts with this, so that any part can run on a bare machine."""
    if not plan.is_rehearsal:
        yield Step("card", ["nvidia-smi"])
        yield Step("compile", _python("benchmarks.gpu_report.kit", "install"))
    yield Step("back-ends", _python("benchmarks.gpu_report.backends", *plan.backends))


def check(plan: Plan) -> Steps:
    # Side by side, these tests also compile what the self-check needs.
    yield plan.pytest("dtypes-and-races", "tests/test_gpu.py", "-k", "every_dtype or large_layer")
    for backend in plan.backends:
        yield Step(backend, _python("kan_kernels", "check", "--backend", backend))


def headline(plan: Plan) -> Steps:
    yield plan.benchmark("ceilings", "ceilings", "--size", 64 if plan.is_rehearsal else 8192)
    for layer in HEADLINE:
        yield plan.layers("candidates", *layer)


def compare(plan: Plan) -> Steps:
    seconds, width, batch = (0.02, 4, 32) if plan.is_rehearsal else (1, 256, 4096)
    yield plan.benchmark("compare-narrow", "compare", "--seconds", seconds)
    wide = ("--dtype", "bfloat16", "--width", width, width, "--batch", batch)
    yield plan.benchmark("compare-wide", "compare", "--seconds", seconds, *wide)


def sanitize(plan: Plan) -> Steps:
    for tool in ("memcheck", "racecheck"):
        sanitizer = [
            # torch's allocator would hide an overrun inside one of its large blocks.
            *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool),
            *("--error-exitcode", "1", "--report-api-errors", "no", "--print-limit", "20"),
            *("--kernel-name-exclude", _OTHER_KERNELS),
        ]
        for backend in () if plan.is_rehearsal else ("triton", "cuda"):
            command = _python("kan_kernels", "check", "--backend", backend)
            yield Step(f"{tool}-{backend}", sanitizer + command)


def splines(plan: Plan) -> Steps:
    for layer in OTHER_SPLINES:
        yield plan.layers("candidates", *layer)
    for layer in HEADLINE[0], *HEADLINE[-2:]:  # the ones that wait for the host
        yield plan.layers("candidates", *layer, graphs=True)


def layers(plan: Plan) -> Steps:
    yield plan.layers("fastkan", "bfloat16", 65536, 64, 64, 8)
    yield plan.layers("rbf", "float32", 65536, 16, 256)
    # In half precision the peer that takes an arc cosine has no finite gradient.
    yield plan.layers("chebyshev", "float32", 65536, 64, 64, 4)
    yield plan.layers("conv", "float32", 256, 32, 64, 32, 5)
    yield plan.layers("fastkan", "bfloat16", 65536, 256, 256, 8)
    yield plan.layers("rbf", "float32", 65536, 64, 256)
    yield plan.layers("chebyshev", "float32", 65536, 256, 256, 4)
    yield plan.layers("fourier", "float32", 65536, 64, 64, 8)


def crossover(plan: Plan) -> Steps:
    shapes = ["--shape", "64,3,4,5"] * plan.is_rehearsal
    for dtype in ("bfloat16", "float32"):
        options = ("--dtype", dtype, "--backends", *plan.backends, *shapes)
        yield plan.benchmark(f"crossover-{dtype}", "crossover", *options)


def tests(plan: Plan) -> Steps:
    others = "not (every_dtype or large_layer or two_to_the_31)"
    yield plan.pytest("gpu", "tests/test_gpu.py", "-k", others)
    # The largest tensors take most of a card, so those tests do not run side by side.
    yield plan.pytest("large-tensors", "tests/test_gpu.py", "-k", "two_to_the_31", workers="0")
    files = [f"tests/test_{name}.py" for name in ("edges", "basis", "gaussian", "edge_sums", "rbf")]
    files += ["tests/triton_backend/test_kernels.py", "tests/drop_in"]
    for backend in ("cuda", "triton"):
        yield plan.pytest(f"shared-{backend}", *files, "-k", backend)


PARTS: dict[str, Callable[[Plan], Steps]] = {
    part.__name__: part
    for part in (check, headline, compare, sanitize, splines, layers, crossover, tests)
}


def _python(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]
