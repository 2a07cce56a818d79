"""An input that lies in the output directory is never deleted or overwritten."""

from pathlib import Path

import pytest
import whole_site

from flows import InputError, run_stage
from flows.outputs.run import Provenance, Run, write_run
from flows.outputs.run_directory import check_output_directory, publish_run, read_manifest
from flows.outputs.served_directory import create_state_directory, find_latest_run
from flows.run_config import configure_scheduled_run, configure_site_run
from flows.runner import execute_run

QUICK = {"model": "moving-average", "context": 20, "horizon": 5}
TRACE = ("time,count\n" + "".join(f"{second},{7 + second % 3}\n" for second in range(300))).encode()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", ["out/prometheus-demand.csv", "out/../out/prometheus-demand.csv", "link.csv"])
def test_saved_query_result_survives_this_run_and_later_ones(tmp_path, path):
    publish_run(tmp_path / "out", {"prometheus-demand.csv": TRACE, "stale.csv": b"1"}, {})
    Path("link.csv").symlink_to("out/prometheus-demand.csv")
    run_stage("forecast", tmp_path / "out", demand=path, **QUICK)
    assert not Path("out/stale.csv").exists()
    publish_run(tmp_path / "out", {"other.csv": b"1"}, {})
    assert Path("out/prometheus-demand.csv").read_bytes() == TRACE


def test_edited_or_unhashed_input_keeps_its_name():
    publish_run(Path("out"), {"a.csv": b"1"}, {})
    Path("out/a.csv").write_text("edited")
    write_run(Run(Path("out"), {}, []), "", {}, Provenance(0, 0, {"section": {"file": Path("out/a.csv")}}, {}))
    assert {path.name: path.read_text() for path in Path("out").glob("*.csv")} == {"a.csv": "edited"}


def test_hard_link_in_other_directory_is_not_an_input_here():
    publish_run(Path("out"), {"a.csv": b"1"}, {})
    Path("copy.csv").hardlink_to("out/a.csv")
    check_output_directory(Path("out"), ["a.csv"], [Path("copy.csv")])
    publish_run(Path("out"), {"a.csv": b"2"}, {}, [Path("copy.csv")])
    assert (Path("copy.csv").read_text(), Path("out/a.csv").read_text()) == ("1", "2")


def test_model_file_is_reused_in_place_and_never_replaced():
    Path("trace.csv").write_bytes(TRACE)
    run_stage("forecast", "out", demand="trace.csv", **QUICK)
    expected = (model_file := Path("out/forecast.model")).read_bytes()
    for horizon, expected_names in [(5, []), (6, ["forecast.new.model"]), (7, ["forecast.new.model"]), (5, [])]:
        run = run_stage("forecast", "out", demand="trace.csv", model_file=model_file, **QUICK | {"horizon": horizon})
        assert (model_file.read_bytes(), len(run.table("forecast.csv"))) == (expected, horizon)
        assert [path.name for path in Path("out").glob("*.new*")] == expected_names
    run_stage("forecast", "out", demand="trace.csv", **QUICK | {"horizon": 6})
    assert model_file.read_bytes() != expected


@pytest.mark.parametrize(
    ("directory", "name"),
    [
        ("out", "attribution/catalogue.csv"),
        ("out/failed", "attribution/catalogue.csv"),
        ("out", "services/prometheus-demand.csv"),
        ("out", "previous_forecast/steps.csv"),
    ],
)
def test_input_that_would_be_overwritten_is_rejected_before_any_step(tmp_path, directory, name):
    publish_run(Path(directory), {name: b"1"}, {})
    query = {"prometheus": "http://127.0.0.1:1", "query": "up", "last": "1h", "step": "10s"}
    site = whole_site.write_site(tmp_path, services={"demand": query}, ddc={"demand": f"{directory}/{name}"})
    with pytest.raises(InputError, match="this input would be overwritten") as error:
        execute_run(configure_scheduled_run(site, Path("out")), lambda step, *_: pytest.fail(f"{step} was called"))
    assert error.value.file == Path(directory, name)


def test_site_file_in_output_directory_is_kept(tmp_path):
    site = whole_site.write_site(tmp_path, **dict.fromkeys(["power", "services", "ddc", "workflows", "batch"]))
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for _ in range(2):
        execute_run(configure_site_run(site, tmp_path))
    assert {path: path.read_bytes() for path in expected} == expected


@pytest.mark.parametrize(("written", "other"), [("out", "out/failed"), ("out/failed", "out")])
def test_input_in_other_served_directory_ceases_to_be_a_result(written, other):
    create_state_directory(Path("out"))
    publish_run(Path(other), {"saved.csv": b"1", "result.csv": b"1"}, {"seed": 3})
    write_run(Run(Path(written), {}, []), "", {}, Provenance(0, 0, {}, {Path(other, "saved.csv"): ""}))
    manifest = read_manifest(Path(other))
    assert (list(manifest["files"]), manifest["seed"]) == (["result.csv"], 3)
    assert find_latest_run(Path("out")) == Path(written)
    publish_run(Path(other), {}, {})
    assert [path.name for path in Path(other).glob("*.csv")] == ["saved.csv"]
