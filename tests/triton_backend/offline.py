"""Compiles the kernels that a call would launch, for a GPU that need not be here.

It must run in a process without the interpreter.
"""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kan_kernels.backends.registry import kernels
from kan_kernels.backends.triton import tiles
from kan_kernels.backends.triton.device import Card
from kan_kernels.bases.options import EdgeOptions, RbfOptions, compute_dtype

MULTIPROCESSORS = 132


class Call(NamedTuple):
    """A forward and a backward pass of a square layer."""

    op: str
    dtype: torch.dtype
    width: int = 64
    options: EdgeOptions | RbfOptions = EdgeOptions(0, 3)
    functions: int = 8
    autocast: bool = False
    per_input: bool = True
    matmul_precision: str = "highest"
    batch: int = 65536


class Compiled(NamedTuple):
    name: str
    key: str
    programs: int
    tiles: dict
    shared_memory: int
    tensor_memory: int
    spilled: int  # bytes of each thread's stack
    instructions: set


class _Driver:
    """All that Triton asks of a driver in order to compile."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_call(call, capability):
    """Run the real launch code on meta tensors, and describe each kernel that it launches."""
    inputs = _inputs(call)
    needs = tuple(each is not None and name in _LEARNED for name, each in inputs.items())
    module = kernels("triton", call.op)
    torch.set_float32_matmul_precision(call.matmul_precision)
    with _compiling_for(capability) as found:
        y = module.forward(call.options, *inputs.values())
        kept = [y] if call.op == "rbf" else []
        module.backward(call.options, needs, y, *inputs.values(), *kept)
    return found


_LEARNED = {"x", "coefficients", "scale", "base_weight", "bias", "centres", "log_sigmas"}


def _inputs(call):
    def empty(*shape, dtype=call.dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    width, wide = call.width, compute_dtype(call.dtype)
    x = empty(call.batch, width, dtype=wide if call.autocast else call.dtype)
    edges = empty(width, width)
    if call.op == "rbf":
        return {"x": x, "centres": edges, "log_sigmas": edges if call.per_input else edges[0]}
    knots = empty(width, call.functions - call.options.basis_count(0), dtype=wide)
    weights = {"coefficients": empty(width, call.functions, width), "scale": edges}
    weights["base_weight"] = edges
    if call.op == "basis":
        return {"x": x, "knots": knots}
    if call.op == "edge_sums":
        return {"x": x, "knots": knots, **weights, "pivot": edges.to(wide)}
    factor = x if call.options.derivative else None
    return {"x": x, "factor": factor, "knots": knots, **weights, "bias": edges[0]}


@contextlib.contextmanager
def _compiling_for(capability):
    found = []

    def compile_only(function, grid):
        def run(*arguments, **settings):
            kernel = function.warmup(*arguments, grid=grid, **settings)
            found.append(_describe(kernel, grid[0], settings))

        return run

    triton.runtime.driver.set_active(_Driver(capability))
    with (
        mock.patch.object(JITFunction, "__getitem__", compile_only),
        mock.patch.object(tiles, "card", lambda device: Card(MULTIPROCESSORS, capability // 10)),
    ):
        yield found


def _describe(kernel, programs, settings):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    return Compiled(
        name=kernel.name,
        key=kernel.hash,
        programs=programs,
        tiles={name: settings[name] for name in tiles.Tiles._fields if name in settings},
        shared_memory=kernel.metadata.shared,
        tensor_memory=kernel.metadata.tmem_size or 0,
        spilled=int(re.search(r"STACK:(\d+)", usage)[1]),
        instructions=set(
            re.findall(r"^\s*(?:@\S+ )?([a-z]\w*(?:\.\w+)?)", kernel.asm["ptx"], re.M)
        ),
    )
