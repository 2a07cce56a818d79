import json
import operator
import re
import tomllib

import numpy as np
import pandas as pd
import pytest
from fleet_reference import replay_commands
from round_trip import call_with_round_trip

from flows.errors import InputError
from flows.run_config import configure_site_run
from flows.runner import compute_results, execute_run, ingest_inputs
from flows.site.site_file import parse_site
from flows.workloads.services.fleet import simulation
from optim.fleet import autoscaler_tuning
from simcore.fleet.control import Commands
from simcore.fleet.simulation import presample_arrivals

# Synthetic demand in steps of 30 s, with a period of about 2 h. The validation is the last 120 steps.
COUNTS = np.random.default_rng(0).poisson(450 + 300 * np.sin(np.arange(600) / 40))
SITE = """
[services]
demand = "trace.csv"
model = "moving-average"
horizon = 40
period = "10min"
validate_last = "1h"
leaf_spine = { leaves = 2, spines = 1, servers_per_leaf = 12 }
server_types.server = { cores = 8, idle_w = 160, peak_w = 320 }
switch_types.edge = { card_w = 60, chassis_w = 40 }
switch_types.aggregation = { card_w = 60, chassis_w = 40 }
switch_types.core = { card_w = 60, chassis_w = 40 }
job = { roles.web = { run_s = 4 } }
"""
NETWORK_W = 300
SURGE_COUNTS = np.r_[np.full(540, 150), np.full(60, 900)]  # a step that nothing predicts


