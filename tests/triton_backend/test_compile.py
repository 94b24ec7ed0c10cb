"""The main kernels as compiled for Hopper. `make scan-triton` covers the other calls and cards."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

triton = pytest.importorskip("triton")

from kan_kernels.backends.triton import tiles  # noqa: E402
from kan_kernels.backends.triton.configuration import configuration  # noqa: E402
from tests.triton_backend import racy  # noqa: E402
from tests.triton_backend.calls import ARITHMETIC, OTHER_OPS  # noqa: E402
from tests.triton_backend.offline import MULTIPROCESSORS, compile_call  # noqa: E402

NARROW = ARITHMETIC["narrow"]
IS_OLDEST = triton.__version__.startswith("3.6.")


@pytest.fixture(scope="module")
def compiler():
    """A process without the interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()  # starts the process
        yield pool


@pytest.fixture(scope="module")
def compiled(compiler):
    return functools.cache(
        lambda call, needs=None: compiler.submit(compile_call, call, 90, needs).result()
    )


def keys(kernels):
    return [kernel.key for kernel in kernels]


@pytest.mark.parametrize("name", ARITHMETIC)
def test_a_training_step_suits_hopper(compiled, name):
    pack, *products = compiled(ARITHMETIC[name])
    assert len(products) == 3
    assert not pack.faults
    for kernel in products:
        assert not kernel.faults
        assert "wgmma.mma_async" in kernel.instructions, kernel.name
        assert not kernel.is_serialised, kernel.name
        # Newer versions ask ptxas for a simpler register allocator.
        assert kernel.spilled <= (0 if IS_OLDEST else 32), kernel.name
        assert kernel.programs >= MULTIPROCESSORS, kernel.name


def test_instructions_for_each_point(compiled):
    """All those in the loop count, also the activation's, the loads and the products."""
    _, forward, weight_gradient, _ = compiled(NARROW)
    tile = tiles.NARROW.forward
    for kernel in (forward, weight_gradient):
        even, uneven = (n * kernel.threads / (tile.rows * tile.inputs) for n in kernel.loop_lengths)
        assert even < 80 and uneven < 120, kernel.name


@pytest.mark.parametrize(("batch", "in_features", "outputs"), [(512, 784, 64), (2, 4096, 4096)])
def test_few_rows_fill_the_card(compiled, batch, in_features, outputs):
    call = NARROW._replace(batch=batch, in_features=in_features, outputs=outputs)
    pack, forward, _sum_of_parts, *backward = compiled(call)
    for kernel in (pack, forward, *backward):
        assert kernel.programs >= MULTIPROCESSORS, kernel.name


@pytest.mark.parametrize("call", [NARROW, OTHER_OPS["basis"]], ids=["edges", "basis"])
def test_calls_with_one_configuration_share_their_kernels(compiled, call):
    def key(call):
        return configuration(call.op, call.options, call.inputs())

    for batch, in_features, outputs in [(1, 1, 16), (1001, 9, 48)]:
        other = call._replace(batch=batch, in_features=in_features, outputs=outputs)
        assert key(other) == key(call)
        assert keys(compiled(other)) == keys(compiled(call))


def test_fewer_gradients_compile_nothing(compiled):
    every = NARROW.needs()
    only_x = every._make(name == "x" for name in every._fields)
    for needs in (only_x, every._replace(x=False)):
        assert keys(compiled(NARROW, needs)) == keys(compiled(NARROW))


@pytest.mark.skipif(not IS_OLDEST, reason="later versions do not compile this race")
def test_the_scan_finds_the_race_that_triton_3_6_compiles(compiler):
    (fault,) = compiler.submit(racy.compile_kernel).result().faults
    assert "overwrite a running wgmma's registers" in fault
