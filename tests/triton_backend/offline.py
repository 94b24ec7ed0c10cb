"""Runs the real launch code and Triton's real JIT against a mock driver, for a GPU that is absent.

It must run in a process without the interpreter.
"""

import contextlib
import re
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from kan_kernels.backends.costs import Card
from kan_kernels.backends.registry import kernels
from kan_kernels.backends.triton import edge_plans, tiles
from tests.triton_backend import machine_code

MULTIPROCESSORS = 132
# sm_86, sm_89 and sm_120 get the tiles of sm_80, so it is held to their limit and not its own 163.
SHARED_KIB = {80: 99, 90: 227, 100: 227}


class Compiled(NamedTuple):
    """One launch, and what the machine code of its kernel shows."""

    name: str
    key: str
    programs: int
    threads: int
    shared_memory: int
    registers: int
    spilled: int  # bytes of each thread's stack
    instructions: set  # in the PTX
    races: list
    is_serialised: bool
    loop_lengths: tuple | None  # the fewest and the most instructions for each step of the wgmma

    @property
    def faults(self):
        found = []
        if self.races:
            found.append(f"{len(self.races)} instructions overwrite a running wgmma's registers")
        # The results repeat only if nothing adds to memory in an order of its own.
        if {"atom.global", "red.global"} & self.instructions:
            found.append("it uses atomics")
        if "st.global" not in self.instructions:
            found.append("it stores nothing")
        return [f"{self.name}: {fault}" for fault in found]


class _Driver:
    """All that Triton asks of a driver. Triton itself checks the limits on memory."""

    def __init__(self, capability):
        self.capability = capability
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": SHARED_KIB[capability] * 1024},
            load_binary=lambda *_: (1, 1, 0, 0, 1024),  # handles, registers, spills, most threads
            unload_module=lambda _: None,
        )

    def get_current_device(self):
        return self.capability  # Triton keeps each device's kernels apart

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, source, metadata):
        return lambda programs, *_: _launches.append((metadata, programs))


_launches = []


@contextlib.contextmanager
def mock_gpu(capability):
    """Inside, launches compile and load their kernels, and are recorded in place of running."""
    triton.runtime.driver.set_active(_Driver(capability))
    edge_plans.plan_forward.cache_clear()
    edge_plans.plan_backward.cache_clear()
    _launches.clear()
    card = Card(MULTIPROCESSORS, divmod(capability, 10))
    with mock.patch.object(tiles, "card", lambda device: card):
        yield _launches


def compile_call(call, capability, needs=None):
    """Describe each launch of a forward and a backward pass."""
    inputs, module = call.inputs(), kernels("triton", call.op)
    torch.set_float32_matmul_precision("high" if call.tf32 else "highest")
    with mock_gpu(capability) as launches:
        y = module.forward(call.options, *inputs)
        module.backward(call.options, needs or call.needs(), y, *inputs, *[y][: call.op == "rbf"])
    return [describe(*launch) for launch in launches]


def describe(metadata, programs):
    files = triton.runtime.cache.get_cache_manager(metadata.hash)
    with open(files.get_file(f"{metadata.name}.cubin"), "rb") as binary:
        cubin = binary.read()
    with open(files.get_file(f"{metadata.name}.ptx")) as text:
        instructions = set(re.findall(r"^\s*(?:@\S+ )?([a-z]\w*(?:\.\w+)?)", text.read(), re.M))
    code = machine_code.disassemble(cubin) if "wgmma.mma_async" in instructions else []
    return Compiled(
        *(metadata.name, metadata.hash, programs, 32 * metadata.num_warps, metadata.shared),
        *machine_code.resources(cubin),
        instructions,
        machine_code.register_races(code),
        machine_code.is_serialised(code),
        machine_code.product_loop_lengths(code),
    )
