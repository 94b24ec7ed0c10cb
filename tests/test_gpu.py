"""What only a real GPU can show, for each back end that runs there."""

import dataclasses
from unittest import mock

import pytest
import torch

import kan_kernels as kk
from kan_kernels.accuracy import FLOOR_ULPS, derivatives, mismatches
from kan_kernels.backends import registry
from kan_kernels.backends.forcing import forced_backend
from kan_kernels.bases.options import GAUSSIAN, EdgeOptions, RbfOptions
from kan_kernels.ops.basis import basis
from kan_kernels.ops.edges import edges
from kan_kernels.ops.rbf import rbf
from kan_kernels.selfcheck import CASES, CUBIC, Case
from tests.cases import DTYPES, make_inputs
from tests.targets import Target, kernels_used

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
each_op = pytest.mark.parametrize(
    "case", {case.op: case for case in reversed(CASES)}.values(), ids=lambda case: case.op.name
)

DEVICE = "cuda"
INDEX_LIMIT = 2**31
REPEATS = 50


@pytest.fixture(params=[Target(name, DEVICE) for name in ("triton", "cuda", "dense")], ids=str)
def gpu(request):
    with request.param.forced():
        yield request.param


def prepare(gpu, case, dtype=torch.float32, device=None):
    inputs = case.inputs(dtype, device or DEVICE)
    reason = case.refusal(gpu.name, inputs)
    if reason:
        pytest.skip(reason)
    return inputs


def step(case, inputs):
    """The output and the gradients, with no copy from the host and no graph left alive."""
    y = case.run(*inputs)
    leaves = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    return y.detach(), *torch.autograd.grad(y, leaves, y.detach().cos())


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@each_case
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(gpu, case, dtype):
    """Triton's interpreter cannot show bfloat16, nor what tensor cores round."""
    inputs = prepare(gpu, case, dtype)
    with gpu.running():
        assert not case.mismatches(inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(gpu, dtype):
    def layer(*inputs):
        with torch.autocast(DEVICE, dtype):
            return kk.functional.kan_linear(*(tensor.to(inputs[1].dtype) for tensor in inputs))

    gpu.require("edges", dtype)
    # The layer gets float32 tensors. Their leaves are half, which sets the tolerance.
    inputs = make_inputs(300, 20, 72, dtype=dtype, device=DEVICE)
    assert layer(*inputs).dtype is dtype
    with gpu.running():
        assert not mismatches(derivatives(layer), inputs)


@each_op
def test_a_side_stream(gpu, case):
    inputs = prepare(gpu, case)
    expected = step(case, inputs)
    x, stream = inputs[0].detach(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with gpu.running(), torch.cuda.stream(stream):
        late = torch.zeros_like(x)
        step(case, [late.clone().requires_grad_(), *inputs[1:]])  # allocating could synchronise
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would still see zeros
        found = step(case, [late.copy_(x).requires_grad_(), *inputs[1:]])
    stream.synchronize()
    assert_identical(found, expected)


@each_op
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_device_that_is_not_current(gpu, case):
    inputs = prepare(gpu, case, device="cuda:1")
    with gpu.running(), torch.cuda.device(0):
        assert not case.mismatches(inputs)
        assert torch.cuda.current_device() == 0


@each_op
def test_graph_capture(gpu, case):
    inputs = prepare(gpu, case)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(case, inputs)
    with gpu.running(), torch.cuda.graph(graph, stream=stream):
        captured = step(case, inputs)
    for _ in range(2):
        inputs[0].detach().normal_()
        case.op.check(case.options, inputs).detach().mul_(1.25)
        graph.replay()
        assert_identical(captured, step(case, inputs))


@pytest.mark.parametrize(
    ("case", "row_length"),
    [
        (Case("x of edges", edges, CUBIC, (100, 64, 16), 12), 64),
        (Case("y of edges", edges, CUBIC, (100, 2, 128), 12), 128),
        (Case("y of basis", basis, CUBIC, (100, 8, 0), 12), 64),
        (Case("y of rbf", rbf, RbfOptions(0), (100, 4, 512)), 512),
    ],
    ids=lambda value: getattr(value, "name", "long"),
)
def test_rows_past_two_to_the_31_elements(gpu, case, row_length):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 12 * INDEX_LIMIT:
        pytest.skip("it needs 24 GiB of free GPU memory")

    def last_rows(x, *rest):
        # The leading rows get no gradient, so the reference can leave them out.
        leading = 0 if forced_backend() == "reference" else INDEX_LIMIT // row_length
        y = case.run(torch.cat([x.new_zeros(leading, x.shape[1]), x]), *rest)
        return y[leading:].clone()

    inputs = prepare(gpu, case, torch.float16)
    with gpu.running():
        assert not mismatches(derivatives(last_rows), inputs)


@each_op
def test_a_long_batch_is_accurate_and_repeats_bit_for_bit(gpu, case):
    case = dataclasses.replace(case, shape=(200_000, *case.shape[1:]), order=1)
    inputs = prepare(gpu, case)
    with gpu.running():
        assert_identical(step(case, inputs), step(case, inputs))
        assert not case.mismatches(inputs)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.bfloat16, "highest"), (torch.float16, "highest"), (torch.float32, "high")],
    ids=["bfloat16", "float16", "tf32"],
)
@pytest.mark.parametrize(
    ("options", "knot_count"),
    [(CUBIC, 12), (CUBIC, 27), (EdgeOptions(GAUSSIAN, 0), 16)],
    ids=["grid-5", "grid-20", "gaussian"],
)
def test_a_large_layer_repeats_under_load(options, knot_count, dtype, precision):
    """A race with a running product shows only now and then, and only on a busy card."""
    case = Case("", edges, options, (16384, 256, 256), knot_count)
    inputs, before = case.inputs(dtype, DEVICE), torch.get_float32_matmul_precision()
    results = derivatives(case.run)
    with kk.use_backend("reference"):
        exact = results(*(each if each is None else each.double() for each in inputs))
    torch.set_float32_matmul_precision(precision)
    try:
        with kk.use_backend("triton"):
            found, first = results(*inputs), step(case, inputs)
            for _ in range(REPEATS):
                assert_identical(step(case, inputs), first)
    finally:
        torch.set_float32_matmul_precision(before)
    eps = torch.finfo(torch.float16 if dtype is torch.float32 else dtype).eps
    for name, truth in exact.items():
        assert (found[name] - truth).abs().max() <= FLOOR_ULPS * eps * truth.abs().max(), name


@each_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_works_without_the_cuda_kernels(case, dtype):
    with mock.patch.object(registry.cuda, "ABSENCE", "left out"), kernels_used() as used:
        assert not case.mismatches(case.inputs(dtype, DEVICE))
    assert "cuda" not in used


def test_the_automatic_choice_compiles():
    layer = kk.FusedKANLayer(3, 5, device=DEVICE)
    x = torch.randn(50, 3, device=DEVICE)
    with kernels_used() as used:
        expected = layer(x)
        found = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    assert len(used) == 1
    assert_identical(found, expected)
