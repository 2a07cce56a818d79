"""The CSV files of `[ddc]`. Times count from the start of the validation window or, in plan.csv, of the horizon."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from flows.workloads.ddc.inputs import Inputs
from flows.workloads.ddc.planning import DdcForecast
from flows.workloads.validation_window import build_forecast_table
from optim.ddc import Replay
from simcore.arrays import Floats
from simcore.ddc.center import Center

TABLE_FILES = tuple(
    f"{name}.csv"
    for name in ("policies", "services", "shortages", "decisions", "latency", "held", "plan", "allocation", "forecast")
)


def build_tables(
    inputs: Inputs, forecast: DdcForecast, horizon: Replay, replays: Sequence[Replay]
) -> dict[str, pd.DataFrame]:
    """Build the table of each of `TABLE_FILES`, from the simulations of the horizon and of the validation window."""
    center, demand = inputs.planner.center, inputs.demand
    quantiles_per_s = forecast.horizon_requests / inputs.settings.scale / demand.step_s
    return {
        "policies.csv": _build_policy_table(center, replays),
        "services.csv": _build_service_table(center, replays),
        "shortages.csv": _build_shortage_table(center, replays),
        "decisions.csv": _build_decision_table(replays),
        "latency.csv": _build_latency_table(center, replays),
        "held.csv": _build_resource_table(center, replays),
        "plan.csv": _build_plan_table(center, horizon),
        "allocation.csv": _build_allocation_table(center, horizon),
        "forecast.csv": build_forecast_table(demand, demand.step_count, quantiles_per_s),
    }


def compute_power_w(center: Center, replay: Replay) -> Floats:
    """Return the power of the pools and their switches in each second."""
    return replay.outcome.compute_w + replay.outcome.memory_w + center.switches_w


def _build_policy_table(center: Center, replays: Sequence[Replay]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "policy": replay.policy,
            "requests": replay.outcome.requests.sum(),
            "violation_s": replay.outcome.violated.sum(),
            "resource_s": replay.outcome.resources.sum().round(3),
            "dropped": replay.outcome.dropped.sum(),
            "short_s": np.count_nonzero(replay.worker_shortfall),
            "energy_j": compute_power_w(center, replay).sum().round(3),
            **{
                column: sum(
                    decision.number
                    for decision in replay.decisions
                    if decision.action == action and decision.time_s >= 0
                )
                for column, action in [("added", "add"), ("released", "release"), ("rerouted", "reroute")]
            },
        }
        for replay in replays
    )


def _build_service_table(center: Center, replays: Sequence[Replay]) -> pd.DataFrame:
    frames = []
    for replay in replays:
        outcome = replay.outcome
        completed = outcome.requests - outcome.dropped
        total_s = np.nansum(outcome.latency_s * completed, axis=0)
        columns = {
            "policy": replay.policy,
            "service": list(center.profile.services),
            "limit_s": center.limit_s,
            "requests": outcome.requests.sum(axis=0),
            "mean_latency_s": total_s / np.where(completed.any(axis=0), completed.sum(axis=0), np.nan),
            "violation_s": outcome.violated.sum(axis=0),
            "dropped": outcome.dropped.sum(axis=0),
            "short_s": np.count_nonzero(replay.worker_shortfall, axis=0),
            "most_workers_short": replay.worker_shortfall.max(axis=0),
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def _build_shortage_table(center: Center, replays: Sequence[Replay]) -> pd.DataFrame:
    """List each interval in which a service needed more workers than the pools had."""
    rows = [
        (replay.policy, name, start, end, shortfall[start:end].max(), violated[start:end].sum())
        for replay in replays
        for name, shortfall, violated in zip(
            center.profile.services, replay.worker_shortfall.T, replay.outcome.violated.T, strict=True
        )
        for start, end in np.flatnonzero(np.diff(shortfall > 0, prepend=False, append=False)).reshape(-1, 2)
    ]
    return pd.DataFrame(rows, columns=["policy", "service", "start_s", "end_s", "most_workers_short", "violation_s"])


def _build_decision_table(replays: Sequence[Replay]) -> pd.DataFrame:
    """List the decisions, with negative times in the warm-up. CPU times are omitted, to keep the table reproducible."""
    frames = {replay.policy: pd.DataFrame(replay.decisions).drop(columns="cpu_s") for replay in replays}
    return pd.concat(frames, names=["policy"]).reset_index(level=0)


def _build_latency_table(center: Center, replays: Sequence[Replay]) -> pd.DataFrame:
    requests = replays[0].outcome.requests
    columns = {
        "time_s": np.repeat(np.arange(len(requests)), requests.shape[1]),
        "service": np.tile(np.array(list(center.profile.services), object), len(requests)),
        "requests": requests.ravel(),
    }
    return pd.DataFrame(
        columns | {f"{replay.policy}_s": replay.outcome.latency_s.ravel().round(7) for replay in replays}
    )


def _build_resource_table(center: Center, replays: Sequence[Replay]) -> pd.DataFrame:
    return pd.concat(
        pd.DataFrame(
            {
                "policy": replay.policy,
                "time_s": np.arange(len(replay.worker_shortfall)),
                "resources": replay.outcome.resources.round(3),
                "compute_w": replay.outcome.compute_w.round(1),
                "memory_w": replay.outcome.memory_w.round(1),
                "total_w": compute_power_w(center, replay).round(1),
            }
        )
        for replay in replays
    )


def _build_plan_table(center: Center, horizon: Replay) -> pd.DataFrame:
    """List the number of workers of every step, at each time at which one of those numbers changes."""
    workers = {max(time_s, 0.0): counts for time_s, counts in horizon.workers.items()}
    rows = [
        (round(time_s, 3), *_get_step_labels(center, step), count)
        for time_s, counts in workers.items()
        for step, count in enumerate(counts)
    ]
    return pd.DataFrame(rows, columns=["time_s", "service", "step", "micro_service", "workers"])


def _build_allocation_table(center: Center, horizon: Replay) -> pd.DataFrame:
    """List every worker at the end of the horizon."""
    rows = [
        (
            *_get_step_labels(center, step),
            *(center.names[pool] for pool in (queue, route.memory, route.compute)),
            center.format_path(queue, route.inbound),
            center.format_path(route.memory, route.paging),
            center.format_path(route.compute, route.outbound),
        )
        for step, (queue, routes) in enumerate(zip(horizon.queues, horizon.routes, strict=True))
        for route in routes
    ]
    pools, paths = ["queue_pool", "memory_pool", "compute_pool"], ["input_path", "paging_path", "output_path"]
    return pd.DataFrame(rows, columns=["service", "step", "micro_service", *pools, *paths])


def _get_step_labels(center: Center, step: int) -> tuple[str, int, str]:
    service = center.steps[step].service
    return list(center.profile.services)[service], step - center.first_step[service] + 1, center.steps[step].name
