"""Half-precision weights on the CPU: read as they are stored, or multiplied as a dense matrix."""

from functools import partial
from unittest import mock

import pytest
import torch

from kan_kernels.accuracy import derivatives, mismatches
from kan_kernels.backends.cpu import dense
from kan_kernels.functional import gaussian_linear, kan_linear
from tests.cases import make_inputs
from tests.targets import TARGETS


@pytest.mark.parametrize("each", [each for each in TARGETS if each.name == "cpu"], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rows", [1, 20])
def test_every_stored_value_is_read_exactly(each, dtype, rows):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    coefficients = torch.stack([values, torch.zeros_like(values)])[None]
    with each.forced():
        y = kan_linear(torch.zeros(rows, 1, dtype=dtype), torch.arange(-1.0, 3)[None], coefficients)
    torch.testing.assert_close(y[-1], values, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def products(monkeypatch):
    """Makes the dense form win on any processor, in several chunks, and counts its calls."""
    monkeypatch.setattr(dense, "SPEED", 10)
    monkeypatch.setattr(dense, "_VALUES_AT_ONCE", 1)
    with mock.patch.object(dense, "_matrix", wraps=dense._matrix) as spy:
        yield spy


@pytest.mark.parametrize(
    ("options", "frozen"),
    [({}, ()), ({"outside": "taper", "base_activation": "identity"}, (2,)), ({}, (0, 3, 5))],
    ids=str,
)
def test_the_dense_form_equals_the_reference(products, options, frozen):
    inputs = make_inputs(100, 5, 260, dtype=torch.bfloat16)
    for place in frozen:
        inputs[place].requires_grad_(False)
    assert not mismatches(derivatives(partial(kan_linear, **options)), inputs)
    assert products.call_count == 2


def test_the_dense_form_of_gaussians(products):
    x, _, coefficients, *_ = make_inputs(100, 5, 260, dtype=torch.bfloat16)
    assert not mismatches(derivatives(gaussian_linear), [x, torch.linspace(-2, 2, 8), coefficients])
    assert products.call_count == 2


@pytest.mark.parametrize("value", [2000, float("nan")])
def test_far_inputs_stay_on_the_float32_kernels(products, value):
    x, *rest = make_inputs(100, 5, 260, dtype=torch.bfloat16)
    x.data[3, 1] = value
    assert kan_linear(x, *rest)[4:].isfinite().all()
    assert products.call_count == 0
