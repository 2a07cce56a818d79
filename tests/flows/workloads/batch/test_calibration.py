"""Ten nodes of 100 W idle and 500 W busy on a base of 1 kW, with the upper bound 1.1 * mean + 200 W."""

import pytest

from flows.calibration_file import Calibration
from flows.errors import InputError
from flows.run_config import configure_site_run
from flows.runner import execute_run, run_stage
from flows.sections import Context
from flows.workloads.base import SiteContext
from flows.workloads.batch.config import BatchSettings
from flows.workloads.batch.workload import BatchWorkload
from forecast.site_power.model import Regression, SitePowerModel

REGRESSION = Regression(dynamic_w=400, effects_w={"user": {"low": -200}}, bound_scale=1.1, bound_margin_w=200)
MODEL = SitePowerModel(node_count=10, base_w=1000, idle_w=100, busy_w=500, submission=REGRESSION)
CALIBRATION = Calibration(nodes=10, error=0.03, bias=0, exceedance=0.01, headroom=0.1, model=MODEL)
JOBS = "job,submit_s,runtime_s,limit_s,nodes,user\n1,0,3600,4000,5,high\n2,0,3600,4000,5,low\n"


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs.csv").write_text(JOBS)
    (tmp_path / "calibration.json").write_bytes(CALIBRATION.serialize_json())


def run_batch(**overrides):
    keys = {"calibration": "calibration.json", "policy": "easy", "compare": False, "shed": False} | overrides
    return run_stage("batch", "out", jobs="jobs.csv", **keys)


def test_limit_applies_to_bound_and_energy_to_mean(tmp_path):
    """Together the jobs have a mean of 5,000 W, within the limit, and a bound of 5,700 W, above it."""
    run = run_batch(cap_w=5600, policy="fcfs", compare=True, shed=True, shed_from="0s", shed_for="1h")
    power = run.table("power.csv")[["time_s", "cap_w", "total_w", "upper_w"]].to_numpy().ravel()
    assert power == pytest.approx([0, 5600, 4000, 4600, 3600, 5600, 3000, 3500, 7200, 5600, 0, 0])
    assert (run.summary["energy_j"], run.summary["model_error"]) == (7000 * 3600, 0.03)
    assert "within the model" in (tmp_path / "out" / "report.html").read_text()
    assert run.table("shed.csv")["limit_w"].iloc[[0, -1]].tolist() == pytest.approx([5000, 5000 - 0.8 * 2600])


def test_explicit_keys_override_calibration():
    assert run_batch(busy_w=600).table("jobs.csv")["power_w"].tolist() == [600, 600]
    assert run_batch(idle_w=50, nodes=12).summary["peak_w"] == 1000 + 2 * 50 + 5 * 500 + 5 * 300


def test_limit_below_bound_of_floor_is_rejected():
    with pytest.raises(InputError, match="below the 2,400 W"):
        run_batch(cap_w=2300)


def test_site_reserves_nodes_for_bound(tmp_path):
    """The cap allows a mean of 4,909 W, which is seven busy nodes. Without the bound it would allow nine."""
    (tmp_path / "site.toml").write_text(
        '[power]\ncap_w = 5600\n[batch]\njobs = "jobs.csv"\ncalibration = "calibration.json"\n'
        "compare = false\nshed = false\n"
    )
    run = execute_run(configure_site_run(tmp_path / "site.toml", "out", 0))
    assert run.passed
    assert run.table("batch/jobs.csv")["start_s"].tolist() == [0, 3600]


def test_site_calibration_replaces_assumed_floor():
    workload, config = BatchWorkload(), BatchSettings(jobs="jobs.csv", nodes=10, calibration="[calibration]")
    inputs = workload.load_inputs(config, workload.read_traces(config))
    forecast = workload.forecast_load(inputs, SiteContext(3600, calibration=CALIBRATION), Context())
    assert forecast.floor_w == pytest.approx(2400)
    with pytest.raises(InputError, match="only a site with"):
        workload.forecast_load(inputs, None, Context())
