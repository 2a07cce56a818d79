"""The headline, the queue and the catalogue under a budget, on ten nodes of 100 W idle and 500 W busy."""

import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from flows.errors import InsufficientPowerError
from flows.sections import Context
from flows.workloads.base import BudgetPair, PowerBudget, ProgramPower, SiteContext
from flows.workloads.batch.config import BatchSettings
from flows.workloads.batch.inputs import Traces
from flows.workloads.batch.workload import BatchWorkload
from flows.workloads.exports import ExportContext
from simcore.steps import StepPower

HOUR_S = 3600
JOBS = "JobIDRaw|JobName|Submit|ElapsedRaw|TimelimitRaw|NNodes\n1|app|2027-01-01T00:00:00|3600|240|6\n"
SWEEP = "application,cap_w,power_w,runtime_s\napp,200,200,300\napp,350,350,160\napp,500,500,100\n"
SITE = SiteContext(horizon_s=24 * HOUR_S, now_s=HOUR_S)
NO_LIMIT = StepPower.constant()
DIP = StepPower([0, 2 * HOUR_S, 6 * HOUR_S], [5000, 3000, 5000])  # allows five busy nodes
QUEUE_COLUMNS = [
    "job",
    "name",
    "user",
    "partition",
    "nodes",
    "submit_s",
    "start_s",
    "limit_s",
    "node_w",
    "is_limit_assumed",
]
WORKLOAD = BatchWorkload()


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs.txt").write_text(JOBS)
    (tmp_path / "sweep.csv").write_text(SWEEP)


def create_job(
    job, nodes, limit_h, start_h=math.nan, eligible_h=0.0, node_w=math.nan, name="app", is_limit_assumed=False
):
    return [job, name, "", "", nodes, eligible_h * HOUR_S, start_h * HOUR_S, limit_h * HOUR_S, node_w, is_limit_assumed]


def load_inputs(queue=(), has_history=True, **overrides):
    keys = {"node_names": "n[01-10]", "busy_w": 500, "idle_w": 100, "compare": False, "shed": False} | overrides
    config = BatchSettings(jobs="jobs.txt", time_zone="UTC", solves=0, **keys)
    log = WORKLOAD.read_traces(config).log
    queue = pd.DataFrame(queue, columns=QUEUE_COLUMNS).assign(node_share=1.0, attributed_share=1.0)
    log = replace(log, jobs=log.jobs if has_history else log.jobs[:0], queue=queue)
    return WORKLOAD.load_inputs(config, Traces(log=log))


def run_workload(inputs, horizon=NO_LIMIT, validation=NO_LIMIT, site=SITE):
    """Return the forecast and the result, after the JSON round trip of the cache."""
    forecast = WORKLOAD.forecast_load(inputs, site, Context())
    plan = WORKLOAD.optimize_plan(inputs, forecast, site and PowerBudget(site, BudgetPair(validation, horizon)), 0)
    result = WORKLOAD.build_result(inputs, forecast, plan, WORKLOAD.simulate_policies(inputs, plan, 0))
    return forecast, type(result).model_validate_json(result.model_dump_json())


def list_steps(power):
    return list(zip((power.times_s / HOUR_S).tolist(), power.watts.tolist(), strict=True))


def list_reservations(result):
    now_s = pd.Timestamp("2027-01-01T01:00Z").timestamp()
    script = WORKLOAD.build_exports(result, ExportContext(now_s, now_s, now_s, SITE.horizon_s)).files[0].text
    return re.findall(r"^reserve 2027-01-(\S+):00 2027-01-(\S+):00 '(\S+)'", script, re.MULTILINE)


@pytest.mark.parametrize(
    ("keys", "site", "expected"),
    [
        ({}, SITE, "reservations"),
        ({}, None, "plan"),
        ({"policy": "plan"}, SITE, "plan"),
        ({"policy": "fcfs", "node_names": "n[01-10]"}, SITE, "reservations"),
        ({"policy": "fcfs", "device": "gpu", "sweep": "sweep.csv"}, None, "reservations"),
    ],
)
def test_headline_policy_selection(keys, site, expected):
    _, result = run_workload(load_inputs(**{"nodes": 10, "node_names": None} | keys), DIP, site=site)
    assert (result.metrics.policy, bool(result.metrics.controls)) == (expected, expected == "reservations")
    if site:
        assert ("set node_names" in " ".join(WORKLOAD.build_advice(result).actions)) == ("node_names" not in keys)


def test_committed_power_holds_running_jobs_until_time_limit():
    queue = [
        create_job("7", 2, limit_h=4, start_h=0, node_w=700),
        create_job("8", 3, limit_h=0.5, start_h=0, name=""),  # past its time limit at the end of the log
        create_job("9", 4, limit_h=1.5, start_h=0),  # ends between the end of the log and now
        create_job("10", 1, limit_h=400 * 24),
    ]
    inputs = load_inputs(queue)
    forecast, result = run_workload(inputs, site=replace(SITE, now_s=2 * HOUR_S))
    assert list_steps(forecast.committed_power) == [(0, 1400 + 1500 + 500), (2, 1500 + 700), (24, 1000)]
    assert result.reservation.running_work == [("job 8", 1500, 24 * HOUR_S), ("job 7 (app)", 1400, 2 * HOUR_S)]
    assert result.reservation.max_power_w == 7000
    assert result.tables["queue.csv"]["state"].tolist() == ["running", "running", "ended", "pending"]
    assert WORKLOAD.get_window(inputs)[2:] == (HOUR_S, 1000, 366 * 24 * HOUR_S, 0)


