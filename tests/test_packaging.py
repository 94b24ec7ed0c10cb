"""What reaches a user: the sdist, and a wheel built from it. No real kernel is compiled here."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# An isolated build has no torch, so it is hidden here too.
BUILD = """
import sys
sys.modules["torch"] = None
from setuptools import build_meta
getattr(build_meta, sys.argv[1])("dist")
"""

USE = """
import sys, warnings
sys.modules.update(matplotlib=None, sklearn=None, scipy=None, pandas=None, yaml=None, triton=None)
sys.path.insert(0, sys.argv[1])
import torch
import kan_kernels as kk
assert kk.__file__.startswith(sys.argv[1]), kk.__file__
warnings.simplefilter("always")
x = torch.rand(50, 8)
for kind in (kk.FusedKANLayer, kk.FusedFastKANLayer, kk.FusedRBFLayer, kk.GroupKANLayer):
    kind(8, 2)(x).sum().backward()
history = kk.KAN([1, 1], seed=0).fit(x[:, :1], x[:, 0] ** 2, progress=False)
assert history["train_loss"][-1] < 1e-3
"""


def python(*arguments, cwd, **settings):
    return subprocess.run(
        [sys.executable, "-I", *arguments],
        cwd=cwd,
        env=os.environ | {"KAN_KERNELS_CUDA": "0"} | settings,
        capture_output=True,
        text=True,
    )


def build(hook, folder, **settings):
    result = python("-c", BUILD, hook, cwd=folder, **settings)
    assert result.returncode == 0, result.stderr
    (built,) = (folder / "dist").iterdir()
    return built


def files(root, pattern):
    return {path.relative_to(root).as_posix() for path in root.glob(pattern) if path.is_file()}


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Unpacked. It is built from a copy, where no old manifest can supply a forgotten file."""
    pytest.importorskip("setuptools", "77")
    checkout, unpacked = tmp_path_factory.mktemp("checkout"), tmp_path_factory.mktemp("sdist")
    for name in ("csrc", "kan_kernels"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, checkout)
    with tarfile.open(build("build_sdist", checkout)) as archive:
        archive.extractall(unpacked, filter="data")
    (folder,) = unpacked.iterdir()
    return folder


@pytest.fixture(scope="module")
def installed_without_a_compiler(sdist, tmp_path_factory):
    source = shutil.copytree(sdist, tmp_path_factory.mktemp("build") / "source")
    site = tmp_path_factory.mktemp("site")
    wheel = build("build_wheel", source, CC="no-such-cc", CXX="no-such-cc")
    options = ["--no-index", "--no-deps", "--no-compile", "--target", site]
    result = python("-m", "pip", "install", *options, wheel, cwd=source)
    assert result.returncode == 0, result.stderr
    return site


def test_the_build_environment_holds_only_setuptools():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())
    (requirement,) = project["build-system"]["requires"]
    assert requirement.startswith("setuptools")


def test_the_sdist_holds_every_native_source_and_no_binary(sdist):
    assert files(sdist, "csrc/**/*") == files(ROOT, "csrc/**/*") != set()
    assert not files(sdist, "**/*.so")


def test_the_wheel_holds_the_whole_package_and_nothing_else(installed_without_a_compiler):
    site = installed_without_a_compiler
    shipped = files(site, "**/*") - files(site, "*.dist-info/**/*")
    shipped -= files(site, "**/__pycache__/*")
    assert shipped == files(ROOT, "kan_kernels/**/*.py") | {"kan_kernels/py.typed"}


def test_one_wheel_serves_every_supported_python(installed_without_a_compiler):
    (description,) = installed_without_a_compiler.glob("*.dist-info/WHEEL")
    assert "Tag: cp310-abi3-" in description.read_text()


def test_without_a_compiler_or_extras_it_trains_and_warns_once(
    installed_without_a_compiler, tmp_path
):
    # The editable install's import hook would find the checkout's kernels; -S leaves it out.
    packages = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    script = f"import sys; sys.path += {packages!r}" + USE
    result = python("-S", "-c", script, str(installed_without_a_compiler), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("slower dense back end") == 1, result.stderr


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_a_cpp_error_fails_the_build(sdist, tmp_path):
    source = shutil.copytree(sdist, tmp_path / "source")
    for path in source.glob("csrc/**/*.cpp"):
        path.write_text("")
    (source / "csrc/binding.cpp").write_text("#error broken on purpose\n")
    result = python("-c", BUILD, "build_wheel", cwd=source)
    assert result.returncode != 0
    assert "broken on purpose" in result.stderr
    assert not files(source, "**/*.whl")
