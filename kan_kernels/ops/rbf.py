"""Radial basis functions: `(batch, in) -> (batch, centres)`."""

from typing import Any

import torch
from torch import Tensor

from kan_kernels.backends.options import RbfOptions
from kan_kernels.backends.reference import rbf as reference_rbf
from kan_kernels.ops.fused_op import FusedOp


class _Rbf(FusedOp):
    name = "rbf"
    inputs = ("x", "centres", "log_sigmas")
    options_type = RbfOptions
    reference = reference_rbf.forward
    keeps_output = True  # each profile's slope is a power of its value

    def empty_output(self, options: RbfOptions, *inputs: Any) -> Tensor:
        x, centres, _ = inputs
        return torch.empty(x.shape[0], centres.shape[0], dtype=centres.dtype, device=x.device)


rbf = _Rbf()
