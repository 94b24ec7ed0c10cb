"""No kernel touches memory outside its arguments: a memory checker for the interpreter."""

from unittest import mock

import numpy as np
import pytest
import torch

from kan_kernels.backends import triton as backend
from kan_kernels.backends.registry import kernels
from kan_kernels.bases.options import GAUSSIAN, EdgeOptions, RbfOptions
from tests.cases import make_inputs
from tests.triton_backend.calls import FIELDS

interpreter = pytest.importorskip("triton.runtime.interpreter")
pytestmark = pytest.mark.skipif(not backend.INTERPRETED, reason="compute-sanitizer does this")
batches = pytest.mark.parametrize("batch", [0, 3])


@pytest.fixture(autouse=True)
def checked():
    spans, accesses = [], []
    builder, run = interpreter.interpreter_builder, interpreter.GridExecutor.__call__

    def run_checked(executor, *arguments, **settings):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        spans[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]
        return run(executor, *arguments, **settings)

    def checking(name, mask_place):
        access = getattr(builder, name)

        def checked_access(pointers, *rest):
            addresses = pointers.data[rest[mask_place].data.astype(bool)]
            assert any(np.all((low <= addresses) & (addresses < high)) for low, high in spans)
            accesses.append(name)
            return access(pointers, *rest)

        return mock.patch.object(builder, name, checked_access)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", run_checked),
        checking("create_masked_load", 0),
        checking("create_masked_store", 1),
    ):
        yield
    assert len(set(accesses)) == 2


def both_passes(op, options, *inputs):
    module = kernels("triton", op)
    with torch.no_grad():
        y = module.forward(options, *inputs)
        needs = FIELDS[op]._make(each is not None and each.requires_grad for each in inputs)
        module.backward(options, needs, y, *inputs, *([y] if op == "rbf" else []))


@batches
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("basis", "grid"), [(0, 1), (0, 7), (1, 7), (GAUSSIAN, 7)])
def test_splines_and_gaussians(basis, grid, dtype, batch):
    x, knots, coefficients, scale, base, bias = make_inputs(batch, 1, 3, grid, 2, dtype=dtype)
    options = EdgeOptions(basis, 0 if basis == GAUSSIAN else 2)
    if basis == GAUSSIAN:
        knots = knots[:, :-3].clone()
    factor = x.detach() if dtype is torch.float32 else None
    both_passes("edges", options, x, factor, knots, coefficients, scale, base, bias)
    if dtype is torch.float32:
        both_passes("basis", options, x, knots)
        both_passes("edge_sums", options, x, knots, coefficients, scale, base, scale.detach())


@batches
@pytest.mark.parametrize("per_input", [False, True])
@pytest.mark.parametrize("in_features", [2, 17])
def test_rbf(in_features, per_input, batch):
    centres = (100 * torch.randn(3, in_features)).requires_grad_()
    x = (centres.detach()[:batch] + 0.1).requires_grad_()  # near enough to be recomputed
    log_sigmas = torch.zeros(centres.shape if per_input else (3,), requires_grad=True)
    both_passes("rbf", RbfOptions(0), x, centres, log_sigmas)
