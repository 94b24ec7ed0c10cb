"""Runs steps against a deadline, and keeps the report's folder up to date after each."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
# Triton records its files' paths, so only a relative cache can move to another machine.
KIT = Path("build", "gpu_kit")
TRITON_CACHE = KIT / "triton"
_SHOWN_LINES = 15  # of a step that fails


class Step(NamedTuple):
    name: str
    command: list[str]


class Report:
    """`summary.txt` has a line for each step, `report.log` its output, and an archive its files."""

    def __init__(self, folder: Path, seconds: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.deadline, self.passed = folder, time.monotonic() + seconds, True
        self.results = Path(tempfile.mkdtemp())
        if (folder / "results.tar.gz").exists():
            shutil.unpack_archive(folder / "results.tar.gz", self.results)

    def __enter__(self) -> "Report":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.results)

    def run(self, part: str, steps: Iterable[Step], most_seconds: float) -> bool:
        """Run the steps in order, going on after a failure, and say whether they all passed."""
        deadline, passed = min(self.deadline, time.monotonic() + most_seconds), True
        for step in steps:
            name, start = f"{part}/{step.name}", time.monotonic()
            if start >= deadline:
                verdict, output = "NOT RUN", ""
            else:
                verdict, output = _execute(step.command, deadline - start)
                self._append("report.log", f"\n==== {name}: {shlex.join(step.command)}\n{output}")
                shutil.make_archive(str(self.folder / "results"), "gztar", self.results)
            line = f"{verdict:<10}{name}, {time.monotonic() - start:.0f} s"
            self._append("summary.txt", line)
            shown = [] if verdict == "passed" else output.splitlines()[-_SHOWN_LINES:]
            print(line, *shown, sep="\n    ", flush=True)
            passed &= verdict == "passed"
        self.passed &= passed
        return passed

    def _append(self, name: str, text: str) -> None:
        with (self.folder / name).open("a") as file:
            print(text, file=file)


def _execute(command: list[str], seconds: float) -> tuple[str, str]:
    """The verdict and the output. Nothing that the command started outlives it."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "PYTHONWARNINGS": "error:kan_kernels uses another back end",
        "TQDM_DISABLE": "1",
        "TRITON_CACHE_DIR": str(TRITON_CACHE),
    }
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return "FAILED", str(error)
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return verdict, output.read()
