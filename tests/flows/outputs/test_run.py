"""A `Run` in a notebook: its tables, charts and summary."""

import pandas as pd
import pytest

from flows import inspect_file
from flows.outputs.run import Provenance, Run, write_run
from flows.report import charts
from flows.report.page import Chart, Metric, Overview, Section
from flows.report.time_axis import build_time_axis

MARKUP = "<script>x</script>"
TABLE = pd.DataFrame(
    {
        "job": ["007", "1e3", "12"],
        "name": pd.Categorical(["NA", "=1+1", None]),
        "naive": ["2027-01-01T00:00:00", "2027-01-01T00:00:00.500", None],
        "zoned": ["2027-01-01T00:00:00+01:00"] * 3,
        "dst": ["2027-03-28T01:00:00+01:00", "2027-03-28T03:00:00+02:00", None],
        "watts": [0.1 + 0.2, float("inf"), None],
    }
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    axis = build_time_axis("2027-01-01T00:00:00+01:00", 60, "the start")
    spec = charts.build_chart(axis.build_line_layer({"plan": ([0, 60], [5, 7])}, "W"))
    blocks = [Chart("Power", "", spec), Chart("Panels", "", {"vconcat": [spec, spec], "spacing": 6})]
    sections = [
        Section("Batch", MARKUP, [Metric(MARKUP, "1 W")], blocks, warnings=[MARKUP]),
        Section("Site", "", [], blocks[:1]),
    ]
    unwritten = Run(tmp_path_factory.mktemp("run"), {}, sections)
    return write_run(unwritten, "", {"batch/jobs.csv": TABLE}, Provenance(0, 0, {}, {}))


def test_table_has_dates_and_text(run):
    table = run.table("batch/jobs.csv")
    assert (table["job"].tolist(), table["name"].fillna("-").tolist()) == (["007", "1e3", "12"], ["NA", "=1+1", "-"])
    assert table["naive"].tolist() == [pd.Timestamp("2027"), pd.Timestamp("2027-01-01 00:00:00.5"), pd.NaT]
    assert table["zoned"][0].isoformat() == "2027-01-01T00:00:00+01:00"
    assert table["dst"][1] - table["dst"][0] == pd.Timedelta("1h")
    assert table["watts"].equals(TABLE["watts"])


def test_tables_are_listed_and_suggested(run):
    assert run.tables == ["batch/jobs.csv"]
    with pytest.raises(FileNotFoundError, match=r"Did you mean 'batch/jobs\.csv'"):
        run.table("jobs.csv")
    with pytest.raises(FileNotFoundError, match=r"has no table 'summary\.json'"):
        run.table("summary.json")


def test_charts_are_valid_and_hold_their_data(run):
    assert list(run.charts) == ["Batch: Power", "Panels", "Site: Power"]
    spec = run.charts["Batch: Power"].to_dict(validate=True)
    (rows,) = spec["datasets"].values()
    assert [(row["x"][:16], row["y"]) for row in rows] == [("2027-01-01T00:00", 5), ("2027-01-01T00:01", 7)]
    assert spec["layer"][0]["encoding"]["x"]["title"] == "Time (+01:00)"
    assert len(run.charts["Panels"].to_dict(validate=True)["vconcat"]) == 2


def test_representations_are_short_and_escaped(run):
    inspection = inspect_file(pd.DataFrame({"time": [0, 1, 2], "series": MARKUP, "count": [4, 1, 3]}))
    for result in run, inspection:
        assert len(repr(result)) < 200
        assert "<script" not in result._repr_html_()
        assert "&lt;script" in result._repr_html_()


def test_saving_is_shown_with_its_uncertainty_and_validity(tmp_path):
    overview = Overview("Passed.", True, "Charge.", [Metric("Saved", "5%")], None, "Expired.", "Uncalibrated.")
    html = Run(tmp_path, {}, [Section("Site", "", [], [], overview=overview)])._repr_html_()
    assert all(text in html for text in ("Passed.", "Next action: Charge.", "5%", "Expired.", "Uncalibrated."))
