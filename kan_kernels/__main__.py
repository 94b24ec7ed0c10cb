"""`python -m kan_kernels` describes the installation, and its `check` command tests it."""

import argparse
import platform
import sys
from collections import Counter
from collections.abc import Sequence
from importlib import metadata

import torch

from kan_kernels import __version__, selfcheck
from kan_kernels.backends.cpu.native import instruction_sets

KERNEL_BACKENDS = ("dense", "cpu", "triton", "cuda")


def describe() -> None:
    triton = next(iter(metadata.distributions(name="triton")), None)
    gpus = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    lines = {
        "kan_kernels": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "Triton": triton.version if triton else "not installed",
        "CPU": f"{instruction_sets()[-1]}, torch's thread count is {torch.get_num_threads()}",
        "GPU": ", ".join(gpus) if torch.cuda.is_available() else "none that torch can use",
    }
    for name, value in lines.items():
        print(f"{name:<13}{value}")
    print("\nBack ends")
    for backend in ("reference", *KERNEL_BACKENDS):
        reason = selfcheck.why_unavailable(backend)
        print(f"{backend:<13}{f'unavailable: {reason}' if reason else 'available'}")


def check(backends: Sequence[str]) -> bool:
    """Whether every kernel is right. A back end that was named must also be available."""
    counts: Counter[str] = Counter()
    for backend in backends or KERNEL_BACKENDS:
        reason = selfcheck.why_unavailable(backend)
        if reason:
            if backends:
                counts["failed"] += 1
                print(f"FAILED   {backend} is unavailable: {reason}")
            continue
        for case, dtype, declined, faults in selfcheck.check(backend):
            verdict = "skipped" if declined else "FAILED" if faults else "passed"
            counts[verdict.lower()] += 1
            label = f"{verdict:<9}{backend}, {case}, {str(dtype).removeprefix('torch.')}"
            details = declined or "; ".join(faults)
            print(f"{label}: {details}" if details else label, flush=True)
    print(f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return not counts["failed"]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m kan_kernels", description="Print versions, and which back ends can run."
    )
    checker = parser.add_subparsers(dest="command").add_parser(
        "check", help="also compare every available back end with the reference"
    )
    checker.add_argument(
        "--backend", action="append", default=[], choices=KERNEL_BACKENDS,
        help="check only this one, and fail if it is unavailable; may be repeated",
    )  # fmt: skip
    parsed = parser.parse_args(arguments)
    describe()
    if parsed.command is None:
        return 0
    print()
    return 0 if check(parsed.backend) else 1


if __name__ == "__main__":
    sys.exit(main())
