"""The choice of a back end."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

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


def test_without_the_cpu_kernels_the_dense_back_end_runs_and_says_so_once(monkeypatch):
    monkeypatch.setattr(cpu, "ABSENCE", "no compiler")
    monkeypatch.setattr(choice, "_warned", set())
    with pytest.warns(UserWarning, match="no compiler") as warnings:
        assert used_by(lambda: (step(), step())) == {"dense"}
    assert len(warnings) == 1


def test_one_threads_blocks_do_not_reach_anothers_recomputation():
    layer, x = kk.FusedKANLayer(3, 2), torch.randn(5, 3, requires_grad=True)

    def forced():
        with kk.use_backend("reference"):
            for _ in range(5):
                layer(x).sum().backward()

    def checkpointed():
        return used_by(checkpoint(layer, x, use_reentrant=False).sum().backward)

    for job in (forced, checkpointed):  # new threads number their autograd nodes alike
        with ThreadPoolExecutor(1) as thread:
            used = thread.submit(job).result()
    assert used == {"cpu"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_inside_a_checkpointed_function_is_followed_again(reentrant):
    layer, x = kk.FusedKANLayer(3, 3), torch.randn(5, 3, requires_grad=True)

    def function(x):
        with kk.use_backend("dense"):
            x = layer(x)
        return layer(x)

    with kk.use_backend("reference"):
        loss = checkpoint(function, x, use_reentrant=reentrant).sum()
    with mock.patch.object(choice, "choose", wraps=choice.choose) as choose:
        loss.backward()
    assert [c.args[0] for c in choose.call_args_list if c.args[1].op == "edges"] == ["dense"] * 2


def test_importing_loads_nothing_heavy():
    heavy = {"triton", "sympy", "matplotlib", "sklearn", "scipy", "pandas", "torch._dynamo"}
    code = f"import sys, kan_kernels; print(sorted({heavy} & set(sys.modules)))"
    root = os.path.dirname(os.path.dirname(kk.__file__))
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root) == "[]\n"
