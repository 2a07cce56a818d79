"""Tests of the reserve, the history and the exports' expiry of the workloads that serve a demand trace."""

import numpy as np
import pandas as pd
import pytest

from flows.run_config import configure_site_run
from flows.runner import ingest_inputs
from flows.sections import Context
from flows.workloads.base import PowerBudget, SiteContext
from flows.workloads.exports import EXPIRY_METRIC, ExportContext
from flows.workloads.power_trials import compute_metered_peaks_w
from flows.workloads.registry import load_workload_type
from simcore.steps import StepPower

WINDOW_S = 1200
SECTION_KEYS = {
    "services": 'hardware = "popcorns"\nfat_tree_k = 4\ntimers = { server_s = [0, 0, 3], card_s = [0, 0, 0, 3] }',
    "ddc": "",
}
for_each_workload = pytest.mark.parametrize("name", SECTION_KEYS)


def load_inputs(directory, name, counts, start="2020-01-06"):
    """Return the inputs of the section `name` for `counts`, which are per minute."""
    times = pd.date_range(start, periods=len(counts), freq="min") if start else 60 * np.arange(len(counts))
    pd.DataFrame({"time": times, "requests": counts}).to_csv(directory / "demand.csv", index=False)
    (directory / "site.toml").write_text(
        f'[{name}]\ndemand = "demand.csv"\nmodel = "moving-average"\ncontext = 20\nhorizon = 5\npolicies = ["plan"]\n'
        f"solver_time_limit = 0\nvalidate_last = {WINDOW_S}\n{SECTION_KEYS[name]}"
    )
    return ingest_inputs(configure_site_run(directory / "site.toml", directory / "out"))[0][name].inputs


def run_workload(directory, name, counts, cap_window_s=0.0, start="2020-01-06"):
    workload, inputs = load_workload_type(name), load_inputs(directory, name, counts, start)
    site = SiteContext(3600, WINDOW_S, cap_window_s)
    forecast = workload.forecast_load(inputs, site, Context())
    plan = workload.optimize_plan(inputs, forecast, PowerBudget(site), 0)
    return workload.build_result(inputs, forecast, plan, workload.simulate_policies(inputs, plan, 0))


def test_metered_peaks_match_hand_calculation():
    power, starts_s = StepPower([0, 10, 12, 40], [100, 600, 100, 0]), np.array([0.0, 30.0])
    assert compute_metered_peaks_w(power, starts_s, 40, 0).tolist() == [600, 100]
    assert compute_metered_peaks_w(power, starts_s, 40, 10) == pytest.approx([200, 100])


@for_each_workload
@pytest.mark.parametrize(("rate_per_s", "cap_window_s"), [(3, 0), (18, 0), (30, 0), (30, 300)])
def test_reserve_bounds_poisson_demand(tmp_path, name, rate_per_s, cap_window_s):
    counts = np.random.default_rng(rate_per_s).poisson(60 * rate_per_s, 120)
    result = run_workload(tmp_path, name, counts, cap_window_s)
    peak_w = compute_metered_peaks_w(result.power, np.zeros(1), WINDOW_S, cap_window_s)[0]
    for reserve in result.reservation.reserve:
        assert peak_w < 1.05 * reserve.watts.min() and reserve.watts.max() < (1.1 if cap_window_s else 1.5) * peak_w
    energy_j = result.tables["policies.csv"].set_index("policy")["energy_j"]["plan"]
    assert result.power.integrate_energy_j(WINDOW_S) == pytest.approx(energy_j, rel=1e-8)
    history = result.reservation.history
    assert history.duration_s == 6000
    for past, simulated in [(history.plan, result.power), (history.baseline, result.reservation.baseline_power)]:
        assert past.integrate_energy_j(6000) / 6000 == pytest.approx(
            simulated.integrate_energy_j(WINDOW_S) / WINDOW_S, rel=0.02
        )
    assert (history.upper.sample_watts(history.plan.times_s) >= history.plan.watts).all()


@for_each_workload
def test_surge_raises_only_horizon_reserve(tmp_path, name):
    calm, surged = (run_workload(tmp_path, name, np.r_[[300] * 60, [count] * 20]) for count in (300, 2400))
    assert repr(surged.reservation.reserve.validation) == repr(calm.reservation.reserve.validation)
    assert surged.reservation.reserve.horizon.watts.min() >= surged.power.watts.max() > calm.power.watts.max()


@for_each_workload
def test_short_bursts_do_not_set_averaged_reserve(tmp_path, name):
    counts = np.tile([3600, *[120] * 19], 5)
    instantaneous, averaged = (run_workload(tmp_path, name, counts, window_s) for window_s in (0, 900))
    mean_peak_w = compute_metered_peaks_w(averaged.power, np.zeros(1), WINDOW_S, 900)[0]
    reserve_w = averaged.reservation.reserve.validation.watts.max()
    assert mean_peak_w / 1.05 < reserve_w < 1.15 * mean_peak_w
    assert reserve_w < instantaneous.power.watts.max() < 1.05 * instantaneous.reservation.reserve.validation.watts.min()


@for_each_workload
def test_history_follows_past_demand(tmp_path, name):
    result = run_workload(tmp_path, name, np.r_[[2400] * 30, [120] * 50])
    busy_w, calm_w = result.reservation.history.plan.sample_watts([0, 3000])
    assert calm_w == pytest.approx(result.power.integrate_energy_j(WINDOW_S) / WINDOW_S) and busy_w > 1.05 * calm_w


@pytest.mark.parametrize("days", [0, 400])
def test_horizon_starts_at_now(tmp_path, days):
    """Demand peaks from 12:00 to 13:00. The trace ends at midnight, and now is 08:00."""
    inputs = load_inputs(tmp_path, "ddc", np.tile(np.r_[[60] * 720, [600] * 60, [60] * 660], 2))
    site = SiteContext(8 * 3600, WINDOW_S + (24 * days + 8) * 3600)
    upper = load_workload_type("ddc").forecast_load(inputs, site, Context()).upper
    horizon = StepPower(upper.horizon.times_s, upper.horizon.rates_per_s[:, 0])
    assert horizon.sample_watts(3600 * np.array([0, 2, 4.5, 7.9])) == pytest.approx([1, 1, 10, 1])
    assert upper.horizon.end_s >= site.horizon_s and upper.validation.end_s >= site.now_s + site.horizon_s


@for_each_workload
def test_zero_demand_keeps_minimum_awake(tmp_path, name):
    result = run_workload(tmp_path, name, np.zeros(60))
    plan = result.tables["plan.csv"]
    if name == "services":  # the two tasks of a job need two servers, and the three switches on their path to the core
        assert (plan[["servers", "switches", "jobs_per_s"]] == [2, 3, 0]).all(axis=None)
    else:
        assert plan["workers"].min() == 1
    assert 0 < result.power.watts.max() <= result.reservation.reserve.validation.watts.min()
    assert load_workload_type(name).build_section(result)


@for_each_workload
@pytest.mark.parametrize(
    ("start", "end_s"), [("2020-01-06", 1578272400), ("2020-01-06T00:00Z", 1578272400), ("", 1.7e9)]
)
def test_exports_expire_from_data_time(tmp_path, name, start, end_s):
    result = run_workload(tmp_path, name, np.full(60, 60), start=start)
    samples = load_workload_type(name).build_exports(result, ExportContext(now_s=1.8e9, modified_s=1.7e9)).samples
    expected_s = end_s + (120 if name == "services" else 300)  # two periods, or the horizon
    assert [sample.value for sample in samples if sample.metric == EXPIRY_METRIC] == [expected_s]
