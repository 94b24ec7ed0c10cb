"""How Python's values reach a compiled kernel."""

import sys

import pytest
import torch

from kan_kernels.backends.cpu import native


def gaussians(x, centres, log_sigmas):
    y = torch.empty(len(x), len(centres))
    sizes = (1, 4, x.shape, len(centres))
    native.module.rbf_forward(4, sizes, 0, False, (x, centres, log_sigmas), None, y)
    return y


def test_other_strides_and_dtypes_are_copied_and_the_copies_freed():
    x, centres = torch.randn(3, 9)[:, 1::2], torch.randn(4, 5).half().T
    inputs = (x, centres, torch.zeros((), dtype=torch.int32).expand(5))
    expected = torch.exp(-torch.cdist(x, centres.float()).square())
    torch.testing.assert_close(gaussians(*inputs), expected)
    before = sys.getallocatedblocks()
    for _ in range(1000):
        gaussians(*inputs)
    assert sys.getallocatedblocks() - before < 500


@pytest.mark.parametrize("count", [0, 3, 100])
def test_a_wrong_number_of_fields_is_refused(count):
    with pytest.raises(TypeError, match=f"rbf_forward takes 12 fields, got {count}"):
        native.module.rbf_forward(4, (0,) * count)
