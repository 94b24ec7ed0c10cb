"""What nvcc made of the kernels, and how `setup.py` drives it. None of it needs a GPU."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from kan_kernels.backends import cuda
from kan_kernels.backends.cuda import native
from tests.cuda.harness import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
needs_module = pytest.mark.skipif(
    os.environ.get("KAN_KERNELS_CUDA") == "0", reason="KAN_KERNELS_CUDA=0 leaves the module out"
)

KERNEL = 'extern "C" __global__ void fill(float* x) { *x = 1; }'


def cuobjdump(option, library):
    tool = shutil.which("cuobjdump")
    if tool is None:
        tool = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/cuobjdump"
    result = subprocess.run([tool, option, library], capture_output=True, text=True, check=True)
    return result.stdout


def targets(library):
    """The GPUs that it has machine code for, and those that it has PTX for."""
    return tuple(set(re.findall(r"sm_\d+", cuobjdump(o, library))) for o in ("-lelf", "-lptx"))


@needs_module
def test_the_install_built_the_module():
    assert cuda.ABSENCE is None
    assert callable(native.module.edges_forward)


@needs_module
def test_no_kernel_spills_registers():
    usage = {}
    for section in cuobjdump("-res-usage", native.module.__file__).split("arch = ")[1:]:
        for name, stack in re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", section):
            usage[section.split()[0], name] = int(stack)
    sources = "".join(path.read_text() for path in (ROOT / "csrc/cuda").iterdir())
    kernels = re.findall(r"__global__[^{]*?(\w+_kernel)\(", sources)
    assert len(kernels) == sources.count("__global__") > 0
    for kernel in kernels:
        assert any(kernel in name for _, name in usage), f"{kernel} was not inspected"
    assert not {
        key: stack
        for key, stack in usage.items()
        if stack and key[0] in ("sm_75", "sm_80", "sm_90")
    }


@needs_module
@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without a GPU")
def test_without_a_gpu_a_launch_raises():
    with pytest.raises(RuntimeError, match="^probe: .*(driver|device)"):
        native.module.probe(0, 0)


class Project:
    """`setup.py` beside one tiny kernel, so that a build takes seconds."""

    def __init__(self, folder):
        self.folder = folder
        self.module = folder / "kan_kernels/_cuda.abi3.so"
        self.source = folder / "csrc/cuda/fill.cu"
        self.source.parent.mkdir(parents=True)
        self.module.parent.mkdir()
        self.source.write_text(KERNEL)
        shutil.copy(ROOT / "setup.py", folder)
        (folder / "pyproject.toml").write_text(
            '[project]\nname = "a"\nversion = "0"\n[tool.setuptools]\npackages = ["kan_kernels"]'
        )
        for name in ("binding.h", "binding.cpp"):
            (folder / "csrc" / name).touch()

    def build(self, **settings):
        settings = {"KAN_KERNELS_CUDA": "", "TORCH_CUDA_ARCH_LIST": ""} | settings
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        return subprocess.run(
            command, cwd=self.folder, env=os.environ | settings, capture_output=True, text=True
        )


@pytest.fixture
def project(tmp_path):
    pytest.importorskip("setuptools", "77")
    return Project(tmp_path)


def test_targets_follow_the_environment_and_only_changes_rebuild(project):
    assert project.build().returncode == 0
    assert targets(project.module) == ({"sm_75", "sm_80", "sm_90"}, {"sm_75"})

    (built,) = project.folder.glob("build/*/kan_kernels/_cuda*")
    written = built.stat().st_mtime_ns
    assert project.build().returncode == 0
    assert built.stat().st_mtime_ns == written

    assert project.build(TORCH_CUDA_ARCH_LIST="12.0 8.6;9.0a").returncode == 0
    assert targets(project.module) == ({"sm_86", "sm_90", "sm_120"}, set())

    assert project.build(KAN_KERNELS_CUDA="0").returncode == 0
    assert not project.module.exists() and not built.exists()


def test_a_compile_error_fails_the_build(project):
    project.source.write_text(KERNEL.replace("*x = 1", "*y = 1"))
    result = project.build()
    assert result.returncode != 0
    assert '"y" is undefined' in result.stderr and "KAN_KERNELS_CUDA=0" in result.stderr


def test_an_unknown_target_is_named(project):
    result = project.build(TORCH_CUDA_ARCH_LIST="8.0;H100")
    assert result.returncode != 0
    assert "TORCH_CUDA_ARCH_LIST" in result.stderr and "H100" in result.stderr


def test_without_a_host_compiler_the_build_succeeds(project):
    assert project.build(CC="no-such-compiler", CXX="no-such-compiler").returncode == 0
    assert not project.module.exists()
