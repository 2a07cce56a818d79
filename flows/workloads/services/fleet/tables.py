"""The CSV files of `[services]` on commodity hardware."""

import operator
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import pandas as pd

from flows.workloads.services.fleet.inputs import FleetInputs
from flows.workloads.services.fleet.planning import FleetForecast, FleetPlan
from flows.workloads.services.fleet.pools import estimate_power_w
from flows.workloads.services.fleet.simulation import FleetSimulations, PoolSimulations
from flows.workloads.validation_window import build_forecast_table
from optim.fleet.autoscaler_tuning import SweepPoint
from simcore.fleet.outcome import PoolOutcome, compute_late_fraction

TABLE_FILES = tuple(
    f"{name}.csv"
    for name in ("targets", "plan", "policies", "services", "tradeoff", "forecast", "energy", "power_by_policy")
)


def build_tables(inputs: FleetInputs, plan: FleetPlan, simulations: FleetSimulations) -> dict[str, pd.DataFrame]:
    """Build the table of each of `TABLE_FILES`."""
    return {
        "targets.csv": _build_target_table(simulations),
        "plan.csv": pd.concat(_build_horizon_tables(inputs, plan), ignore_index=True),
        "policies.csv": _build_policy_table(inputs, simulations),
        "services.csv": _build_service_table(inputs, simulations),
        "tradeoff.csv": pd.DataFrame(_list_tradeoff_rows(simulations)),
        "forecast.csv": _build_forecast_table(inputs, plan.forecast),
        "energy.csv": _build_energy_table(inputs, simulations),
        "power_by_policy.csv": pd.concat(_build_power_tables(inputs, simulations)),
    }


def _build_target_table(simulations: FleetSimulations) -> pd.DataFrame:
    """List the commands that the simulator obeyed under `plan`, from the one in force at time 0."""
    commands = {name: pool.outcomes["plan"].commands for name, pool in simulations.pools.items()}
    times_s = np.unique(np.concatenate([[0.0], *(np.clip(own.times_s, 0, None) for own in commands.values())]))
    counts = {f"servers_{name}": own.sample_servers(times_s) for name, own in commands.items()}
    return pd.DataFrame({"time_s": times_s, "servers": sum(counts.values()), **(counts if len(counts) > 1 else {})})


def _build_horizon_tables(inputs: FleetInputs, plan: FleetPlan) -> Iterator[pd.DataFrame]:
    demand, horizon = inputs.demand, inputs.settings.horizon
    for service, (name, own) in enumerate(zip(demand.values, plan.pools, strict=True)):
        edges = np.arange(len(own.expected_servers) + 1) * own.rule.slot_s / demand.step_s  # in steps from now
        slot_count = int((edges[:-1] < horizon).sum())
        edges, servers = edges[: slot_count + 1].clip(0, horizon), own.expected_servers[:slot_count]
        cumulative_jobs = np.r_[0, plan.forecast.quantiles[service, -1, :, 1].cumsum()]
        jobs_per_s = np.diff(np.interp(edges, np.arange(horizon + 1), cumulative_jobs)) / np.diff(edges) / demand.step_s
        times = demand.format_step_times(demand.step_count + edges)
        yield pd.DataFrame(
            {
                "start": times[:-1],
                "end": times[1:],
                "service": name,
                "jobs_per_s": jobs_per_s,
                "servers": servers,
                "upper_servers": own.expected_peak_servers[:slot_count],
                "power_w": estimate_power_w(inputs.pools[service], servers, jobs_per_s),
            }
        )


def _summarize_policy(pools: Sequence[PoolSimulations], policy: str) -> dict[str, float]:
    outcomes = [pool.outcomes[policy] for pool in pools]
    latencies = reduce(operator.add, (outcome.latencies for outcome in outcomes))
    late_count = sum(
        outcome.jobs * compute_late_fraction(outcome.latencies, pool.objective.p99_s)
        for pool, outcome in zip(pools, outcomes, strict=True)
        if outcome.jobs
    )
    return {
        "jobs": latencies.jobs,
        "missed": latencies.missed,
        "mean_latency_s": latencies.mean_s,
        "p99_latency_s": latencies.compute_quantile_s(0.99),
        "energy_j": sum(outcome.energy_j for outcome in outcomes),
        "mean_awake_servers": sum(outcome.mean_powered_servers for outcome in outcomes),
        "spare_servers": sum(outcome.mean_spare_servers for outcome in outcomes),
        "late_fraction": late_count / max(latencies.jobs, 1),
        "boots": sum(outcome.boot_count for outcome in outcomes),
        "meets_objective": all(pool.objective.is_met_by(pool.outcomes[policy]) for pool in pools),
    }


