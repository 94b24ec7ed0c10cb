"""The GPU report keeps its deadline and its results, and stops if a back end is missing."""

import subprocess
import sys
import tarfile

import pytest
import torch

from benchmarks.gpu_report import parts
from benchmarks.gpu_report.runner import ROOT, Report, Step


def python(name, code):
    return Step(name, [sys.executable, "-c", code])


def verdicts(folder):
    return [line[:10].strip() for line in (folder / "summary.txt").read_text().splitlines()]


def test_a_failure_is_recorded_and_a_later_run_adds_to_the_folder(tmp_path):
    for name in ("first", "second"):
        with Report(tmp_path, 600) as report:
            steps = [
                python("fails", "raise SystemExit('the reason')"),
                Step("absent", ["no-such-program"]),
                python("writes", f"open({str(report.results / name)!r}, 'w')"),
            ]
            assert not report.run("part", steps, 600)
    assert verdicts(tmp_path) == ["FAILED", "FAILED", "passed"] * 2
    assert "the reason" in (tmp_path / "report.log").read_text()
    with tarfile.open(tmp_path / "results.tar.gz") as archive:
        assert {"./first", "./second"} <= set(archive.getnames())


def test_the_deadline_stops_a_step_and_all_later_parts(tmp_path):
    endless = python("endless", "import time; time.sleep(3600)")
    with Report(tmp_path, 0.5) as report:
        report.run("one", [endless, endless], 3600)
        report.run("two", [endless], 3600)
    assert verdicts(tmp_path)[1:] == ["NOT RUN", "NOT RUN"]
    assert not report.passed


def test_each_step_has_its_own_name(tmp_path):
    plan = parts.Plan(tmp_path, is_rehearsal=False)
    names = [step.name for part in parts.PARTS.values() for step in part(plan)]
    assert len(set(names)) == len(names) > len(parts.PARTS)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without a GPU")
def test_a_missing_back_end_fails_the_build(tmp_path):
    *_, step = parts.build(parts.Plan(tmp_path, is_rehearsal=False))
    run = subprocess.run(step.command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 1
    assert "The report needs these back ends: cuda" in run.stderr
