"""The plain matrix product of a group layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kan_kernels.backends.tracing import is_autocast, is_exported

# MKL, which serves `F.linear`, leaves AVX-512 unused on AMD's processors. oneDNN uses it.
_ONEDNN_IS_FASTER = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
)
_LEAST_WEIGHTS, _LEAST_ROWS, _LEAST_MULTIPLY_ADDS = 256, 128, 10**7  # that repay oneDNN's set-up


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on `(batch, in)` rows, as a 1 × 1 convolution, which torch gives to oneDNN."""
    image = rows.contiguous()[None, None].movedim(-1, 1)
    # The dilation changes no result. Without it, torch goes back to MKL on one thread.
    return F.conv2d(image, weight[..., None, None], bias, dilation=2).movedim(1, -1).flatten(0, 2)


def onednn_pays(x: Tensor, weight: Tensor) -> bool:
    """Whether `onednn_linear` is the faster way to multiply `(..., in)` by `(out, in)`."""
    if not (_ONEDNN_IS_FASTER and weight.numel() >= _LEAST_WEIGHTS) or is_exported():
        return False
    if not (x.is_cpu and x.dtype is weight.dtype is torch.float32) or x.is_nested or is_autocast(x):
        return False
    rows = x.numel() // x.shape[-1]
    return rows >= max(_LEAST_ROWS, _LEAST_MULTIPLY_ADDS // weight.numel())
