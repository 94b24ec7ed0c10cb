"""Compile every call of `calls.py` for GPUs that are absent, and search its machine code.

The exit status is 1 if any kernel fails to compile, does not fit its card or has a fault.
"""

import argparse
import fnmatch
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
import triton

from tests.triton_backend.calls import every_call
from tests.triton_backend.offline import compile_call


def scan(request):
    """Whether the call passed, and a line that describes it."""
    name, call, capability = request
    try:
        kernels = compile_call(call, capability)
    except Exception as error:  # one broken kernel must not hide the others
        return False, f"FAILED {name}:{capability}: {type(error).__name__}: {error}"
    faults = [fault for kernel in kernels for fault in kernel.faults]
    figures = "; ".join(
        f"{kernel.name.removesuffix('_kernel')} {kernel.registers}+{kernel.spilled}"
        f" {kernel.shared_memory // 1024}K {kernel.loop_lengths or ''}"
        + " serialised"
        * kernel.is_serialised
        for kernel in kernels
    )
    verdict = "FAILED" if faults else "passed"
    return not faults, "\n    ".join([f"{verdict} {name}:{capability}: {figures}", *faults])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        default=["*"],
        help='calls by name and capability, as in "narrow*:90"',
    )
    parser.add_argument(
        "--full", action="store_true", help="every basis with every product and card"
    )
    arguments = parser.parse_args()
    requests = [
        (name, call, capability)
        for name, call, capability in every_call(arguments.full)
        if any(fnmatch.fnmatch(f"{name}:{capability}", each) for each in arguments.patterns)
    ]
    print(f"Triton {triton.__version__}. Each kernel: registers+spilled bytes, shared memory, loop")
    os.environ["TRITON_INTERPRET"] = "0"
    passed = 0
    workers, context = torch.get_num_threads(), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context) as pool:
        for is_sound, line in pool.map(scan, requests):
            passed += is_sound
            print(line, flush=True)
    print(f"{passed} of {len(requests)} calls passed")
    return 0 if requests and passed == len(requests) else 1


if __name__ == "__main__":
    sys.exit(main())