def _build_policy_table(inputs: FleetInputs, simulations: FleetSimulations) -> pd.DataFrame:
    pools = list(simulations.pools.values())
    table = pd.DataFrame({"policy": policy, **_summarize_policy(pools, policy)} for policy in inputs.policy_names)
    table["energy_j"] += inputs.constant_w * inputs.validation_s
    return table.assign(above_floor_j=table["energy_j"] - inputs.floor_w * inputs.validation_s)


def _build_service_table(inputs: FleetInputs, simulations: FleetSimulations) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "policy": policy,
            "service": name,
            **_summarize_policy([pool], policy),
            "p99_objective_s": pool.objective.p99_s,
        }
        for policy in inputs.policy_names
        for name, pool in simulations.pools.items()
    ).rename(columns={"energy_j": "server_energy_j"})


def _list_tradeoff_rows(simulations: FleetSimulations) -> Iterator[dict[str, object]]:
    for name, pool in simulations.pools.items():
        points: list[tuple[str, PoolOutcome | SweepPoint, dict[str, float]]] = [
            ("plan", outcome, {"margin": margin}) for margin, outcome in pool.plan_curve.items()
        ]
        points += [
            (
                "autoscaler",
                point,
                {
                    "target_utilization": point.settings.target_utilization,
                    "scale_down_delay_s": point.settings.scale_down_delay_s,
                },
            )
            for point in pool.sweep.frontier
        ]
        for policy, point, settings in points:
            yield {
                "service": name,
                "policy": policy,
                "server_energy_j": point.energy_j,
                "p99_latency_s": point.p99_s,
                "spare_servers": point.mean_spare_servers,
                "missed": point.missed,
                **settings,
            }


def _build_forecast_table(inputs: FleetInputs, forecast: FleetForecast) -> pd.DataFrame:
    """Each step has the forecast from the latest origin at or before it."""
    steps = np.arange(inputs.start_step, inputs.demand.step_count + inputs.settings.horizon)
    indices = np.searchsorted(forecast.origins, steps, side="right") - 1
    quantiles = forecast.quantiles[:, indices, steps - forecast.origins[indices]]
    return build_forecast_table(inputs.demand, inputs.start_step, quantiles / inputs.demand.step_s)


def _build_energy_table(inputs: FleetInputs, simulations: FleetSimulations) -> pd.DataFrame:
    rows = []
    for policy in inputs.policy_names:
        for name, pool in simulations.pools.items():
            rows += [(policy, "servers", name, *item) for item in pool.outcomes[policy].state_energy_j.items()]
        rows.append((policy, "servers", "unassigned", "off", inputs.unassigned_w * inputs.validation_s))
        rows.append((policy, "switches", "network", "active", inputs.network_w * inputs.validation_s))
    table = pd.DataFrame(rows, columns=["policy", "hardware", "component", "state", "energy_j"])
    return table[table["energy_j"] != 0]


def _build_power_tables(inputs: FleetInputs, simulations: FleetSimulations) -> Iterator[pd.DataFrame]:
    for policy in inputs.policy_names:
        outcomes = simulations.list_outcomes(policy)
        yield pd.DataFrame(
            {
                "policy": policy,
                "time_s": outcomes[0].edges_s[:-1],
                "server_w": inputs.unassigned_w + sum(outcome.mean_w for outcome in outcomes),
                "network_w": inputs.network_w,
                "awake_servers": sum(outcome.powered_servers for outcome in outcomes),
                "busy_servers": sum(outcome.busy_servers for outcome in outcomes),
            }
        )
