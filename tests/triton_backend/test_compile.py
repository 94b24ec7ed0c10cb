"""Every tile that the rule can pick compiles for real GPUs, and fits them."""

import functools
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from kan_kernels.backends.triton import tiles  # noqa: E402
from kan_kernels.bases.options import (  # noqa: E402
    GAUSSIAN,
    LINEAR_SPLINE,
    TAPERED_SPLINE,
    EdgeOptions,
    RbfOptions,
)
from tests.triton_backend.offline import MULTIPROCESSORS, Call, compile_call  # noqa: E402

# sm_86, sm_89 and sm_120 get the tiles of sm_80, so it is held to their limit and not its own 163.
SHARED_KIB = {80: 99, 90: 227, 100: 227}
TENSOR_MEMORY_COLUMNS = 512

MAIN = {
    "narrow": Call("edges", torch.bfloat16, 64),
    "medium": Call("edges", torch.bfloat16, 128),
    "wide": Call("edges", torch.bfloat16, 256),
    "float16": Call("edges", torch.float16, autocast=True),
    "float32": Call("edges", torch.float32),
}
EACH_TILE = MAIN | {
    "float64": Call("edges", torch.float64),
    "basis": Call("basis", torch.float32),
    "sums": Call("edge_sums", torch.float32),
    "sums-float64": Call("edge_sums", torch.float64),
    "rbf-differences": Call("rbf", torch.float32, 16, RbfOptions(1)),
    "rbf-expanded": Call("rbf", torch.float32, 64, RbfOptions(0)),
}
# Branches of the kernels that the calls above leave out.
OTHER_FORMS = {
    "fine": Call("edges", torch.bfloat16, functions=23),
    "gaussian-tf32": Call(
        "edges", torch.float32, options=EdgeOptions(GAUSSIAN, 0), matmul_precision="high"
    ),
    "derivative": Call("edges", torch.float32, options=EdgeOptions(TAPERED_SPLINE, 2, 0, 2)),
    "fine-sums": Call("edge_sums", torch.float16, 1, EdgeOptions(LINEAR_SPLINE, 1), 12),
    # Triton makes a constant of a size of 1.
    "one-edge": Call("edges", torch.float32, 1, EdgeOptions(LINEAR_SPLINE, 1), 2),
    "one-centre": Call("rbf", torch.float64, 1, RbfOptions(0)),
    "rbf-one-width": Call("rbf", torch.bfloat16, 20, RbfOptions(2), per_input=False),
}
CALLS = EACH_TILE | OTHER_FORMS


@pytest.fixture(scope="module")
def compiled():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()  # starts the process
        yield functools.cache(lambda *request: pool.submit(compile_call, *request).result())


def products(kernels):
    return [kernel for kernel in kernels if kernel.tiles]


@pytest.mark.parametrize(
    ("name", "capability"),
    [(name, capability) for capability in SHARED_KIB for name in EACH_TILE]
    + [(name, 90) for name in OTHER_FORMS],
)
def test_kernels_fit_the_card(compiled, name, capability):
    kernels = compiled(CALLS[name], capability)
    assert len(kernels) >= 2
    for kernel in kernels:
        assert kernel.shared_memory <= SHARED_KIB[capability] * 1024, kernel.name
        assert kernel.tensor_memory <= TENSOR_MEMORY_COLUMNS, kernel.name
        # The results repeat only if nothing adds to memory in an order of its own.
        assert not {"atom.global", "red.global"} & kernel.instructions, kernel.name
        assert "st.global" in kernel.instructions, kernel.name


def test_the_calls_reach_every_tile(compiled):
    requests = itertools.product(EACH_TILE.values(), SHARED_KIB)
    used = [kernel.tiles for request in requests for kernel in compiled(*request)]
    named = [each for each in vars(tiles).values() if isinstance(each, tiles.LayerTiles)]
    for group in (*named, *tiles.LAYER_TILES.values()):
        for each in group:
            assert each._asdict() in used


@pytest.mark.parametrize("name", MAIN)
def test_main_products_suit_hopper(compiled, name):
    kernels = products(compiled(MAIN[name], 90))
    assert len(kernels) == 3
    for kernel in kernels:
        assert "wgmma.mma_async" in kernel.instructions, kernel.name
        assert kernel.spilled <= 16, kernel.name  # a few registers come and go with the compiler
        assert kernel.programs >= MULTIPROCESSORS, kernel.name


@pytest.mark.parametrize("name", ["narrow", "basis", "sums", "rbf-expanded"])
def test_a_new_batch_size_compiles_nothing(compiled, name):
    def keys(batch):
        return [kernel.key for kernel in compiled(CALLS[name]._replace(batch=batch), 90)]

    assert keys(1) == keys(1001) == keys(65536)
