"""`python -m kan_kernels`, and its `check`."""

import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

import kan_kernels as kk
from kan_kernels import selfcheck
from kan_kernels.__main__ import main
from kan_kernels.backends import choice, cpu, registry
from tests.targets import kernels_used

needs_cpu_kernels = pytest.mark.skipif(cpu.ABSENCE is not None, reason=str(cpu.ABSENCE))


def test_it_prints_versions_and_why_a_back_end_is_absent(capsys):
    with mock.patch.object(cpu, "ABSENCE", "no compiler was found"):
        assert main([]) == 0
    printed = capsys.readouterr().out
    assert kk.__version__ in printed and torch.__version__ in printed
    assert re.search(r"^reference +available$", printed, re.MULTILINE)
    assert re.search(r"^cpu +unavailable: no compiler was found$", printed, re.MULTILINE)
    assert re.search(r"^triton .*available.*\n^cuda .*available", printed, re.MULTILINE)


@needs_cpu_kernels
def test_check_passes_and_runs_every_op(capsys):
    with mock.patch.object(choice, "kernels", wraps=choice.kernels) as kernels:
        assert main(["check", "--backend", "cpu"]) == 0
    ops = {op for _, op in (call.args for call in kernels.mock_calls)}
    assert ops == {"edges", "basis", "edge_sums", "rbf"}
    assert f"{4 * len(selfcheck.CASES)} passed, 0 failed, 0 skipped" in capsys.readouterr().out


@needs_cpu_kernels
def test_check_finds_back_ends_by_itself_and_skips_what_they_decline(capsys):
    def only_edges(op, *_):
        return None if op == "edges" else "not this op"

    with (
        mock.patch.object(cpu, "decline", only_edges),
        mock.patch.object(registry.triton, "ABSENCE", "left out"),
        mock.patch.object(registry.cuda, "ABSENCE", "left out"),
        mock.patch.object(registry.dense, "ABSENCE", "left out"),
        kernels_used() as used,
    ):
        assert main(["check"]) == 0
    assert used == {"cpu"}
    assert "skipped  cpu, spline basis, float32: not this op" in capsys.readouterr().out


@needs_cpu_kernels
@pytest.mark.parametrize(
    ("spoil", "symptom"),
    [(lambda gradient: gradient * 1.0001, "is off by"), (lambda _: 1 / 0, "ZeroDivisionError")],
)
def test_check_fails_on_a_wrong_or_broken_kernel(spoil, symptom, capsys):
    kernels = choice.kernels("cpu", "basis")
    backward = kernels.backward
    with mock.patch.object(kernels, "backward", lambda *a: [spoil(backward(*a)[0]), None]):
        assert main(["check", "--backend", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert re.search(f"FAILED +cpu, spline basis, float32: .*{symptom}", printed)
    assert "passed   cpu, Gaussian layer, float32" in printed


def test_the_exit_status_tells_that_a_named_back_end_is_unavailable(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "kan_kernels", "check", "--backend", "cuda"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "FAILED   cuda is unavailable" in result.stdout
