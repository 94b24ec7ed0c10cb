"""Builds `csrc/`. Nothing here imports torch: the kernels see only pointers and sizes."""

import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

FLAGS = ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", "-fno-wrapv", "-ffp-contract=fast"]

INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}  # SSE2, or NEON on Arm
if platform.machine() in ("x86_64", "AMD64"):
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"]

NVCC_FLAGS = ["-std=c++17", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden"]
# The names that torch's own builds accept.
GPU_FAMILIES = {
    "Pascal": "6.0;6.1+PTX", "Volta": "7.0+PTX", "Turing": "7.5+PTX", "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX", "Hopper": "9.0+PTX", "Blackwell": "10.0;12.0+PTX",
}  # fmt: skip


def find_nvcc() -> str | None:
    if os.environ.get("KAN_KERNELS_CUDA") == "0" or sys.platform != "linux":
        return None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else []
    return next(
        filter(None, map(shutil.which, [*places, "nvcc", "/usr/local/cuda/bin/nvcc"])), None
    )


def gpu_targets() -> str:
    """nvcc's flag for `TORCH_CUDA_ARCH_LIST`.

    The kernels use nothing that only newer GPUs have, so one PTX serves every target.
    """
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or "7.5;8.0;9.0+PTX"
    expanded = re.sub(r"[A-Z][a-z]+", lambda name: GPU_FAMILIES.get(name[0], name[0]), wanted)
    entries = re.findall(r"[^;,\s]+", expanded)
    found = [re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry) for entry in entries]
    if not found or not all(found):
        raise OptionError(f'TORCH_CUDA_ARCH_LIST must look like "8.0;9.0+PTX", got {wanted!r}')
    numbers = sorted({int(entry[1] + entry[2]) for entry in found})
    codes = [f"sm_{number}" for number in numbers]
    if "+PTX" in expanded:
        codes.append(f"compute_{numbers[0]}")
    return f"-gencode=arch=compute_{numbers[0]},code=[{','.join(codes)}]"


def native_module(name: str, folder: str, flags: list[str]) -> Extension:
    return Extension(
        f"kan_kernels.{name}",
        ["csrc/binding.cpp", *sorted(glob(f"csrc/{folder}/*.c*"))],
        depends=sorted(glob("csrc/*.h") + glob("csrc/basis/*.h") + glob(f"csrc/{folder}/*.h")),
        define_macros=[("KAN_MODULE", name), ("Py_LIMITED_API", "0x030A0000")],
        extra_compile_args=FLAGS + flags,
        py_limited_api=True,
        language="c++",
    )


NVCC = find_nvcc()
# One module per instruction set: nothing compiled for one can be linked into another.
MODULES = [native_module(f"_cpu_{name}", "cpu", flags) for name, flags in INSTRUCTION_SETS.items()]
if NVCC:
    MODULES.append(native_module("_cuda", "cuda", []))


class BuildKernels(build_ext):
    """Compiles the modules side by side, or none when there is no compiler."""

    def run(self) -> None:
        if not NVCC:  # a module left by an earlier build would be used, whatever it was built from
            for folder in [self.build_lib, "."] if self.inplace else [self.build_lib]:
                for stale in Path(folder, "kan_kernels").glob("_cuda.*.so"):
                    stale.unlink()
        super().run()

    def build_extensions(self) -> None:
        commands = [getattr(self.compiler, name, None) for name in ("compiler_so", "compiler_cxx")]
        if not all(command and shutil.which(command[0]) for command in commands):
            self.warn("no GCC or Clang found: installing without the C++ and CUDA kernels")
            self.extensions.clear()
            return
        if NVCC:
            self.record_nvcc_settings()
        compile_files, link_files = self.compiler.compile, self.compiler.link_shared_object

        def compile_one(source: str, folder: str, options: dict[str, list]) -> str:
            if not source.endswith(".cu"):
                return compile_files([source], folder, **options)[0]
            target = os.path.join(folder, f"{Path(source).name}.o")
            self.run_nvcc("-c", source, "-o", target)
            return target

        def link(objects: list[str], library: str, **options: list) -> None:
            if any(path.endswith(".cu.o") for path in objects):
                # nvcc knows where its runtime is. Linked statically and hidden, that cannot clash
                # with torch's, and the module loads without a driver.
                hidden = "-Xlinker=--exclude-libs,ALL"
                self.run_nvcc("-shared", "-cudart=static", hidden, *objects, "-o", library)
            else:
                link_files(objects, library, **options)

        with ThreadPoolExecutor(os.cpu_count()) as jobs, ThreadPoolExecutor(8) as modules:

            def compile_apart(sources: list[str], output_dir: str, **options: list) -> list[str]:
                # The modules share sources, so each needs its own folder of objects.
                folder = os.path.join(output_dir, dict(options["macros"])["KAN_MODULE"])
                return list(jobs.map(lambda source: compile_one(source, folder, options), sources))

            self.compiler.compile, self.compiler.link_shared_object = compile_apart, link
            list(modules.map(self.build_extension, self.extensions))

    def record_nvcc_settings(self) -> None:
        """Make the CUDA module depend on its targets, so that changing them rebuilds it."""
        record = Path(self.build_temp, "nvcc_settings.txt")
        settings = " ".join([NVCC, *NVCC_FLAGS, gpu_targets()])
        if not record.exists() or record.read_text() != settings:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(settings)
        MODULES[-1].depends.append(str(record))

    def run_nvcc(self, *arguments: str) -> None:
        """The last argument is the file to write."""
        os.makedirs(os.path.dirname(arguments[-1]), exist_ok=True)
        command = [NVCC, *NVCC_FLAGS, gpu_targets(), *arguments]
        if subprocess.run(command).returncode:
            raise CompileError(
                f"{' '.join(command)} failed. KAN_KERNELS_CUDA=0 installs without the CUDA kernels."
            )


setup(
    ext_modules=MODULES,
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
