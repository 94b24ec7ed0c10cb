"""`autotune`, on the two CPU back ends and a clock that the test controls."""

import threading
from unittest import mock

import pytest
import torch

import kan_kernels as kk
from kan_kernels.backends import tuning
from tests.drop_in.layers import LAYERS, gradients, lively
from tests.targets import kernels_used


@pytest.fixture(autouse=True)
def no_winners(monkeypatch):
    monkeypatch.setattr(tuning, "winners", {})


@pytest.fixture
def clock(monkeypatch):
    """Says that the dense back end is the faster one for batches above 64."""
    spy = mock.Mock(side_effect=lambda name, call: 1 + ((name == "dense") != (len(call.x) > 64)))
    monkeypatch.setattr(tuning, "_seconds", spy)
    return spy


def used_for(layer, batch):
    with kernels_used() as used:
        gradients(layer, torch.randn(batch, layer.in_features))
    return "dense" if "dense" in used else used.pop()


def test_the_winner_is_kept_for_its_size_after_the_block(clock):
    layer = kk.FusedKANLayer(4, 3)
    with kk.autotune():
        assert (used_for(layer, 100), used_for(layer, 50)) == ("dense", "cpu")
        clock.reset_mock()
        assert (used_for(layer, 128), used_for(layer, 33)) == ("dense", "cpu")
    assert used_for(layer, 65) == "dense"
    assert used_for(layer, 129) == used_for(kk.FusedKANLayer(4, 5), 100) == "cpu"
    assert not clock.called


def test_a_forced_back_end_and_other_threads_are_not_tuned(clock):
    layer = kk.FusedKANLayer(4, 3)
    with kk.autotune():
        with kk.use_backend("cpu"):
            assert used_for(layer, 100) == "cpu"
        thread = threading.Thread(target=layer, args=[torch.randn(100, 4)])
        thread.start(), thread.join()
    assert not clock.called


def test_a_compiled_layer_is_tuned_for_each_size_that_it_meets(clock):
    layer = torch.compile(kk.FusedKANLayer(4, 3), dynamic=True, fullgraph=True, backend="aot_eager")
    with kk.autotune():
        assert (used_for(layer, 100), used_for(layer, 50)) == ("dense", "cpu")


@pytest.mark.parametrize("kind", LAYERS)
def test_real_timing_changes_neither_results_nor_random_state(kind):
    layer, x = lively(LAYERS[kind](4, 3)).double(), torch.randn(30, 4).double()
    expected, state = gradients(layer, x), torch.get_rng_state()
    with kk.autotune():
        torch.testing.assert_close(gradients(layer, x), expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert bool(tuning.winners) is (kind != "group")  # its C++ kernel has no rival
