"""The controller and the simulation defer the same jobs under a demand charge, on a synthetic site.

The billed peak is 13 kW. The load is 12.1 kW from 00:00 to 03:00 and otherwise 10 kW, so the soft limit is 900 W and
otherwise 3 kW. With the idle nodes, a job on both nodes draws 1 kW, and a job on one node 600 W.
"""

import re
import shutil

import pandas as pd
import pytest

from flows import steps
from flows.control.controller import Controller
from flows.control.cost_source import CostSource
from flows.control.metrics import CycleReport
from flows.control.power_model import PowerModel
from flows.control.site import read_controlled_site
from flows.control.slurm.marker import Marker
from flows.control.slurm.state import ClusterState, SlurmJob
from flows.control.state import ControlState
from flows.orchestration.cache_keys import compute_cache_key
from flows.run_config import configure_site_run
from flows.runner import compute_results
from flows.site.tables import SOFT_LIMITS_FILE, build_site_tables
from flows.sources import check_input_files

HOUR_S = 3600
LOG_DATE = pd.Timestamp("2026-04-04T00:00:00Z")
CONTROL_START_S = LOG_DATE.timestamp() + 24 * HOUR_S
JOBS = [(0, 2, 3), (1, 1, 1), (8, 2, 8)]  # submission hour, node count, expected start hour
SITE = """[power]
load = "load.csv"
price = 0.1
demand_charge = 10
billing_peak_w = 13000

[batch]
jobs = "jobs.csv"
nodes = 2
idle_w = 100
busy_w = 500
cap_w = 1000
max_delay = "6h"
compare = false
shed = false

[batch.control]
plan = "plan"
"""


def plan_site(directory, jobs):
    times = pd.date_range("2026-04-01", periods=96, freq="h", tz="UTC")
    load_w = [12_100 if hour < 3 else 10_000 for hour in times.hour]
    pd.DataFrame({"time": times, "watts": load_w}).to_csv(directory / "load.csv", index=False)
    rows = [f"{hour + 1},2026-04-04T{hour:02}:00:00Z,3600,3600,{node_count}\n" for hour, node_count, _ in jobs]
    (directory / "jobs.csv").write_text("job,submit,runtime_s,limit_s,nodes\n" + "".join(rows))
    (directory / "site.toml").write_text(SITE)
    run = compute_results(configure_site_run(directory / "site.toml", directory / "plan"))
    (directory / "plan/power").mkdir(parents=True)
    build_site_tables(run.verdict)[SOFT_LIMITS_FILE].to_csv(directory / "plan" / SOFT_LIMITS_FILE, index=False)
    return directory, run


@pytest.fixture(scope="module")
def planned_site(tmp_path_factory):
    return plan_site(tmp_path_factory.mktemp("site"), JOBS)


@pytest.fixture
def site_path(planned_site, tmp_path):
    return shutil.copytree(planned_site[0], tmp_path / "site") / "site.toml"


def run_cycle(site_path, now_s, node_count=2, overrides=None):
    """Return the begin time of a job that is submitted at `now_s`, and the cycle's report."""
    site, report = read_controlled_site(site_path, overrides), CycleReport()
    controller = Controller(site, PowerModel(site.batch), ControlState(), is_single_cycle=True)
    job = SlurmJob(
        "1",
        "pending",
        node_count=node_count,
        submit_s=now_s,
        eligible_s=now_s + 20,
        time_limit_s=HOUR_S,
        marker=Marker(begin=now_s + 20, new=1),
    )
    actions = controller.plan_cycle(ClusterState(now_s, [job], {"n0": True, "n1": True}, [], 800), report)
    [command] = [action.command for action in actions if action.job_ids == ("1",)]
    return int(re.search(r"begin=(\d+)", command)[1]), report


def test_controller_and_simulation_defer_same_jobs(planned_site, site_path):
    expected_start_s = [start_hour * HOUR_S for *_, start_hour in JOBS]
    result = planned_site[1].results["batch"]
    assert result.deferral.deferred_count == 1
    power_w = result.power.sample_watts([(hour + 0.5) * HOUR_S for hour in (0, 1, 2, 3, 8)])
    assert power_w.tolist() == [200, 600, 200, 1000, 1000]
    cycles = [run_cycle(site_path, CONTROL_START_S + hour * HOUR_S, node_count) for hour, node_count, _ in JOBS]
    assert [begin_s - CONTROL_START_S for begin_s, _ in cycles] == expected_start_s
    assert not any(report.faults for _, report in cycles)


def test_steps_after_plan_end_repeat_last_day(site_path):
    signal = CostSource(read_controlled_site(site_path)).read_signal(CONTROL_START_S + 12 * HOUR_S)
    expected_w = [900 if hour % 24 < 3 else 3000 for hour in range(12, 12 + 31)]
    assert signal.soft_limit_w[0] == pytest.approx(expected_w, abs=1)
    assert signal.excess_cost == 10


def test_high_load_in_last_horizon_step_does_not_raise_soft_limit(tmp_path):
    plan_site(tmp_path, [*JOBS[:2], (12, 2, 12)])
    table = pd.read_csv(tmp_path / "plan" / SOFT_LIMITS_FILE)
    expected_w = [900 if hour < 3 else 3000 for hour in pd.to_datetime(table["start"]).dt.hour]
    assert table["soft_limit_w"].tolist() == pytest.approx(expected_w, abs=1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("unset", "Set plan"), ("missing", "soft_limits.csv"), ("invalid", "not a plan"), ("expired", "plan again")],
)
def test_unusable_plan_defers_no_job_and_keeps_hard_limit(site_path, fault, message):
    """The price alone would defer the job to 02:00, where it raises the billed peak."""
    now_s, path = CONTROL_START_S + 24 * HOUR_S * (fault == "expired"), site_path.parent / "plan" / SOFT_LIMITS_FILE
    rows = [f"{now_s + hour * HOUR_S:.0f},{0.1 if hour >= 2 else 0.5}\n" for hour in range(-48, 48)]
    (site_path.parent / "price.csv").write_text("time,price\n" + "".join(rows))
    site_path.write_text(SITE.replace("price = 0.1", 'price = "price.csv"'))
    assert run_cycle(site_path, now_s, overrides={"power.demand_charge": 0})[0] == now_s + 2 * HOUR_S
    if fault == "unset":
        site_path.write_text(site_path.read_text().replace('plan = "plan"', ""))
    elif fault == "missing":
        path.unlink()
    elif fault == "invalid":
        path.write_text("workload,start\n")
    begin_s, report = run_cycle(site_path, now_s)
    assert begin_s == now_s
    assert message in report.faults["cost"]
    assert report.gauges["limit_watts"] == 1000


def test_meter_and_plan_are_not_required_or_hashed(site_path):
    site_path.write_text(f'{SITE}meter = "meter.csv"\n')
    shutil.rmtree(site_path.parent / "plan")
    config = configure_site_run(site_path, site_path.parent / "out")
    check_input_files(config.settings)

    def compute_key():
        source = steps.fetch_sources(config.sections[0])
        assert [path.name for path in source.input_hashes] == ["jobs.csv"]
        return compute_cache_key(steps.read_traces, [source, True])

    initial_key = compute_key()
    (site_path.parent / "plan").mkdir()
    (site_path.parent / "meter.csv").write_text("time,watts\n0,200\n")
    assert initial_key is not None
    assert compute_key() == initial_key
