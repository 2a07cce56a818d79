import json

import numpy as np
import pandas as pd
import pytest

from flows import run_stage
from flows.ingest.formats.catalogue import read_catalogue, read_node_catalogue
from flows.run_config import configure_site_run
from flows.runner import execute_run


@pytest.fixture
def files(tmp_path):
    """100 W static; '=a' draws 10 W and '<b>' 30 W. The meter has a gap from 45 to 55 s."""
    times = np.r_[0:45, 55:100]
    watts = 100 + 10 * ((times >= 10) & (times < 60)) + 30 * ((times >= 30) & (times < 80))
    pd.DataFrame({"time": times, "watts": watts}).to_csv(tmp_path / "meter.csv", index=False)
    (tmp_path / "jobs.csv").write_text("process,program,start,end\n1,=a,10,60\n2,<b>,30,80\n3,late,500,600\n")
    return tmp_path / "meter.csv", tmp_path / "jobs.csv"


def test_tables_match_analytic_values(joulery, files, tmp_path):
    out = tmp_path / "out"
    assert joulery("attribute", *files, "--step", "20s", "--out", out).status == 0
    summary, processes = json.loads((out / "summary.json").read_text()), pd.read_csv(out / "processes.csv")
    assert processes["energy_j"].tolist() == pytest.approx([400, 1200, 0], abs=1)
    assert processes["unmetered_s"].tolist() == [10, 10, 100]
    assert [summary[key] for key in ("measured_j", "static_j", "static_w", "gap_s")] == [10_600, 9000, 100, 10]
    assert summary["attributed_j"] + summary["unattributed_j"] == pytest.approx(1600, abs=1e-9)
    assert read_catalogue(out / "catalogue.csv")[0] == pytest.approx({"=a": 10, "<b>": 30}, rel=1e-3)
    assert pd.read_csv(out / "gaps.csv").to_numpy().tolist() == [[45, 55, 10]]
    assert pd.read_csv(out / "power.csv")["attributed_w"].tolist() == pytest.approx([5, 25, 40, 30, 0], abs=0.05)
    assert pd.read_csv(out / "timeline.csv")["energy_j"].sum() == pytest.approx(summary["attributed_j"])
    report = (out / "report.html").read_text()
    assert '<figure class="chart"' in report
    assert "&lt;b&gt;" in report


def test_running_process_and_outlier_reading(joulery, files, tmp_path):
    files[0].write_text(files[0].read_text().replace("\n70,130", "\n70,61000"))
    files[1].write_text("process,program,start,end\n1,a,10,60\n2,b,60,\n")
    assert "1 reading far above" in joulery("attribute", *files, "--out", tmp_path / "out").out
    running = pd.read_csv(tmp_path / "out" / "processes.csv").iloc[1]
    assert np.isnan(running["end"]) and running["unmetered_s"] == 0


def test_node_watts_is_peak_of_concurrent_processes(tmp_path):
    lifetimes = [(10, 50)] * 2 + [(30, 40)] * 3
    meter = [100 + sum(20 for start, end in lifetimes if start <= time < end) for time in range(60)]
    pd.DataFrame({"time": range(60), "watts": meter}).to_csv(tmp_path / "m.csv", index=False)
    pd.DataFrame(lifetimes, columns=["start", "end"]).assign(program="mpi").to_csv(
        tmp_path / "p.csv", index_label="process"
    )
    run_stage("attribution", tmp_path / "out", meter=tmp_path / "m.csv", processes=tmp_path / "p.csv")
    watts = [read(tmp_path / "out/catalogue.csv")[0]["mpi"] for read in (read_catalogue, read_node_catalogue)]
    assert watts == pytest.approx([20, 100], rel=0.01)


