"""The calls of the report's first parts, made against a mock driver to compile their kernels."""

from collections.abc import Callable
from functools import partial
from unittest import mock

import torch

import kan_kernels as kk
from benchmarks.case import Setting, training
from benchmarks.compare import models
from benchmarks.gpu_report.parts import HEADLINE, OTHER_SPLINES
from benchmarks.spline_cases import spline_layer
from kan_kernels.backends import triton
from kan_kernels.ops.checks import FLOAT_DTYPES
from kan_kernels.selfcheck import CASES, Case
from tests.triton_backend.offline import mock_gpu

_ROWS = 2  # no kernel depends on the batch


def _self_check(case: Case, dtype: torch.dtype) -> None:
    case.mismatches(case.inputs(dtype, "cpu"))  # nothing runs, so its verdict means nothing


def _spline(dtype: str, _batch: int, in_features: int, out_features: int, grid: int) -> None:
    setting = Setting("cpu", getattr(torch, dtype))
    in_features = min(in_features, 256)  # more inputs run the same kernels
    layer = spline_layer(setting, _ROWS, in_features, out_features, grid)
    training(layer, setting.uniform(_ROWS, in_features))()


def _network(family: str, dtype: torch.dtype, width: int) -> None:
    """On the digits' shapes. The other tasks differ only in their first and last layers."""
    network = models.build(family, [64, width, width, 10], 5).to(dtype)
    training(network, torch.ones(_ROWS, 64, dtype=dtype))()


WORKLOADS: dict[str, Callable[[], None]] = {
    **{f"{each.name}, {d}": partial(_self_check, each, d) for each in CASES for d in FLOAT_DTYPES},
    **{str(layer): partial(_spline, *layer) for layer in HEADLINE + OTHER_SPLINES},
    **{
        f"{family}, {dtype}": partial(_network, family, dtype, width)
        for family in ("KAN", "FastKAN", "MRBFN")
        for dtype, width in [(torch.float32, 32), (torch.bfloat16, 256)]
    },
}


def compile_workload(name: str, capability: int) -> str:
    with (
        mock_gpu(capability),
        mock.patch.object(triton, "decline", lambda *_: None),
        kk.use_backend("triton"),
    ):
        WORKLOADS[name]()
    return name
