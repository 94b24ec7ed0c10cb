"""A product whose left operand is computed in its loop, which Triton 3.6 compiles to a race."""

import torch
import triton
import triton.language as tl

from tests.triton_backend.offline import describe, mock_gpu


@triton.jit
def racy_kernel(left, right, product, steps):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        computed = tl.exp(tl.load(left + step * 4096 + places)).to(tl.bfloat16)
        total = tl.dot(computed, tl.load(right + step * 4096 + places), total)
    tl.store(product + places, total)


def compile_kernel():
    values = torch.empty(1, device="meta")
    with mock_gpu(90) as launches:
        racy_kernel[(1,)](values, values.bfloat16(), values, 5, num_stages=3)
    return describe(*launches[0])
