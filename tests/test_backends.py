"""The choice of a back end."""

import os
import subprocess
import sys
import threading

import pytest
import torch

import kan_kernels as kk
from kan_kernels.backends import choice, cpu
from tests.targets import TARGETS, kernels_used


def used_by(function):
    with kernels_used() as used:
        function()
    return used


def step():
    kk.FusedKANLayer(2, 2)(torch.randn(3, 2)).sum().backward()


def test_the_compiled_and_triton_back_ends_are_under_test():
    assert {"cpu", *["triton"] * (sys.platform == "linux")} <= {target.name for target in TARGETS}


def test_cpu_tensors_run_on_the_cpu_kernels():
    assert used_by(step) == {"cpu"}


def test_blocks_nest_and_belong_to_their_thread():
    with kk.use_backend("reference"):
        with kk.use_backend(None):
            assert used_by(step) == {"cpu"}
        assert not used_by(step)
        thread = threading.Thread(target=step)
        assert used_by(lambda: (thread.start(), thread.join())) == {"cpu"}
    assert used_by(step) == {"cpu"}


def test_backward_stays_on_the_back_end_of_its_forward():
    y = kk.FusedKANLayer(2, 2)(torch.randn(3, 2))
    with kk.use_backend("reference"):
        assert used_by(y.sum().backward) == {"cpu"}


def test_a_forced_back_end_raises_rather_than_falls_back():
    with kk.use_backend("cuda"), pytest.raises(RuntimeError, match="'cuda' back end cannot serve"):
        step()
    layer = kk.FusedKANLayer(2, 2)
    layer.knots.requires_grad_()
    with kk.use_backend("cpu"), pytest.raises(RuntimeError, match="knots require a gradient"):
        layer(torch.randn(3, 2))
    with pytest.raises(ValueError, match="got 'gpu'"), kk.use_backend("gpu"):
        pass


def test_without_the_cpu_kernels_the_reference_runs_and_says_so_once(monkeypatch):
    monkeypatch.setattr(cpu, "ABSENCE", "no compiler")
    choice._warn_of_slow_cpu.cache_clear()
    with pytest.warns(UserWarning, match="no compiler") as warnings:
        assert not used_by(lambda: (step(), step()))
    assert len(warnings) == 1


def test_importing_loads_nothing_heavy():
    heavy = {"triton", "sympy", "matplotlib", "sklearn", "scipy", "pandas", "torch._dynamo"}
    code = f"import sys, kan_kernels; print(sorted({heavy} & set(sys.modules)))"
    root = os.path.dirname(os.path.dirname(kk.__file__))
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root) == "[]\n"
