"""The manual's code samples and the examples run as they stand."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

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
    for sample in re.findall(r"^```python\n(.*?)^```", text, re.S | re.M):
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


def test_the_torchrun_example():
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *loopback, "--nproc-per-node=2"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(
        [*launcher, TORCHRUN_EXAMPLE], env=os.environ | settings, text=True
    )
    assert "2 ranks" in output
