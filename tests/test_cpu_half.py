"""Half-precision weights on the CPU are read as they are stored."""

import pytest
import torch

from kan_kernels.functional import kan_linear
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
