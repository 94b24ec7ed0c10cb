"""Build, check and time the package on a GPU, offline, within one deadline."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.gpu_report.parts import PARTS, Plan, build
from benchmarks.gpu_report.runner import Report

# These leave time to start a machine and to fetch the results, out of 30 and of 10 minutes.
WHOLE_MINUTES, PART_MINUTES = 26, 9


def main() -> int:
    parser = argparse.ArgumentParser(prog="benchmarks/gpu_report.sh", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the results; a later run adds to it")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all, in order)")
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"the deadline (default: {PART_MINUTES} for named parts, {WHOLE_MINUTES} for all)",
    )
    parser.add_argument("--rehearse", action="store_true", help="run on tiny shapes on the CPU")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part named {unknown[0]!r}")
    minutes = arguments.minutes or (PART_MINUTES if arguments.parts else WHOLE_MINUTES)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running step is stopped

    with Report(arguments.folder.resolve(), 60 * minutes) as report:
        plan = Plan(report.results, arguments.rehearse)
        # Without every back end, the timings would be those of a fallback.
        if report.run("build", build(plan), 60 * PART_MINUTES):
            for name in arguments.parts or PARTS:
                report.run(name, PARTS[name](plan), 60 * PART_MINUTES)
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
