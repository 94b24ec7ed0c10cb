"""Compiles the kernels that a call would launch, for a GPU that need not be here.

It must run in a process without the interpreter.
"""

import contextlib
import re
import subprocess
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kan_kernels.backends.triton import tiles
from kan_kernels.backends.triton.device import Card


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


@contextlib.contextmanager
def compiling_for(capability):
    """Turns each launch into a compilation, and collects `(kernel, programs)`. Use meta tensors."""
    launches = []

    def compile_only(kernel, grid):
        def run(*arguments, **settings):
            launches.append((kernel.warmup(*arguments, grid=grid, **settings), grid[0]))

        return run

    triton.runtime.driver.set_active(_Driver(capability))
    with (
        mock.patch.object(JITFunction, "__getitem__", compile_only),
        mock.patch.object(tiles, "card", lambda device: Card(132, capability // 10)),
        torch.device("meta"),
    ):
        yield launches


def inspect(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.check_output(command, text=True)


def registers_and_stack(kernel):
    """Registers per thread, and the bytes that did not fit in them."""
    return tuple(
        map(int, re.search(r"REG:(\d+) STACK:(\d+)", inspect(kernel, "-res-usage")).groups())
    )