@pytest.fixture(autouse=True, scope="module")
def shorten_curves():
    """The trade-off curves take most of the time, and their search is tested in tests/optim."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulation, "CURVE_MARGINS", ())
        for name in ("_CURVE_PERCENTS", "_REFINEMENT_OFFSETS"):
            patch.setattr(autoscaler_tuning, name, ())
        patch.setattr(autoscaler_tuning._Search, "bisect_target", lambda self, delay_s: None)
        yield


def configure_run(directory, counts=COUNTS, extra="", **keys):
    directory.mkdir(exist_ok=True)
    pd.DataFrame({"time": 30 * np.arange(len(counts)), "count": counts}).to_csv(directory / "trace.csv", index=False)
    (directory / "site.toml").write_text(SITE + extra)
    overrides = {f"services.{key}": value for key, value in keys.items()}
    return configure_site_run(directory / "site.toml", directory / "out", overrides=overrides)


def compute_result(directory, counts=COUNTS, extra="", **keys):
    return compute_results(configure_run(directory, counts, extra, **keys)).results["services"]


def load_inputs(directory, extra="", **keys):
    return ingest_inputs(configure_run(directory, extra=extra, **keys))[0]["services"].inputs


def get_policies(result):
    return result.tables["policies.csv"].set_index("policy")


@pytest.fixture(scope="module")
def default_result(tmp_path_factory, shorten_curves):
    return compute_result(tmp_path_factory.mktemp("default_result"))


def test_user_policies_run_beside_built_in_policies(default_result, tmp_path):
    views = []

    def use_all_servers(pool):
        views.append(pool)
        return 1000  # clipped to the pool's 24

    policies = {"all": use_all_servers, "one": lambda pool: 1}
    result = compute_result(tmp_path, hardware="commodity", user_policies=policies)
    table = get_policies(result)
    pd.testing.assert_frame_equal(table.iloc[:4], get_policies(default_result))
    assert (result.metrics, result.notes) == (default_result.metrics, default_result.notes)
    assert table.loc["all"].tolist() == pytest.approx(table.loc["always-on"].tolist(), rel=1e-6)
    assert table["meets_objective"][["all", "one"]].tolist() == [True, False]
    view = next(view for view in views if view.now_s == 630)  # the start of step 501
    assert (15 * view.rates_per_s).reshape(-1, 2).sum(axis=1) == pytest.approx(COUNTS[:501])
    forecast = result.tables["forecast.csv"].iloc[21]
    assert view.forecast_per_s[0] == pytest.approx(forecast.filter(regex="p[159]0").tolist())
    assert (len(view.forecast_per_s), view.capacity_per_s[3], view.ready_servers) == (39, 3 * 8 / 4, 24)


def test_user_policy_sees_no_future_demand(tmp_path):
    def observe_until_surge(counts):
        observations = []

        def record_view(pool):
            observations.append((pool.utilization, pool.rates_per_s.base.sum(), pool.forecast_per_s.sum()))
            if pool.now_s == 1800:
                raise StopSimulationError
            return 10

        with pytest.raises(StopSimulationError, match=r"Raised by user_policies\.mine"):
            compute_result(tmp_path, counts, hardware="commodity", user_policies={"mine": record_view})
        return observations

    class StopSimulationError(Exception):
        pass

    assert observe_until_surge(SURGE_COUNTS) == observe_until_surge(np.full(600, 150))


@pytest.mark.parametrize(
    ("hardware", "policies", "message"),
    [
        ("commodity", {"mine": lambda pool: 2.5}, r"user_policies\.mine: the policy returned 2\.5"),
        ("commodity", {"mine": lambda pool: None}, r"user_policies\.mine: the policy returned None"),
        ("commodity", {"mine": lambda pool: -1}, r"user_policies\.mine: the policy returned -1"),
        ("commodity", {"autoscaler": lambda pool: 1}, "'autoscaler' is a built-in policy"),
        ("commodity", {"mine": lambda job, site: [0]}, r"a policy is called with \(pool\)"),
        (None, {"mine": lambda pool: 1}, r'"popcorns", a policy is called with \(job, site\)'),
    ],
)
def test_invalid_user_policy_is_named(tmp_path, hardware, policies, message):
    with pytest.raises(InputError, match=message):
        compute_result(tmp_path, hardware=hardware, user_policies=policies)


def test_tables_agree_on_energy(default_result):
    policies, metrics = get_policies(default_result), default_result.metrics
    assert list(policies.index) == ["plan", "autoscaler", "autoscaler-tuned", "always-on"]
    assert (policies["jobs"] == COUNTS[-120:].sum()).all()
    by_state_j = default_result.tables["energy.csv"].groupby("policy")["energy_j"].sum()
    assert by_state_j[policies.index].tolist() == pytest.approx(policies["energy_j"].tolist())
    always_on_j = (24 * 160 + NETWORK_W) * 3600 + COUNTS[-120:].sum() * 4 * 20
    assert policies["energy_j"]["always-on"] == pytest.approx(always_on_j, rel=1e-3)
    assert default_result.power.integrate_energy_j(7200) == pytest.approx(metrics.energy_j)
    assert metrics.saving == pytest.approx(1 - policies["energy_j"]["plan"] / policies["energy_j"]["autoscaler"])
    assert metrics.saving > 0
    assert metrics.p99_objective_s["service"] == pytest.approx(1.2 * 4, rel=0.01)


def test_replay_of_targets_matches_independent_model(default_result, tmp_path):
    inputs, targets = load_inputs(tmp_path), default_result.tables["targets.csv"]
    assert (list(targets), targets["time_s"][0]) == (["time_s", "servers"], 0)
    assert targets["servers"].nunique() > 3
    workload = presample_arrivals(inputs.workloads[0], 0)
    commands = Commands(targets["time_s"].to_numpy(), targets["servers"].to_numpy())
    energy_j, latencies_s = replay_commands(inputs.pools[0], workload.times_s[0], commands, workload.start_s, 3600, 0)
    plan = get_policies(default_result).loc["plan"]
    # The file does not say which servers are booting or shutting down at time 0.
    assert energy_j + NETWORK_W * 3600 == pytest.approx(plan["energy_j"], rel=2e-3)
    assert np.mean(latencies_s) == pytest.approx(plan["mean_latency_s"], rel=2e-3)
    assert np.mean(np.array(latencies_s) > 4.8) == pytest.approx(plan["late_fraction"], abs=1e-3)


def test_future_demand_changes_no_earlier_command(default_result, tmp_path):
    changed = compute_result(tmp_path, np.r_[COUNTS[:-60], COUNTS[-60:] // 3]).tables["targets.csv"]
    original = default_result.tables["targets.csv"]
    assert (original["time_s"] <= 1800).sum() > 1
    pd.testing.assert_frame_equal(changed[changed["time_s"] <= 1800], original[original["time_s"] <= 1800])
    assert not changed.equals(original)


def test_missed_objective_exits_with_status_3_and_advice_passes(tmp_path, joulery):
    configure_run(tmp_path, SURGE_COUNTS)
    status, output, error = joulery("plan", tmp_path / "site.toml", "--out", tmp_path / "out")
    assert status == 3
    assert not (tmp_path / "out" / "exports").exists()
    min_servers = int(re.search(r"min_servers = (\d+)", " ".join((output + error).split()))[1])
    assert 15 <= min_servers < 24  # the surge keeps 15 servers busy
    assert not compute_result(tmp_path, SURGE_COUNTS, min_servers=min_servers).violations


def test_unreachable_objective_suggests_one_that_passes(tmp_path):
    (violation,) = compute_result(tmp_path, p99_latency="3s").violations
    assert "min_servers" not in violation
    suggested = re.search(r'p99_latency = "(.*?)"', violation)[1]
    assert not compute_result(tmp_path, p99_latency=suggested).violations


def test_autoscaler_is_exported_if_only_it_meets_objective(tmp_path):
    run = execute_run(configure_run(tmp_path, SURGE_COUNTS, autoscaler={"target_utilization": 0.1}))
    policies, summary = run.table("services/policies.csv").set_index("policy"), run.summary["services"]
    assert policies["meets_objective"][["plan", "autoscaler"]].tolist() == [False, True]
    assert (run.passed, summary["exported_policy"], summary["saving"]) == (True, "autoscaler", 0)
    assert summary["energy_j"] == pytest.approx(policies["energy_j"]["autoscaler"])
    assert "does not beat the autoscaler" in (run.folder / "report.html").read_text()


def test_zero_demand_exports_plan_with_min_servers(tmp_path):
    result = compute_result(tmp_path, np.zeros(600, int), min_servers=3)
    assert (result.metrics.exported_policy, result.tables["targets.csv"]["servers"].tolist()) == ("plan", [3])


def test_cap_below_demand_reports_shortfall(tmp_path):
    # Switches and 24 servers that are off draw 540 W. Five busy servers add 1,550 W, and serve 10 of 15 jobs a second.
    config = configure_run(tmp_path, np.full(600, 450), "[power]\ncap_w = 2100\npue = 1")
    (shortfall,) = (text for text in compute_results(config).verdict.failures if text.startswith("In the validation"))
    assert "powers 5 of the" in shortfall
    assert "and 18,000 requests in total" in shortfall


def test_site_counts_autoscaler_as_usual_and_survives_cache(tmp_path):
    config = configure_run(tmp_path, extra="[power]\ncap_w = 100000\npue = 1")
    direct, cached = (compute_results(config, call) for call in (operator.call, call_with_round_trip))
    result = cached.results["services"]
    assert result.metrics == direct.results["services"].metrics
    assert (cached.verdict.failures, cached.verdict.baseline_labels) == ([], {"services": "the autoscaler"})
    autoscaler_j = get_policies(result)["energy_j"]["autoscaler"]
    assert cached.verdict.baseline.compute_energy_kwh("services") * 3.6e6 == pytest.approx(autoscaler_j)
    reserve_w = result.reservation.reserve.validation.sample_watts(result.power.times_s)
    assert (result.power.watts <= reserve_w).all()
    assert reserve_w.max() < 24 * 320 + NETWORK_W + 1


def test_services_get_disjoint_pools_in_proportion_to_work(tmp_path):
    services = '[[services.service]]\nname = "a"\nscale = 0.6\n[[services.service]]\nname = "b"\nscale = 0.2\n'
    assert [len(pool.servers) for pool in load_inputs(tmp_path, services).pools] == [18, 6]
    pinned = services.replace("0.6", "0.6\npins.web.racks = [0]")
    assert [len(pool.servers) for pool in load_inputs(tmp_path, pinned).pools] == [12, 12]
    targets = compute_result(tmp_path, extra=services).tables["targets.csv"]
    assert (targets["servers"] == targets["servers_a"] + targets["servers_b"]).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"leaf_spine": {"leaves": 100, "spines": 1, "servers_per_leaf": 41}, "server_types.server.cores": 4096},
            "16,793,600 cores; the limit is 16,777,216",
        ),
        ({"min_servers": 25}, "needs 25 servers of its own, but 24 are available"),
        ({"scale": 10}, "the cores of its 24 servers"),
        ({"job": {"roles": {"a": {"run_s": 1}, "b": {"run_s": 1, "input_bytes": {"a": 1e11}}}}}, "the links of its"),
        ({"autoscaler": {"target_utilization": 70}}, "target_utilization"),
        ({"hardware": "blades"}, "hardware"),
    ],
)
def test_invalid_settings_are_rejected(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        load_inputs(tmp_path, **keys)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", "commodity"),
        ('policies = ["plan", "always-on"]', "commodity"),
        ('policies = ["cns"]', "popcorns"),
        ("timers = { server_s = [1] }", "popcorns"),
        ('hardware = "commodity"\npolicies = ["cns"]', "commodity"),
        ('policies = ["cns"]\nserver_types.server.sleep = [{ name = "off", power_w = 5, wake_s = 90 }]', "commodity"),
    ],
)
def test_hardware_selection(tmp_path, keys, expected):
    tables = tomllib.loads(f"[services]\narrivals.rate_per_s = 1\nfat_tree_k = 4\n{keys}")
    assert parse_site(tables, tmp_path / "site.toml").sections[0].settings.selected_hardware == expected


def test_explicit_objective_is_checked_on_popcorns(tmp_path):
    keys = {"arrivals": {"rate_per_s": 5, "length": "5min"}, "fat_tree_k": 4, "model": "moving-average"}
    keys |= {"policies": [], "timers": {"server_s": [1]}, "solver_time_limit": 0, "p99_latency": "0.5s"}
    text = re.sub(r'"(\w+)":', r"\1 =", json.dumps(keys))
    (tmp_path / "site.toml").write_text(f"services = {text}")
    result = compute_results(configure_site_run(tmp_path / "site.toml", tmp_path / "out")).results["services"]
    assert "above p99_latency" in result.violations[0]
    assert '"popcorns" was selected because the site uses timers' in result.notes[0]


@pytest.mark.parametrize("name", ["ordinary", "steady", "tight-deadline", "default-hardware"])
def test_shared_case_has_expected_result(shared, tmp_path, name):
    config = configure_site_run(shared / "cases" / "fleet" / f"{name}.toml", tmp_path)
    result = compute_results(config).results["services"]
    policies, targets, metrics = get_policies(result), result.tables["targets.csv"], result.metrics
    assert metrics.hardware == "commodity"
    if name == "tight-deadline":
        assert metrics.missed == 0 or result.violations
        return
    assert (metrics.missed, result.violations, metrics.exported_policy) == (0, [], "plan")
    mean_commanded = np.diff(targets["time_s"], append=metrics.validation_s) @ targets["servers"] / metrics.validation_s
    assert policies["mean_awake_servers"]["plan"] == pytest.approx(mean_commanded, abs=0.3)  # shutdowns take 30 s
    if name == "ordinary":
        assert metrics.energy_j < 31.6 * 3.6e6
        assert policies["energy_j"]["autoscaler"] == pytest.approx(31.6 * 3.6e6, rel=0.03)
