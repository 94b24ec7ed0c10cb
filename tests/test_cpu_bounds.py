"""The C++ kernels stay in bounds on any shapes and values, under AddressSanitizer too."""

import importlib.util
import math
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kan_kernels as kk
from kan_kernels import functional
from kan_kernels.accuracy import derivatives
from kan_kernels.backends.cpu import native
from kan_kernels.layers.block import KANBlock
from tests.cases import make_inputs
from tests.cuda.test_sanitizer import run_sanitized
from tests.drop_in.layers import gradients
from tests.test_conv import layers_and_images

ROOT = Path(__file__).parent.parent
WILD = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e30, 3e38, 0, 1, -1])

# Around the edges of vectors, chunks, tiles and tables.
batches = st.sampled_from([1, 2, 7, 16, 17, 33, 129, 257, 600, 1100])
widths = st.sampled_from([1, 2, 3, 5, 8, 9, 16, 17, 35, 65])
grids = st.sampled_from([1, 2, 5, 9, 10, 25, 26, 57, 121, 130, 300])
dtypes = st.sampled_from([torch.float32, torch.float64])


@pytest.fixture(autouse=True)
def sanitized_module(monkeypatch):
    if path := os.environ.get("SANITIZED_MODULE"):
        spec = importlib.util.spec_from_file_location("sanitized", path)
        monkeypatch.setattr(native, "module", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(native.module)
        native.with_torchs_threads(native.module)


def spoil(tensor):
    """Overwrite a tenth of it, and tell which rows then hold a value that is not finite."""
    values = tensor.data.view(-1)
    places = torch.randperm(len(values))[: 1 + len(values) // 10]
    values[places] = WILD[torch.randint(len(WILD), places.shape)].to(values)
    return ~tensor.isfinite().all(-1)


@settings(max_examples=120)
@given(st.tuples(batches, widths, widths, grids), st.integers(1, 5), dtypes, st.integers(0, 63))
def test_edge_kernels(shape, degree, dtype, choices):
    taper, wild_knots, gaussian, no_base, frozen_x, twice = (choices >> bit & 1 for bit in range(6))
    batch, in_features, out_features, grid = shape
    in_features = max(1, min(in_features, 100_000 // (batch * (out_features + grid))))
    torch.manual_seed(choices)
    inputs = make_inputs(batch, in_features, out_features, grid, degree, "repeated", dtype)
    x, knots, coefficients = inputs[:3]
    x.requires_grad_(not frozen_x)
    inputs[4] = None if no_base else inputs[4]
    centres = torch.linspace(-1, 1, grid + degree, dtype=dtype)
    spoiled = spoil(x)
    if wild_knots:
        spoil(knots)
        spoil(centres)

    outside = "taper" if taper else "linear"
    if gaussian:
        y = derivatives(functional.gaussian_linear, 1 + twice)(x, centres, coefficients)["y"]
    else:
        y = derivatives(lambda *t: functional.kan_linear(*t, outside=outside), 1 + twice)(*inputs)[
            "y"
        ]
        derivatives(lambda *t: functional.edge_statistics(*t, outside=outside).std)(*inputs[:5])
        derivatives(lambda x: functional.bspline_basis(x, knots, degree))(x.requires_grad_())
    assert not y[spoiled].isfinite().any()


@settings(max_examples=40)
@given(st.tuples(batches, widths, widths, grids), st.integers(1, 5), dtypes)
def test_group_block_and_fastkan_kernels(shape, degree, dtype):
    batch, in_features, out_features, grid = shape
    torch.manual_seed(degree)
    options = {"grid_size": grid, "spline_order": degree, "dtype": dtype}
    group = kk.GroupKANLayer(in_features, 2, groups=out_features, **options)
    block = KANBlock(kk.FusedKANLayer(in_features, out_features, **options))
    block.mask[-1, -1] = False
    x = torch.randn(batch, in_features, dtype=dtype)
    spoiled = spoil(x)
    centres = {"num_grids": 2 + grid % 9, "layernorm": True, "dtype": dtype}
    for layer in (group, block, kk.FusedFastKANLayer(in_features, out_features, **centres)):
        assert not gradients(layer, x)[0][spoiled].isfinite().any()


@settings(max_examples=60)
@given(batches, widths, widths, st.sampled_from([1, 2, 7, 64]), dtypes, st.integers(0, 23))
def test_global_basis_kernels(batch, in_features, out_features, degree, dtype, choices):
    no_base, frozen_x, twice = (choices >> bit & 1 for bit in range(3))
    basis = (kk.bases.Chebyshev, kk.bases.Legendre, kk.bases.Fourier)[choices >> 3](degree)
    in_features = max(1, min(in_features, 1_000_000 // (batch * out_features * basis.size)))
    torch.manual_seed(choices)
    shapes = [(batch, in_features), (in_features, basis.size, out_features)]
    shapes += [] if no_base else [(in_features, out_features)]
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    spoiled = spoil(inputs[0].requires_grad_(not frozen_x))
    compute = derivatives(lambda x, *rest: functional.basis_linear(x, basis, *rest), 1 + twice)
    assert not compute(*inputs)["y"][spoiled].isfinite().any()


@settings(max_examples=60)
@given(layers_and_images(), dtypes, st.sampled_from([1, 1, 40]))
def test_conv_kernels(case, dtype, repeats):
    layer, x = case[0].to(dtype), case[1].to(dtype).repeat_interleave(repeats, -1)
    if x.numel() * layer.coefficients.shape[2] > 500_000:
        x = x[..., : x.shape[-1] // repeats].contiguous()
    clean = layer(x)
    x = torch.cat([x, x]).contiguous()
    spoil(x[len(clean) :])
    torch.testing.assert_close(gradients(layer, x)[0][: len(clean)], clean, rtol=1e-4, atol=1e-4)


@settings(max_examples=60)
@given(batches, widths, batches, dtypes, st.booleans(), st.booleans())
def test_rbf_kernels(batch, in_features, centres, dtype, per_input, frozen_x):
    torch.manual_seed(batch)
    centres = max(1, min(centres, 300_000 // (batch * in_features)))
    shapes = [(batch, in_features), (centres, in_features), (centres, in_features)[: 1 + per_input]]
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    spoiled = spoil(inputs[0].requires_grad_(not frozen_x))
    assert derivatives(functional.rbf)(*inputs)["y"][spoiled].isnan().all()


# The sanitizer cannot see inside masked loads and gathers; the baseline build has plain ones.
@pytest.mark.skipif(sys.platform != "linux", reason="it preloads GCC's sanitizer")
@pytest.mark.parametrize("flags", [[], ["-march=native"]], ids=["baseline", "native"])
def test_under_address_sanitizer(flags, tmp_path, monkeypatch):
    library, include = tmp_path / "sanitized.so", sysconfig.get_path("include")
    subprocess.run(
        ["g++", "-std=c++17", "-Og", "-fsanitize=address", "-shared", "-fPIC", *flags]
        + ["-fvisibility=hidden", "-DKAN_MODULE=sanitized", f"-I{include}", "-o", library]
        + [ROOT / "csrc/binding.cpp", *(ROOT / "csrc/cpu").glob("*.cpp")],
        check=True,
    )
    monkeypatch.setenv("SANITIZED_MODULE", str(library))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    result = run_sanitized("-m", "pytest", "-qxs", __file__, "-k", "_kernels and not sanitizer")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "5 passed" in result.stdout
