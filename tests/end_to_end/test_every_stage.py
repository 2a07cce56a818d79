"""Every stage, on inputs whose names would do harm if they were taken for code."""

import base64
import csv
import gzip
import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from stage_inputs import write_inputs

from flows import run_stage

NAMES = (
    '=HYPERLINK("x")<script>alert(1)</script>',
    "@a'];b.c[0]\\{{7*7}}</text><img src=x onerror=y>",
    '+é,日本;"&lt; id="q' + "😀" * 30,
    "-2+3\x1b[31m",
    "constructor",
)
TIMING_COLUMNS = ("cpu_s", "solve_s")
STAGES = ("forecast", "caps", "attribution", "services", "ddc", "workflows", "batch")
LINEAR_ITERATION_COUNT = 2  # no test here asserts forecast accuracy
RUN_ALL = f"""import flows, forecast.models.linear, json, sys
forecast.models.linear.ITERATION_COUNT = {LINEAR_ITERATION_COUNT}
for name, settings in json.load(sys.stdin).items():
    flows.run_stage(name, out=name, seed=5, **settings)
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """With so much time for the solver that a busy machine cuts no search."""
    stage_settings = write_inputs(tmp_path_factory.mktemp("inputs"), NAMES)
    stage_settings["services"]["solver_time_limit"] = stage_settings["ddc"]["solver_time_limit"] = 600
    stage_settings["batch"]["solve_time_limit"] = 600
    stage_settings["ddc"]["policies"] = ["dra-cwc"]
    return stage_settings


@pytest.fixture(scope="module")
def runs(settings, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("forecast.models.linear.ITERATION_COUNT", LINEAR_ITERATION_COUNT)
        return {name: run_stage(name, tmp_path_factory.mktemp(name), 5, **settings[name]).folder for name in STAGES}


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def read_tables(directory):
    """Every table, without the columns that say how long the computer took."""
    tables = {path.name: zip(*read_rows(path), strict=True) for path in directory.glob("*.csv")}
    return {
        name: [column for column in columns if not column[0].endswith(TIMING_COLUMNS)]
        for name, columns in tables.items()
    }


def test_same_seed_gives_same_tables_in_another_process(settings, runs, tmp_path):
    hashing = {"PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"}
    stage_settings = json.dumps(settings).encode()
    subprocess.run(
        [sys.executable, "-c", RUN_ALL], input=stage_settings, cwd=tmp_path, env=os.environ | hashing, check=True
    )
    for name, directory in runs.items():
        assert read_tables(tmp_path / name) == read_tables(directory) != {}


@pytest.mark.parametrize("stage", STAGES)
def test_no_cell_is_formula(runs, stage):
    cells = {cell for path in runs[stage].glob("*.csv") for row in read_rows(path) for cell in row}
    assert any(cell.startswith(f"'{NAMES[0]}") for cell in cells)
    for cell in cells:
        if cell.startswith(("=", "+", "-", "@", "\t", "\r")):
            float(cell)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.markup, self.text, self.scripts = set(), "", []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.markup |= {tag, *dict(attributes)}
        if tag == "script":
            self.scripts.append(dict(attributes).get("id"))

    def handle_data(self, data):
        is_figure_data = self.scripts == ["figure-data"] and data.strip()
        self.text += gzip.decompress(base64.b64decode(data)).decode() if is_figure_data else data


@pytest.mark.parametrize("stage", STAGES)
def test_no_name_is_markup(runs, stage):
    page = Page(runs[stage] / "report.html")
    assert "figure" in page.markup and not page.markup & {"img", "onerror"}
    assert page.scripts == ["figure-data", "vega-modules", None]
    assert NAMES[0][:12] in page.text or json.dumps(NAMES[0][:12])[1:-1] in page.text  # in a table, or in a chart