def test_running_job_with_assumed_time_limit_holds_whole_horizon():
    inputs = load_inputs(
        [create_job("7", 2, 4, start_h=0, is_limit_assumed=True), create_job("8", 1, 4, is_limit_assumed=True)]
    )
    assert list_steps(WORKLOAD.forecast_load(inputs, SITE, Context()).committed_power) == [(0, 1800), (24, 1000)]


def test_running_job_enlarges_reservation_and_delays_pending_jobs():
    queue = [
        create_job("7", 2, limit_h=4, start_h=0),
        create_job("8", 4, limit_h=3),  # would overlap the hour in which only three nodes are unreserved
        create_job("9", 8, limit_h=1),
        create_job("10", 1, limit_h=1, eligible_h=20),
        create_job("11", 1, limit_h=1, eligible_h=math.inf),
        create_job("12", 11, limit_h=1),
    ]
    _, result = run_workload(load_inputs(queue), DIP)
    assert list_reservations(result) == [("01T03:00", "01T04:00", "n[04-10]"), ("01T04:00", "01T07:00", "n[06-10]")]
    assert list_steps(result.reservation.horizon_power) == [(0, 5000), (2, 3000), (6, 5000)]
    table = result.tables["queue.csv"]
    assert table["state"].tolist() == ["running", "pending", "pending", "pending", "held", "blocked"]
    assert (table["start_s"] / HOUR_S).fillna(-1).tolist() == [0, 4, 1, 20, -1, -1]
    assert table["start"][1] == "2027-01-01T04:00:00+00:00"
    assert not result.reservation.unscheduled_work


def test_reservations_cover_jobs_that_start_late_in_horizon():
    limit = StepPower(np.array([0, 27, 29, 40, 41]) * HOUR_S, [5000, 3000, 5000, 3000, 5000])
    assert list_reservations(run_workload(load_inputs(), limit)[1]) == [("02T04:00", "02T05:00", "n[06-10]")]


def test_horizon_without_site_is_longest_time_limit():
    _, result = run_workload(load_inputs([create_job("7", 1, limit_h=48)]), site=None)
    assert result.horizon.horizon_s == 48 * HOUR_S


@pytest.mark.parametrize("seed", range(10))
def test_horizon_power_bounds_every_placement_of_running_jobs(seed):
    rng = np.random.default_rng(seed)
    jobs = [(int(rng.integers(1, 3)), rng.uniform(1.1, 9), rng.uniform(150, 500)) for _ in range(3)]
    queue = [
        create_job(f"r{index}", nodes, limit_h, 0, node_w=node_w) for index, (nodes, limit_h, node_w) in enumerate(jobs)
    ]
    limit = StepPower(np.unique([0, *rng.integers(10 * HOUR_S, size=6)]), rng.uniform(1000, 5500, 7))
    inputs = load_inputs(queue, sweep="sweep.csv", device="gpu", device_cap_w=350)
    forecast, result = run_workload(inputs, limit)
    busy_w = result.metrics.controls.node_types[0].busy_w
    for time_s in rng.uniform(0, 10 * HOUR_S, 30):
        free_count = 10 - int(result.horizon.reservations.get_reserved_nodes(0).sample_watts(time_s))
        running_w = [node_w for nodes, limit_h, node_w in jobs if (limit_h - 1) * HOUR_S > time_s for _ in range(nodes)]
        worst_w = 0
        for is_reserved in itertools.product([False, True], repeat=len(running_w)):
            reserved_w = [watts for watts, flag in zip(running_w, is_reserved, strict=True) if flag]
            free_w = [max(watts, busy_w) for watts, flag in zip(running_w, is_reserved, strict=True) if not flag]
            idle_count, started_count = 10 - free_count - len(reserved_w), free_count - len(free_w)
            if min(idle_count, started_count) >= 0:
                worst_w = max(worst_w, sum(reserved_w + free_w) + 100 * idle_count + busy_w * started_count)
        horizon_w = result.reservation.horizon_power.sample_watts(time_s)
        assert 0 < worst_w <= horizon_w + 1e-3
        assert horizon_w <= max(limit.sample_watts(time_s), forecast.committed_power.sample_watts(time_s))


def test_running_job_over_own_cap_is_violation_and_not_left_out():
    _, result = run_workload(load_inputs([create_job("1", 6, limit_h=4, start_h=0)], cap_w=3000), site=None)
    (violation,) = result.violations
    assert "limit is 3.00 kW, and running jobs may hold the machine at 3.40 kW: job 1 (app)." in violation
    assert result.tables["left_out.csv"].empty
    assert not run_workload(load_inputs([create_job("1", 6, 4, start_h=0)], cap_w=3400), site=None)[1].violations


