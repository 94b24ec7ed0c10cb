"""The benchmarks run, refuse a wrong result, and are what the manual's tables show."""

import json
import sys

import pytest
import torch

from benchmarks import case, layers, spline_cases, tables
from benchmarks.compare import __main__ as compare
from benchmarks.compare.tasks import make_task
from benchmarks.sweep import __main__ as sweep


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(case, "median_ms", lambda jobs, *rest: dict.fromkeys(jobs, 1.0))
    for module in (layers, compare, sweep):
        monkeypatch.setattr(module, "settle", lambda: None)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def run(module, monkeypatch, folder, *arguments):
    monkeypatch.setattr(sys, "argv", ["benchmark", *arguments, "--output", str(folder)])
    module.main()
    (path,) = folder.glob("*.json")
    content = json.loads(path.read_text())
    assert content["machine"]["versions"]["torch"]
    return content["results"]


@pytest.mark.parametrize("suite", layers.SUITES)
def test_every_suites_peers_agree_with_ours(suite, monkeypatch, tmp_path):
    shape = ",".join(map(str, (200, 4, 6, 5, 1)[: len(layers.SUITES[suite][1][0])]))
    results = run(layers, monkeypatch, tmp_path, "--suite", suite, "--shape", shape)
    assert all(len(row["ms"]) > 1 for row in results)
    assert results[0]["case"].strip("()") in tables.layers(results)


def test_a_wrong_result_is_not_timed():
    spoiled = spline_cases.spline(case.Setting(), 50, 3, 4, 5)
    spoiled.ours.coefficients.data.mul_(1.05)
    with pytest.raises(RuntimeError, match="results differ"):
        list(spoiled.run(case.Setting()))


def test_the_comparison_matches_parameter_counts_and_draws(monkeypatch, tmp_path):
    monkeypatch.setattr(compare, "median_ms", lambda jobs, *rest: dict.fromkeys(jobs, 1.0))
    arguments = "--width 12 --batch 16 --seconds 0.01 --full --seeds 2 --tasks digits mpg poisson"
    results = run(compare, monkeypatch, tmp_path, *arguments.split())
    assert all(len(row["errors"]) == len(row["curves"]) == 2 for row in results)
    counts = [
        row["parameters"]
        for row in results
        if (row["task"], row["match"]) == ("digits", "parameters")
    ]
    assert len(counts) == 7
    assert max(counts) < 1.1 * min(counts)
    assert len(list(tmp_path.glob("*.png"))) == 2


def test_the_exact_solution_leaves_poissons_task_no_loss_and_no_error():
    def exact(x):
        return (torch.sin(torch.pi * x) / (1 - x**2)).prod(1, keepdim=True)

    task = make_task("poisson", "cpu", torch.float64)
    assert task.validation_score(exact) < 1e-12 and task.error(exact, *task.test) < 1e-12
    assert task.validation_score(lambda x: 1.1 * exact(x)) > 1e-3


def test_the_sweep(monkeypatch, tmp_path):
    monkeypatch.setattr("benchmarks.sweep.draws._MOST_VALUES", 2e4)
    results = run(sweep, monkeypatch, tmp_path, "--count", "25")
    assert {row["draw"]["layer"] for row in results} == {"spline", "fastkan", "rbf", "group"}


def test_the_manual_shows_the_committed_results():
    page = tables.PAGE.read_text()
    assert "<!-- layers: spline-cpu-float32.json -->" in page
    assert tables.render(page) == page