def test_site_file_runs_attribution(files, tmp_path):
    (tmp_path / "watts.csv").write_text("program,watts\n<b>,20\n")
    (tmp_path / "site.toml").write_text(
        '[attribution]\nmeter = "meter.csv"\nprocesses = "jobs.csv"\nmethod = "catalogue"\ncatalogue = "watts.csv"\n'
    )
    run = execute_run(configure_site_run(tmp_path / "site.toml", tmp_path / "out", 0))
    assert run.table("attribution/processes.csv")["energy_j"].tolist() == [0, 800, 0]
    assert any("no watts for 1 program" in warning for warning in run.summary["attribution"]["warnings"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "cpu-share"], "--cpu"),
        (["--method", "magic"], "frontier"),
        (["--static-watts", "500"], "highest reading"),
        (["--lag", "-1h"], "no process overlaps"),
        (["--cpu", "absent.csv"], "no such file"),
    ],
)
def test_invalid_option_exits_with_message(joulery, files, tmp_path, options, message):
    result = joulery("attribute", *files, *options, "--out", tmp_path / "out")
    assert result.status == 2
    assert message in result.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "with_cpu", "max_error_percent"),
    [
        ("real-mixed", True, 10),
        ("real-cpu-scaled", True, 10),
        ("synth-phases", True, 10),
        ("synth-oneoff", True, 10),
        ("real-mixed", False, 10),
        ("synth-oneoff", False, 3),
    ],
)
def test_reference_error_with_meter_lag(joulery, shared, tmp_path, family, with_cpu, max_error_percent):
    directory = shared / "reference/attribution" / family
    pd.read_csv(directory / "meter.csv").eval("time = time + 2").to_csv(tmp_path / "meter.csv", index=False)
    cpu = ["--cpu", directory / "cpu.csv"] if with_cpu else []
    joulery("attribute", tmp_path / "meter.csv", directory / "processes.csv", *cpu, "--out", tmp_path / "out")
    actual_j, expected_j = (
        pd.read_csv(tmp_path / "out/processes.csv")["energy_j"],
        pd.read_csv(directory / "truth.csv")["joules"],
    )
    baseline_error_percent = pd.read_csv(directory / "errors.csv", index_col=0)["error_percent"]["cpu_share"]
    assert 100 * abs(actual_j - expected_j).sum() / expected_j.sum() <= min(
        max_error_percent, baseline_error_percent / 2
    )


def test_solo_runs_match_measured_energy(joulery, shared, tmp_path):
    log, runs = (shared / "data/meter/grid5000/solo_cpu" / name for name in ("g5k_metrics.csv", "processes.csv"))
    assert joulery("attribute", log, runs, "--out", tmp_path).status == 0
    dynamic_w = pd.read_csv(log, index_col="timestamp_sec")["wattmetre_power_watt"].dropna().sort_index() - 1173
    actual_j = pd.read_csv(tmp_path / "programs.csv", index_col=0)["energy_j"]
    for program, rows in pd.read_csv(runs).groupby("program"):
        expected_j = sum(dynamic_w.loc[run.start - 1 : run.end].sum() for run in rows.itertuples())
        assert actual_j[program] == pytest.approx(expected_j, rel=0.05, abs=600)  # idle.sh only sleeps


@pytest.mark.parametrize("method", ["bayes", "frontier", "catalogue"])
def test_traces_and_result_survive_serialization(assert_round_trip, files, tmp_path, method):
    files[1].write_text(files[1].read_text() + "4,running,90,\n")
    (tmp_path / "cpu.csv").write_text("time,process,cpu_seconds,interval_s\n10,1,25,50\n30,2,50,50\n")
    assert_round_trip("attribution", meter=files[0], processes=files[1], cpu=tmp_path / "cpu.csv", method=method)


def test_dated_traces_and_result_survive_serialization(assert_round_trip, tmp_path):
    times = pd.date_range("2027-01-01", periods=60, freq="s", tz="UTC")
    pd.DataFrame({"time": times, "watts": np.repeat([100, 110, 130], 20)}).to_csv(tmp_path / "meter.csv", index=False)
    (tmp_path / "jobs.csv").write_text(f"process,program,start,end\n1,a,{times[20]},{times[40]}\n2,b,{times[40]},\n")
    assert_round_trip("attribution", meter=tmp_path / "meter.csv", processes=tmp_path / "jobs.csv")
