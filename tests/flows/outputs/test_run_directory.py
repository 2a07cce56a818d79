import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from flows import InputError
from flows.outputs.csv_encoding import serialize_csv
from flows.outputs.run_directory import check_output_directory, publish_run, serialize_json
from flows.report import charts
from flows.report.page import Chart, Metric, Section, Table, render_page


def read_files(directory):
    files = [path for path in directory.rglob("*") if path.is_file() and path.name != "run.json"]
    return {str(path.relative_to(directory)): path.read_text() for path in files}


def test_run_replaces_only_previous_run_files(tmp_path):
    publish_run(tmp_path, {"old.csv": b"1", "part/a.csv": b"1", "summary.json": b"1"}, {})
    (tmp_path / "notes.txt").write_text("mine")
    publish_run(tmp_path, {"part/a.csv": b"2", "summary.json": b"2"}, {"seed": 7})
    assert read_files(tmp_path) == {"notes.txt": "mine", "part/a.csv": "2", "summary.json": "2"}
    assert json.loads((tmp_path / "run.json").read_text())["seed"] == 7


def test_edited_result_is_kept(tmp_path):
    publish_run(tmp_path, {"a.csv": b"1"}, {})
    (tmp_path / "a.csv").write_text("edited")
    publish_run(tmp_path, {"a.csv": b"2"}, {})
    assert sorted(read_files(tmp_path).values()) == ["2", "edited"]


@pytest.mark.parametrize("name", ["summary.json", "run.json", "part"])
def test_foreign_file_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for write_files in (
        check_output_directory,
        lambda directory, names: publish_run(directory, dict.fromkeys(names, b"1"), {}),
    ):
        with pytest.raises(InputError, match="Choose another output directory"):
            write_files(tmp_path, ["summary.json", "part/a.csv"])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_manifest_cannot_claim_outside_files(tmp_path):
    publish_run(tmp_path / "run", {"a.csv": b"1"}, {})
    record = tmp_path / "run" / "run.json"
    record.write_text(record.read_text().replace("a.csv", "../a.csv"))
    (tmp_path / "a.csv").write_text("1")
    publish_run(tmp_path / "run", {"b.csv": b"2"}, {})
    assert (tmp_path / "a.csv").exists()


def test_edited_files_get_unique_names_without_prom_suffix(tmp_path):
    for _ in range(3):
        publish_run(tmp_path, {"a.prom": b"1"}, {})
        for edited_path in tmp_path.glob("*.edited-*"):
            edited_path.write_text("edited again")
        (tmp_path / "a.prom").write_text("edited")
    publish_run(tmp_path, {"a.prom": b"2"}, {})
    assert sorted(read_files(tmp_path).values()) == ["2", "edited", "edited again", "edited again"]
    assert [path.name for path in tmp_path.glob("*.prom")] == ["a.prom"]


def test_symlink_in_directory_is_rejected(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "exports").symlink_to(tmp_path)
    with pytest.raises(InputError, match="exports: this is a link"):
        check_output_directory(tmp_path / "run", ["exports/a.prom"])


def test_check_creates_no_directory(tmp_path):
    check_output_directory(tmp_path / "runs" / "first", ["a.csv"])
    assert not list(tmp_path.iterdir())


def test_csv_escapes_formulas():
    table = pd.DataFrame({"=name": ["=1+1", "@a", "-5", None, "plain"], "watts": [-1.0, 2, 3, 4, 5]})
    assert serialize_csv(table).decode().split() == [
        "'=name,watts",
        "'=1+1,-1.0",
        "'@a,2.0",
        "-5,3.0",
        ",4.0",
        "plain,5.0",
    ]


@pytest.mark.parametrize(("row_count", "column_count"), [(0, 2), (200, 1), (200, 3)])
def test_float_csv_matches_pandas(row_count, column_count):
    values = [0.0, -0.0, np.nan, np.inf, -np.inf, 1 / 3, 1e16, -1e-5, 5e-324, 7.0]
    cells = np.random.default_rng(0).choice(values, (row_count, column_count))
    table = pd.DataFrame(cells, columns=["a,b", 'c"', "d"][:column_count])
    assert serialize_csv(table).decode() == table.to_csv(index=False, lineterminator="\n")


def test_mixed_csv_matches_pandas(monkeypatch):
    monkeypatch.setattr("flows.outputs.csv_encoding._CHUNK_ROWS", 700)
    rng, row_count = np.random.default_rng(0), 3000
    magnitudes = 10.0 ** rng.integers(-9, 20, row_count)
    times = pd.to_datetime(rng.choice([1.8e9, 1.8e9 + 1, np.nan], row_count), unit="s")
    table = pd.DataFrame(
        {
            "float": rng.normal(size=row_count) * magnitudes,
            "round": rng.integers(-9, 10, row_count) * magnitudes,
            "single": rng.random(row_count, np.float32),
            "integer": rng.integers(-(2**63), 2**63 - 1, row_count),
            "nullable": pd.array(rng.choice([1, None], row_count), "Int64"),
            "flag": rng.random(row_count) < 0.5,
            "text": rng.choice(["a,b", 'c"', "d\ne", "f\rg", " é", "", None], row_count),
            "category": pd.Categorical(rng.choice(["x", None], row_count)),
            "naive": times,
            "zoned": times.tz_localize("Europe/Berlin"),
        }
    )
    for part in (table, table[:0], table[["text"]]):
        assert serialize_csv(part).decode() == part.to_csv(index=False, lineterminator="\n")


def test_summary_is_strict_json():
    assert json.loads(serialize_json({"a": np.float64("inf"), "b": np.arange(2), "c": Path("x")})) == {
        "a": None,
        "b": [0, 1],
        "c": "x",
    }


def test_report_escapes_names():
    name = "<script>alert(1)</script>"
    chart = Chart(name, name, charts.build_chart(charts.build_line_layer({name: ([0, 1], [0, 1])}, name, name)))
    page = render_page(
        name,
        [Section(name, name, [Metric(name, name)], [chart, Table(name, name, [name], [[name]])], [name], [name])],
        name,
    )
    assert "<script>" not in page
    assert "<h1>&lt;script&gt;alert(1)&lt;/script&gt;</h1>" in page
