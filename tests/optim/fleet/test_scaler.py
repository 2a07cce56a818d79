"""The predictive scaler, checked in the simulator on synthetic demand."""

from dataclasses import replace

import numpy as np
import pytest

from optim.fleet.observations import bin_arrivals
from optim.fleet.queueing import QueueModel
from optim.fleet.rule import ScalingRule, Signal, Tier, build_tiers, compute_signals
from optim.fleet.scaler import CURVE_MARGINS, Forecasts, PredictiveScaler
from simcore.arrays import Floats
from simcore.arrivals import Workload
from simcore.fleet.control import Commands
from simcore.fleet.pool import Pool
from simcore.fleet.simulation import simulate_pool
from simcore.hardware import ServerType
from simcore.jobs import Job, Role

HOUR_S = 3600


def build_pool(run_s: float = 1.0, cores: int = 8, wake_s: float = 180, exponential: bool = False) -> Pool:
    sleep = [{"name": "off", "power_w": 10, "enter_s": 30, "wake_s": wake_s}]
    server = ServerType.model_validate({"cores": cores, "idle_w": 120, "peak_w": 400, "sleep": sleep})
    return Pool(servers=(server,) * 32, job=Job(roles={"web": Role(run_s=run_s)}, exponential=exponential))


def sample_counts(times_h: list[float], rates_per_s: list[float], step_s: float = 60) -> Floats:
    """Sample Poisson counts for a piecewise linear rate."""
    rates = np.interp(np.arange(0, times_h[-1] * HOUR_S, step_s) / HOUR_S, times_h, rates_per_s)
    return np.random.default_rng(1).poisson(rates * step_s).astype(float)


def build_scaler(
    pool: Pool, counts: Floats, step_s: float = 60, history_h: float = 1, is_oracle: bool = False
) -> tuple[PredictiveScaler, Workload]:
    """Replan every 30 minutes, with a forecast of the last count or, if `is_oracle`, of the true counts."""
    spacing, start = round(1800 / step_s), round(history_h * HOUR_S / step_s)
    workload = Workload(counts[None, start - spacing :].astype(np.int64), step_s, spacing)
    origins = np.arange(0, len(counts) + 1, spacing)
    steps = origins[:, None] + (np.arange(2 * spacing) if is_oracle else np.full(2 * spacing, -1))
    quantiles = counts[steps.clip(0, len(counts) - 1), None] * np.array([0.9, 1, 1.1])
    forecasts = Forecasts((origins - start) * float(step_s), quantiles)
    return PredictiveScaler(pool, workload, 0, counts[: start - spacing], forecasts), workload


def compute_objective_s(pool: Pool, workload: Workload) -> float:
    return 1.2 * simulate_pool(pool, workload, Commands.constant(len(pool.servers)), 0).p99_s


@pytest.mark.parametrize(
    ("pool", "times_h", "rates_per_s", "step_s", "max_spare_servers"),
    [
        pytest.param(build_pool(), [0, 4], [100, 100], 60, 3, id="steady"),
        pytest.param(build_pool(), [0, 3], [100, 100], 1, 4, id="one-second steps"),
        pytest.param(build_pool(), [0, 8], [60, 110], 900, 4, id="15-minute steps"),
        pytest.param(build_pool(), [0, 1.5, 3, 4], [30, 30, 180, 180], 60, 4.5, id="ramp after steady history"),
        pytest.param(build_pool(), [0, 2, 4], [180, 180, 10], 60, 4, id="falling"),
        pytest.param(build_pool(cores=1), [0, 6], [2, 2], 60, 6, id="small pool"),
        pytest.param(build_pool(run_s=180), [0, 24], [0.4, 0.4], 60, 8, id="long jobs"),
        pytest.param(build_pool(exponential=True), [0, 4], [100, 100], 60, 3, id="exponential"),
        pytest.param(build_pool(wake_s=0), [0, 2, 4], [30, 150, 30], 60, 3, id="no boot delay"),
        pytest.param(build_pool(wake_s=900), [0, 2, 5], [80, 80, 160], 60, 8, id="slow boot"),
    ],
)
def test_meets_objective_with_few_spare_servers(
    pool: Pool, times_h: list[float], rates_per_s: list[float], step_s: float, max_spare_servers: float
) -> None:
    scaler, workload = build_scaler(pool, sample_counts(times_h, rates_per_s, step_s), step_s)
    outcome = simulate_pool(pool, workload, scaler.plan().commands, 0)
    assert outcome.p99_s <= compute_objective_s(pool, workload)
    assert outcome.mean_spare_servers <= max_spare_servers


def test_keeps_capacity_for_unpredictable_bursts() -> None:
    pool, rng = build_pool(), np.random.default_rng(2)
    counts = 60.0 * np.where(rng.random(360) < 0.05, 150, 0)
    scaler, workload = build_scaler(pool, counts, history_h=3)
    assert simulate_pool(pool, workload, scaler.plan().commands, 0).p99_s <= compute_objective_s(pool, workload)


def test_forecast_starts_servers_before_a_scheduled_step() -> None:
    pool, counts = build_pool(), 60.0 * np.where(np.arange(720) % 90 < 45, 30, 150)
    outcomes = []
    for is_oracle in (True, False):
        scaler, workload = build_scaler(pool, counts, history_h=9, is_oracle=is_oracle)
        outcomes.append(simulate_pool(pool, workload, scaler.plan().commands, 0))
        assert outcomes[-1].p99_s <= 1.2
    assert outcomes[0].mean_spare_servers < 0.7 * outcomes[1].mean_spare_servers


def test_zero_demand_keeps_min_servers() -> None:
    plan = build_scaler(build_pool().model_copy(update={"min_servers": 2}), np.zeros(180))[0].plan()
    assert set(plan.commands.servers) == set(plan.expected_peak_servers) == {2}


