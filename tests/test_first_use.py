"""The check of a GPU kernel before its first use, with the C++ kernels in the GPU's place."""

from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import kan_kernels as kk
from kan_kernels import selfcheck
from kan_kernels.backends import choice, first_use, registry
from kan_kernels.backends.cuda.configuration import configuration
from tests.cases import DTYPES
from tests.drop_in.layers import LAYERS, gradients, lively
from tests.targets import kernels_used


@pytest.fixture(autouse=True)
def checks(monkeypatch):
    """The spy on every check that is made."""
    monkeypatch.setattr(first_use, "applies", lambda name, x: name == "cpu")
    monkeypatch.setattr(first_use, "_configuration", lambda name: configuration)
    monkeypatch.setattr(first_use, "_faults", {})
    monkeypatch.setattr(choice, "_warned", set())
    with mock.patch.object(first_use, "_check", wraps=first_use._check) as spy:
        yield spy


def spoiled(op, direction, spoil):
    kernels = registry.kernels("cpu", op)
    right = getattr(kernels, direction)
    return mock.patch.object(kernels, direction, lambda *arguments: spoil(right(*arguments)))


def one_row_wrong(y):
    y[-1] *= 1.1
    return y


def no_compiler(_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", selfcheck.CASES, ids=lambda case: case.name)
def test_right_kernels_pass(checks, case, dtype):
    with kk.use_backend("cpu"):
        assert not case.mismatches(case.inputs(dtype, "cpu"))
    assert checks.call_count >= 2


def test_each_configuration_is_checked_once_on_a_small_problem(checks):
    layer = kk.FusedKANLayer(200, 300)
    with mock.patch.object(first_use, "exact_results", wraps=first_use.exact_results) as exact:
        for batch in (2000, 7, 300):
            gradients(layer, torch.randn(batch, 200))
    assert checks.call_count == 2
    for (call,), _ in exact.call_args_list:
        assert call.inputs[0].numel() < 10_000 and call.inputs[3].numel() < 10_000
    gradients(layer.double(), torch.randn(7, 200).double())
    assert checks.call_count == 4


@pytest.mark.parametrize(
    ("direction", "spoil", "symptom"),
    [
        ("forward", one_row_wrong, "other results than the reference"),
        ("forward", lambda y: y * torch.nan, "other results than the reference"),
        ("backward", lambda found: [*found[:3], found[3] * 1.01, *found[4:]], "other results"),
        ("forward", no_compiler, "Failed to find C compiler"),
    ],
)
def test_a_faulty_kernel_gives_way_with_one_warning_or_raises_if_forced(direction, spoil, symptom):
    layer, x = lively(kk.FusedKANLayer(4, 3)), torch.randn(20, 4)
    with kk.use_backend("reference"):
        expected = gradients(layer, x)
    with spoiled("edges", direction, spoil):
        with pytest.warns(UserWarning, match=symptom) as caught, kernels_used() as used:
            for _ in range(2):
                torch.testing.assert_close(gradients(layer, x), expected, rtol=1e-4, atol=1e-4)
        assert len(caught) == 1 and "dense" in used
        with kk.use_backend("cpu"), pytest.raises(RuntimeError, match=symptom):
            gradients(layer, x)


def test_the_check_leaves_random_state_alone(checks):
    layer, x = kk.FusedKANLayer(4, 3), torch.randn(20, 4)
    before = torch.get_rng_state()
    gradients(layer, x)
    assert checks.called and torch.equal(torch.get_rng_state(), before)


def under_autocast(layer, x):
    with torch.autocast("cpu"):
        return gradients(layer, x)


SURROUNDINGS = {
    "inference": lambda layer, x: torch.inference_mode()(layer)(x),
    "autocast": under_autocast,
    "hessian": lambda layer, x: torch.func.vmap(torch.func.hessian(layer))(x),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False).sum().backward(),
    "compile": lambda layer, x: gradients(torch.compile(layer, backend="aot_eager"), x),
}


@pytest.mark.parametrize("surroundings", SURROUNDINGS)
@pytest.mark.parametrize("kind", ["kan", "rbf"])
def test_the_check_passes_whatever_surrounds_the_call(checks, kind, surroundings):
    with kk.use_backend("cpu"):
        SURROUNDINGS[surroundings](LAYERS[kind](4, 3), torch.randn(5, 4))
    assert checks.called and not any(first_use._faults.values())


def test_a_trace_holds_nothing_of_the_check(checks):
    layer, x = kk.FusedKANLayer(4, 3), torch.randn(5, 4)
    first, second = (make_fx(layer)(x).code for _ in range(2))
    assert checks.call_count == 1 and first == second


def test_a_graph_capture_runs_only_kernels_that_have_passed(checks):
    layer, x = kk.FusedKANLayer(4, 3).requires_grad_(False), torch.randn(5, 4)
    capturing = mock.patch.object(first_use, "is_capturing", lambda x: True)
    with capturing, kernels_used() as used, pytest.warns(UserWarning, match="before the capture"):
        layer(x)
    assert used == {"dense"} and not checks.called
    layer(x)
    with capturing, kernels_used() as used:
        layer(x)
    assert used == {"cpu"}
