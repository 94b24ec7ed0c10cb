"""Builds `csrc/`. Nothing here imports torch: the kernels see only pointers and sizes."""

import os
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HEADERS = sorted(glob("csrc/**/*.h", recursive=True))
FLAGS = ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", "-fno-wrapv", "-ffp-contract=fast"]
# torch's Linux builds use GNU OpenMP too, so both share one pool of threads.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []

INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}  # SSE2, or NEON on Arm
if platform.machine() in ("x86_64", "AMD64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"]


def native_module(name: str, sources: list[str], flags: list[str], link: list[str]) -> Extension:
    return Extension(
        f"kan_kernels.{name}",
        ["csrc/binding.cpp", *sources],
        depends=HEADERS,
        define_macros=[("KAN_MODULE", name), ("Py_LIMITED_API", "0x030A0000")],
        extra_compile_args=FLAGS + flags,
        extra_link_args=link,
        py_limited_api=True,
        language="c++",
    )


class BuildKernels(build_ext):
    """Compiles the modules side by side, or none when there is no compiler."""

    def build_extensions(self) -> None:
        commands = [getattr(self.compiler, name, None) for name in ("compiler_so", "compiler_cxx")]
        if not all(command and shutil.which(command[0]) for command in commands):
            self.warn("no GCC or Clang found: installing without the C++ kernels")
            self.extensions.clear()
            return
        compile_files = self.compiler.compile

        with ThreadPoolExecutor(os.cpu_count()) as jobs, ThreadPoolExecutor(8) as modules:

            def compile_apart(sources: list[str], output_dir: str, **options: list) -> list[str]:
                # The modules share sources, so each needs its own folder of objects.
                folder = os.path.join(output_dir, dict(options["macros"])["KAN_MODULE"])
                objects = jobs.map(lambda one: compile_files([one], folder, **options), sources)
                return [path for (path,) in objects]

            self.compiler.compile = compile_apart
            list(modules.map(self.build_extension, self.extensions))


setup(
    # One module per instruction set: nothing compiled for one can be linked into another.
    ext_modules=[
        native_module(f"_cpu_{name}", sorted(glob("csrc/cpu/*.cpp")), flags + OPENMP, OPENMP)
        for name, flags in INSTRUCTION_SETS.items()
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
