"""The manual's code samples and the examples run as they stand."""

import doctest
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import kan_kernels as kk
from tests.installed import samples

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TORCHRUN_EXAMPLE = ROOT / "examples/distributed.py"


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_samples_run_and_links_lead_somewhere(page):
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for sample in samples(page):
        exec(compile(sample, page.name, "exec"), namespace)
    prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.S)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "script", sorted({*ROOT.glob("examples/*.py")} - {TORCHRUN_EXAMPLE}), ids=lambda path: path.name
)
def test_examples_reach_the_results_they_assert(script, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")


def test_the_docstrings_examples_give_what_they_show():
    names = (each.name for each in pkgutil.walk_packages(kk.__path__, "kan_kernels."))
    sources = [name for name in names if ">>>" in (find_spec(name).loader.get_source(name) or "")]
    known = {"kk": kk, "np": np, "torch": torch, "nn": torch.nn}
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = [
        doctest.testmod(import_module(name), extraglobs=known, optionflags=flags)
        for name in sources
    ]
    assert sum(result.attempted for result in results)
    assert not any(result.failed for result in results)


def test_every_public_name_has_a_docstring_with_an_example():
    modules = (kk, kk.bases, kk.estimators, kk.functional, kk.hypothesis, kk.interop)
    named = {name: getattr(module, name) for module in modules for name in module.__all__}
    callables = {name: value for name, value in named.items() if callable(value)}
    assert len(callables) > 50
    assert [name for name, value in callables.items() if ">>>" not in (value.__doc__ or "")] == []


def test_the_torchrun_example():
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *loopback, "--nproc-per-node=2"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(
        [*launcher, TORCHRUN_EXAMPLE], env=os.environ | settings, text=True
    )
    assert "2 ranks" in output
