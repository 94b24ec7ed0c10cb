"""The benchmark on real tables, with a folder of the user's own."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.tabular import __main__ as tabular
from benchmarks.tabular import summary
from benchmarks.tabular.datasets import from_csv


def test_a_folder_of_csv_files(tmp_path, monkeypatch, capsys):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"size": draw.normal(size=35), "kind": draw.choice(["a", "b", None], 35)})
    frame.assign(price=frame["size"] + draw.normal(size=35).round()).to_csv(
        tmp_path / "prices.csv", index=False
    )
    frame.assign(large=frame["size"] > 0).to_csv(tmp_path / "sizes.csv.gz", index=False)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    arguments = f"--folder {tmp_path} --output {tmp_path} --folds 1 --learners KAN boosting linear"
    monkeypatch.setattr(sys, "argv", ["benchmark", *arguments.split()])
    tabular.main()
    results = json.loads((tmp_path / "tabular.json").read_text())["results"]
    assert {name: each["classes"] for name, each in results.items()} == {
        "prices.csv": 0,
        "sizes.csv.gz": 2,
    }
    assert summary.ratios(results) in capsys.readouterr().out


def test_ratios_use_the_folds_that_both_learners_ran():
    scores = {"KAN": [{"error": 1.0}, {"error": 9.0}], "peer": [{"error": 4.0}]}
    *_, line = summary.ratios({"t": {"held_back": False, "scores": scores}}).splitlines()
    assert [cell.strip() for cell in line.split("|")[1:4]] == ["peer", "1 of 1", "0.25"]


@pytest.mark.parametrize("text, cause", [
    ("a;b\n" + "1;2\n" * 20, "with commas between"),
    ("A title\na,b\n" + "1,2\n" * 20, "must name every column"),
    ("a,b\n" + "".join(f'{n},"{n},5"\n' for n in range(20)), "write numbers plainly"),
    ("a,b\n1,2\n", "only 1 rows"),
])  # fmt: skip
def test_a_file_that_would_be_misread_is_refused(text, cause, tmp_path):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        from_csv(tmp_path / "table.csv")