def test_pending_job_that_never_fits_is_unscheduled_work():
    inputs = load_inputs([create_job("7", 6, limit_h=1)])
    results = [run_workload(inputs, StepPower.constant(limit_w))[1] for limit_w in (3400, 3399)]
    assert [bool(result.reservation.unscheduled_work) for result in results] == [False, True]


def test_unscheduled_work_is_monotone_in_limit(tmp_path):
    (tmp_path / "jobs.txt").write_text(JOBS + "2|app|2027-01-01T00:00:00|3600|240|1\n")
    inputs = load_inputs(sweep="sweep.csv", device="gpu", policy="easy")
    limits_w = [5000, 3400, 3000, 2400, 1800, 1610, 1590, 1300, 1150, 1000]

    def has_unscheduled_work(limit_w):
        try:
            return bool(run_workload(inputs, validation=StepPower.constant(limit_w))[1].reservation.unscheduled_work)
        except InsufficientPowerError:
            return True

    # At the lowest device cap, the wide job needs 6 * 200 W + 4 * 100 W.
    assert [has_unscheduled_work(limit_w) for limit_w in limits_w] == [limit_w < 1600 for limit_w in limits_w]


def test_log_with_only_pending_jobs_is_planned():
    inputs = load_inputs([create_job("7", 8, limit_h=3)], has_history=False, compare=True, shed=True)
    _, result = run_workload(inputs, DIP)
    assert (result.metrics.jobs, result.metrics.energy_j, result.metrics.pending_jobs) == (0, 0, 1)
    assert result.tables["queue.csv"]["start_s"].tolist() == [7 * HOUR_S]
    assert list_reservations(result) == [("01T03:00", "01T07:00", "n[06-10]")]
    assert "1 pending" in WORKLOAD.build_section(result).answer
    assert not WORKLOAD.build_advice(result).risks


@pytest.mark.parametrize(("busy_w", "expected_w"), [(None, 100 + 320), (500, 500)])
def test_site_catalogue_gives_node_watts_unless_busy_w_is_set(busy_w, expected_w):
    node_type = {"name": "a", "count": 10, "busy_w": busy_w}
    keys = {"catalogue": "[attribution]", "node_names": None, "busy_w": None, "node_type": [node_type]}
    inputs = load_inputs([create_job("7", 10, limit_h=4, start_h=0)], **keys)
    forecast, result = run_workload(inputs, site=replace(SITE, catalogue={"app": ProgramPower(10, 320)}))
    assert result.tables["jobs.csv"]["power_w"].tolist() == [expected_w]
    assert forecast.committed_power.watts[0] == 10 * expected_w


@pytest.mark.parametrize(
    ("text", "expected_w"), [("program,watts,node_watts\napp,10,320\n", 420), ("program,watts\napp,10\n", 110)]
)
def test_catalogue_file_prefers_node_watts(tmp_path, text, expected_w):
    (tmp_path / "catalogue.csv").write_text(text)
    assert load_inputs(catalogue="catalogue.csv").log.jobs["node_w"].tolist() == [expected_w]


@pytest.mark.parametrize("site", [SITE, None])
def test_controller_is_the_headline_and_replaces_the_scripts(site):
    _, result = run_workload(load_inputs(control={}, compare=True, device="gpu", sweep="sweep.csv"), DIP, site=site)
    policies = result.tables["policies.csv"].set_index("policy")
    assert result.metrics.policy == policies.index[0] == "controller"
    assert policies.index[policies["is_exported"]].tolist() == ["controller"]
    assert "reservations" in policies.index
    assert not WORKLOAD.build_exports(result, ExportContext(0, 0, 0, SITE.horizon_s)).files
    actions = (WORKLOAD.build_advice(result) if site else WORKLOAD.build_section(result)).actions
    assert "run joulery control" in " ".join(actions)


def test_controller_plans_the_queue_around_running_jobs_and_the_dip():
    queue = [
        create_job("7", 2, limit_h=4, start_h=0),
        create_job("8", 3, limit_h=3),  # fits beside job 7 in the dip
        create_job("10", 1, limit_h=1, eligible_h=math.inf),
        create_job("11", 11, limit_h=1),
    ]
    _, result = run_workload(load_inputs(queue, control={}), DIP)
    assert result.tables["queue.csv"]["state"].tolist() == ["running", "pending", "held", "blocked"]
    assert result.tables["queue.csv"]["start_s"][1] == HOUR_S
    assert list_steps(result.reservation.horizon_power) == [(0, 5000), (2, 3000), (6, 5000)]
    _, result = run_workload(load_inputs([queue[0], create_job("9", 8, limit_h=3)], control={}), DIP)
    assert result.tables["queue.csv"]["start_s"][1] == 7 * HOUR_S


def test_controller_reports_a_pending_job_that_can_never_start():
    inputs = load_inputs([create_job("9", 8, limit_h=1)], has_history=False, control={})
    _, result = run_workload(inputs, StepPower.constant(3000))
    assert "1 batch job could never start" in result.reservation.unscheduled_work