def test_empty_history_starts_with_every_server() -> None:
    commands = build_scaler(build_pool(), sample_counts([0, 2], [50, 50]), history_h=0.5)[0].plan().commands
    assert commands.servers[0] == 32
    assert commands.servers[-1] < 12


@pytest.mark.parametrize("change_s", [60, 1800, 4020])
def test_future_demand_changes_no_earlier_command(change_s: int) -> None:
    counts = sample_counts([0, 3], [40, 90])
    changed_counts = np.where(np.arange(len(counts)) < 60 + change_s // 60, counts, 2 * counts)
    original, changed = (build_scaler(build_pool(), values)[0].plan().commands for values in (counts, changed_counts))
    times_s = np.arange(-1800.0, change_s + 1)
    assert np.array_equal(original.sample_servers(times_s), changed.sample_servers(times_s))
    assert changed.sample_servers(times_s[-1:] + 60) > original.sample_servers(times_s[-1:] + 60)


def test_commands_are_the_published_rules_applied_to_arrival_times() -> None:
    scaler, workload = build_scaler(build_pool(), sample_counts([0, 2, 3], [20, 90, 30]))
    arrivals_s = np.concatenate([times_s for times_s, _ in workload.iter_chunks(0)])
    rules, times_s, desired = scaler.build_rules(), np.arange(0.0, workload.end_s, 15), []
    for time_s in times_s:
        rule = [rule for rule in rules if rule.start_s <= time_s][-1]
        windows_s = np.array([signal.window_s for signal in rule.signals])
        rates_per_s = (
            np.searchsorted(arrivals_s, time_s) - np.searchsorted(arrivals_s, time_s - windows_s)
        ) / windows_s
        offsets_per_s = rule.offsets_per_s[int((time_s - rule.start_s) // rule.slot_s)]
        desired.append(np.ceil(max(rule.weights @ rates_per_s + offsets_per_s) / 8))
    expected = np.lib.stride_tricks.sliding_window_view(desired, 12).max(axis=1)
    assert np.array_equal(scaler.plan().commands.sample_servers(times_s[11:]), expected)


def test_margin_increases_server_time() -> None:
    scaler, workload = build_scaler(build_pool(), sample_counts([0, 3], [60, 120]))
    times_s = np.arange(0, workload.end_s, 15)
    means = [scaler.plan(margin).commands.sample_servers(times_s).mean() for margin in CURVE_MARGINS]
    assert (np.diff(means) > 0).all()


def test_rule_matches_hand_calculation_on_two_server_types() -> None:
    pool = build_pool()
    servers = (*pool.servers[:2], *[pool.servers[0].model_copy(update={"cores": 2})] * 3)
    tiers = build_tiers(Pool(servers=servers, job=pool.job))
    assert tiers == (Tier(0, 8, 2), Tier(16, 2, 3))
    signals = (Signal(30), Signal(15, peak_s=30))
    values = compute_signals(signals, np.array([60.0, 240, 0, 0]), 15)
    assert values.tolist() == [[0, 0], [4, 4], [10, 16], [8, 16], [0, 0]]
    rule = ScalingRule(signals, np.eye(2), np.array([[0.0, 1], [99, 0]]), 0, 60, tiers, 1, 5, 15, 60)
    assert rule.compute_desired(values, np.arange(5) * 15.0).tolist() == [1, 1, 3, 3, 5]
    assert replace(rule, min_servers=2).compute_desired(values[:1], np.zeros(1)).tolist() == [2]


@pytest.mark.parametrize("rate_per_s", [3, 30, 1000])
def test_headroom_is_within_one_server_of_erlang_c(rate_per_s: int) -> None:
    model = QueueModel(service_s=1, max_wait_s=0.2, late_budget=0.01, variability=1)
    blocking, server_count, late_probability = 1.0, 0, 1.0
    while late_probability > 0.003:
        server_count += 1
        blocking = rate_per_s * blocking / (server_count + rate_per_s * blocking)
        if server_count > rate_per_s:
            wait_probability = blocking / (1 - rate_per_s / server_count * (1 - blocking))
            late_probability = wait_probability * np.exp(-0.2 * (server_count - rate_per_s))
    headroom_per_s = model.compute_headroom_per_s(np.array([float(rate_per_s)]))[0]
    assert rate_per_s + headroom_per_s == pytest.approx(server_count, abs=1)


@pytest.mark.parametrize("step_s", [0.5, 7, 900])
def test_binning_preserves_job_counts(step_s: float) -> None:
    workload = Workload(np.full((1, 60), 11), step_s)
    observations = bin_arrivals(workload, 0, np.full(90, 5.0), 15)
    start = observations.find_index(0)
    assert (observations.counts[:start].sum(), observations.counts[start:].sum()) == pytest.approx((450, 660))


def test_rejects_invalid_input() -> None:
    workload, forecasts = Workload(np.ones((1, 5), int), 60), Forecasts(np.zeros(1), np.ones((1, 5, 3)))
    with pytest.raises(ValueError, match="history must"):
        PredictiveScaler(build_pool(), workload, 0, np.array([np.nan]), forecasts)
    with pytest.raises(ValueError, match="origins_s must start"):
        PredictiveScaler(build_pool(), workload, 0, np.zeros(0), replace(forecasts, origins_s=np.ones(1)))
    with pytest.raises(ValueError, match="margin must"):
        PredictiveScaler(build_pool(), workload, 0, np.zeros(0), forecasts).plan(-1)
    with pytest.raises(ValueError, match="quantiles must"):
        Forecasts(np.zeros(2), np.ones((1, 5, 3)))
