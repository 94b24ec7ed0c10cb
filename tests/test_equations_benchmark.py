"""The benchmark of equations reads users' tables, and tells a law from its look-alikes."""

import json
import sys
from pathlib import Path

import pytest
import sympy

from benchmarks import equations

HEADER = "name,formula,variables\n"


def read(tmp_path, text):
    path = tmp_path / "table.csv"
    path.write_text(text, "utf-8")
    return equations.read_equations(path)


def test_any_name_is_a_variable(tmp_path):
    text = "\ufeffVariables, Name ,formula\n\nI:1:2 gamma:1:2 lambda:1:2,a, I*gamma^2/lambda\n,,\n"
    (equation,) = read(tmp_path, text)
    current, gamma, wavelength = equation.variables
    assert equation.formula == current * gamma**2 / wavelength
    assert len(equations.read_equations(Path(equations.__file__).with_suffix(".csv"))) == 25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name;formula;variables\na;x;x:1:2", "comma-separated columns"),
        (HEADER + "a,x*y,x:1:2", "line 2: 'y' in"),
        (HEADER + "a,x.real,x:1:2", "'.' in"),
        (HEADER + "a,x*(,x:1:2", "is not a formula"),
        (HEADER + "a,x,x:2:1", "rising ranges"),
        (HEADER + "a,x,x:0,5:2", "more cells"),
        (HEADER, "no equation"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("found", "has_structure", "is_law"),
    [
        ("m/sqrt(1 - v**2)", True, True),
        ("1.01*m/sqrt(1 - 0.97*v**2)", True, False),
        ("m/(1 - 0.52*v**2)", False, False),
        ("m/sqrt(1 - v**2) + 0.01*v", False, False),
        ("m**1.01/sqrt(1 - v**2)", False, False),
    ],
)
def test_look_alikes_and_spare_terms_do_not_count(tmp_path, found, has_structure, is_law):
    (equation,) = read(tmp_path, HEADER + "mass,m/sqrt(1-v**2),m:1:2 v:0.1:0.5")
    assert equations.has_the_structure(sympy.sympify(found), equation) == has_structure
    assert equations.is_the_law(sympy.sympify(found), equation) == is_law


def test_the_command(tmp_path, monkeypatch):
    read(tmp_path, HEADER + "force,q/r**2,q:1:2 r:1:2")
    options = ["--noise", "0", "0.01", "--rows", "300", "--seconds", "inf", "--output", tmp_path]
    monkeypatch.setattr(sys, "argv", ["equations", *map(str, [tmp_path / "table.csv", *options])])
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    equations.main()
    runs = json.loads((tmp_path / "equations-table-kan_kernels.json").read_text())["results"]
    assert [(run["met"], run["status"]) for run in runs] == [(True, "exact"), (True, "empirical")]
