"""How Python's values reach a compiled kernel."""

import sys

import pytest
import torch

from kan_kernels.backends.cpu import native
from kan_kernels.backends.tracing import PLAIN_TYPES


def gaussians(x, centres, log_sigmas):
    y = torch.empty(len(x), len(centres))
    sizes = (1, 4, x.shape, len(centres))
    native.module.rbf_forward(4, sizes, 0, False, (x, centres, log_sigmas), y)
    return y


def layout(*tensors):
    return native.module.layout(PLAIN_TYPES, tensors)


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
    with pytest.raises(TypeError, match=f"rbf_forward takes 11 fields, got {count}"):
        native.module.rbf_forward(4, (0,) * count)


def test_a_layout_tells_shapes_and_dtypes_apart_but_not_values_or_strides():
    x = torch.zeros(2, 3)
    assert layout(x, None) == layout(torch.nn.Parameter(torch.ones(3, 2).T), None)
    others = [x, x.T, x.flatten(), x.half(), x.bfloat16(), x.int(), x[0, 0], None]
    assert len({layout(each) for each in others} | {layout(x, None), layout(None, x)}) == 10


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_only_ordinary_tensors_have_a_layout():
    x = torch.zeros(2, 3)
    subclass = x.as_subclass(type("Subclass", (torch.Tensor,), {}))
    nested, many_axes = torch.nested.nested_tensor([x, x]), torch.zeros((1,) * 63)
    for value in (x.numpy(), x.to("meta"), x.to_sparse(), subclass, nested, many_axes):
        assert layout(x, value) is None
