"""Which back end takes CUDA tensors. Fake tensors stand in for real ones."""

import contextlib
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from kan_kernels.backends import choice, costs, cuda, first_use, triton
from kan_kernels.backends.cuda import native
from kan_kernels.backends.interface import KernelCall
from kan_kernels.bases.options import LINEAR_SPLINE, EdgeOptions, RbfOptions
from tests.cases import DTYPES

H100, T4 = costs.Card(132, (9, 0)), costs.Card(40, (7, 5))


@pytest.fixture(autouse=True)
def both_installed():
    with (
        mock.patch.object(cuda, "ABSENCE", None),
        mock.patch.multiple(triton, ABSENCE=None, decline=lambda *_: None),
    ):
        yield


def chosen(op, x_shape, weights_shape, dtype=torch.float32, card=H100):
    with FakeTensorMode():
        x, weights = (
            torch.empty(s, dtype=dtype, device="cuda:0") for s in (x_shape, weights_shape)
        )
    options = RbfOptions(0) if op == "rbf" else EdgeOptions(LINEAR_SPLINE, 3)
    with (
        mock.patch.object(torch.cuda, "is_available", lambda: True),
        mock.patch.object(costs, "card", lambda _: card),
        mock.patch.object(first_use, "fault", lambda *_: None),
    ):
        return choice.choose(choice.AUTO, KernelCall(op, options, x, weights, ()))


@contextlib.contextmanager
def gpu(error=None):
    """A GPU on which the module's probe fails with that error."""
    cuda._probe.cache_clear()
    with mock.patch.object(native, "launch", side_effect=error) as launch:
        yield launch
    cuda._probe.cache_clear()


@pytest.mark.parametrize(
    ("batch", "weights", "dtype", "expected"),
    [
        (65536, (256, 8, 256), torch.bfloat16, "triton"),
        (65536, (64, 8, 64), torch.float32, "triton"),
        (65536, (64, 53, 64), torch.bfloat16, "triton"),
        (65536, (64, 53, 64), torch.float32, "cuda"),
        (65536, (64, 103, 64), torch.bfloat16, "cuda"),
        (65536, (64, 53, 64), torch.float64, "cuda"),
        (8192, (4096, 8, 4096), torch.bfloat16, "dense"),
        (8192, (4096, 8, 4096), torch.float32, "triton"),
        (1000, (2, 8, 5), torch.float64, "cuda"),
        (65536, (512, 8, 1), torch.float32, "cuda"),
        (256, (64, 8, 64), torch.float32, "cuda"),
    ],
    ids=str,
)
def test_the_rule_for_edges(batch, weights, dtype, expected):
    with gpu():
        assert chosen("edges", (batch, weights[0]), weights, dtype) == expected


@pytest.mark.parametrize(("count", "expected"), [(8, "cuda"), (3000, "cuda"), (3001, "dense")])
def test_a_t4_takes_the_cuda_kernels_that_fit_it(count, expected):
    with gpu(), mock.patch.object(triton, "ABSENCE", "the card is too old"):
        assert chosen("edges", (9, 2), (2, count, 2), card=T4) == expected


def test_only_narrow_rbf_layers_take_cuda():
    with gpu() as probe:
        assert [chosen("rbf", (9, n), (5, n)) for n in (2, 16, 17)] == ["cuda", "cuda", "triton"]
    probe.assert_called_once_with("probe", 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_gpu_that_the_build_does_not_cover_takes_another_back_end(dtype):
    with gpu(RuntimeError("no kernel image is available")):
        assert chosen("edges", (9, 2), (2, 8, 2), dtype) == "triton"
        assert "no kernel image" in cuda.device_obstacle(torch.device("cuda:0"))
        with mock.patch.object(triton, "ABSENCE", "not installed"):
            assert chosen("edges", (9, 2), (2, 8, 2), dtype) == "dense"


def test_a_launch_makes_its_device_current_and_takes_that_stream():
    steps = mock.MagicMock()
    stand_ins = {"current_device": lambda: 0, "current_stream": lambda device: 700 + device}
    with (
        mock.patch.multiple(native, module=steps, **stand_ins),
        mock.patch.object(torch.cuda, "device", steps.device),
    ):
        native.launch("kernel", 0, 5)
        native.launch("kernel", 1, 6)
    assert steps.mock_calls == [
        mock.call.kernel(0, 700, 5),
        mock.call.device(1),
        mock.call.device().__enter__(),
        mock.call.kernel(0, 701, 6),
        mock.call.device().__exit__(None, None, None),
    ]
