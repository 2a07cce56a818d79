"""The CSV files of `[services]`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from flows.workloads.services.popcorns.inputs import Inputs
from flows.workloads.services.popcorns.planning import ServicesForecast, ServicesPlan
from flows.workloads.services.popcorns.simulation import Simulations
from flows.workloads.validation_window import build_forecast_table
from optim.placement.planner import Period
from optim.placement.policies.planned import list_ready_servers
from simcore.services.outcome import Latencies

TABLE_FILES = tuple(
    f"{name}.csv"
    for name in ("plan", "awake", "policies", "services", "validation", "forecast", "energy", "power_by_policy")
)


def build_tables(
    inputs: Inputs, forecast: ServicesForecast, plan: ServicesPlan, simulations: Simulations
) -> dict[str, pd.DataFrame]:
    """Build the table of each of `TABLE_FILES`."""
    quantiles_per_s = np.concatenate([forecast.validation_per_s, forecast.horizon_per_s], axis=1)
    return {
        "plan.csv": _build_period_table(inputs, plan.horizon),
        "awake.csv": _build_awake_table(inputs, plan.horizon),
        "policies.csv": _build_policy_table(inputs, simulations),
        "services.csv": _build_service_table(inputs, simulations),
        "validation.csv": _build_period_table(inputs, plan.validation),
        "forecast.csv": build_forecast_table(inputs.demand, inputs.start_step, quantiles_per_s),
        "energy.csv": _build_energy_table(simulations),
        "power_by_policy.csv": _build_power_table(simulations),
    }


def _build_policy_table(inputs: Inputs, simulations: Simulations) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "policy": name,
            **_summarize_latencies(outcome.latencies),
            "energy_j": outcome.window_energy_j,
            "lower_bound_j": simulations.lower_bound_j,
            "simulate_cpu_s": outcome.cpu_s,
            "above_floor_j": outcome.window_energy_j - inputs.floor_w * inputs.workload.end_s,
            "mean_awake_servers": float(outcome.server_awake.sum()),
        }
        for name, (_, outcome) in simulations.results.items()
    )


def _build_service_table(inputs: Inputs, simulations: Simulations) -> pd.DataFrame:
    return pd.DataFrame(
        {"policy": name, "service": service, **_summarize_latencies(latencies)}
        for name, result in simulations.results.items()
        for service, latencies in zip(inputs.demand.values, result.outcome.services, strict=True)
    )


def _build_energy_table(simulations: Simulations) -> pd.DataFrame:
    items = pd.concat(
        pd.DataFrame(result.outcome.window_items).assign(policy=name) for name, result in simulations.results.items()
    )
    totals = items.groupby(["policy", "hardware", "component", "state"], sort=False, as_index=False).sum()
    return totals[totals["energy_j"] != 0]


def _build_power_table(simulations: Simulations) -> pd.DataFrame:
    return pd.concat(
        pd.DataFrame(
            {
                "policy": name,
                "time_s": outcome.edges_s[:-1],
                "server_w": outcome.server_w,
                "network_w": outcome.network_w,
                "awake_servers": outcome.awake_servers,
            }
        )
        for name, (_, outcome) in simulations.results.items()
    )


def _build_period_table(inputs: Inputs, periods: Sequence[Period]) -> pd.DataFrame:
    table = pd.DataFrame(
        {
            "jobs_per_s": sum(period.demand_per_s),
            "servers": period.result.solution.servers.sum(),
            "switches": len(set(inputs.resources.cluster.card_switch[period.result.solution.cards])),
            "line_cards": period.result.solution.cards.sum(),
            "power_w": period.power_w,
            "method": period.result.method,
            "gap": period.result.gap,
            "fallback": period.result.fallback,
            "shortfall": period.shortfall,
            "solve_s": period.result.time_s,
        }
        for period in periods
    )
    return pd.concat([_format_period_bounds(inputs, periods), table], axis=1)


def _build_awake_table(inputs: Inputs, periods: Sequence[Period]) -> pd.DataFrame:
    """List the servers and line cards to keep awake in each period, by name."""
    cluster, rows = inputs.resources.cluster, []
    card_slots = np.arange(len(cluster.card_switch)) - np.searchsorted(cluster.card_switch, cluster.card_switch)
    for bounds, period in zip(_format_period_bounds(inputs, periods).itertuples(index=False), periods, strict=True):
        for server in sorted(list_ready_servers(inputs.resources, period.result.solution)):
            rows.append((*bounds, "server", cluster.servers[server], cluster.switches[cluster.rack_of[server]]))
        for card in np.flatnonzero(period.result.solution.cards):
            switch = cluster.switches[cluster.card_switch[card]]
            rows.append((*bounds, "line card", f"{switch}/{card_slots[card]}", switch))
    return pd.DataFrame(rows, columns=["start", "end", "kind", "name", "switch"])


def _format_period_bounds(inputs: Inputs, periods: Sequence[Period]) -> pd.DataFrame:
    steps = inputs.start_step + np.array([(period.start_s, period.end_s) for period in periods]) / inputs.demand.step_s
    return pd.DataFrame(inputs.demand.format_step_times(steps), columns=["start", "end"])


def _summarize_latencies(latencies: Latencies) -> dict[str, float]:
    return {
        "jobs": latencies.jobs,
        "missed": latencies.missed,
        "mean_latency_s": latencies.mean_s,
        "p99_latency_s": latencies.compute_quantile_s(0.99),
    }
