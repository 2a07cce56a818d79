"""Reduces the placement plan and its simulations to a result."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from flows.formatting import format_duration
from flows.workloads.services.popcorns.inputs import Inputs
from flows.workloads.services.popcorns.planning import ServicesForecast, ServicesPlan
from flows.workloads.services.popcorns.result import TAIL_FRACTIONS, PolicyProfile, ServicesMetrics, ServicesResult
from flows.workloads.services.popcorns.simulation import Simulations
from flows.workloads.services.popcorns.tables import build_tables
from simcore.services.outcome import Outcome


def build_result(
    inputs: Inputs, forecast: ServicesForecast, plan: ServicesPlan, simulations: Simulations
) -> ServicesResult:
    """Reduce the plan and its simulations to tables, metrics and the data of the charts."""
    cluster = inputs.resources.cluster
    return ServicesResult(
        metrics=_compute_metrics(inputs, forecast, plan, simulations),
        tables=build_tables(inputs, forecast, plan, simulations),
        model=forecast.model,
        notes=[*inputs.notes, *forecast.notes],
        power=simulations.power.plan,
        reservation=simulations.reservation,
        violations=list(_check_objectives(inputs, simulations)),
        step_s=inputs.demand.step_s,
        horizon_s=inputs.settings.horizon * inputs.demand.step_s,
        server_count=len(cluster.servers),
        server_type_names=sorted(set(cluster.server_type_names)),
        are_timers_tuned=inputs.settings.timers is None,
        profiles={name: _build_profile(inputs, result.outcome) for name, result in simulations.results.items()},
        overloaded=simulations.overloaded,
    )


def _check_objectives(inputs: Inputs, simulations: Simulations) -> Iterator[str]:
    planned, baseline = (simulations.results[name].outcome.services for name in ("plan", "always-on"))
    for name, entry, *latencies in zip(inputs.demand.values, inputs.entries, planned, baseline, strict=True):
        plan_s, always_on_s = (own.compute_quantile_s(0.99) for own in latencies)
        if entry.p99_latency and plan_s > entry.p99_latency:
            yield (
                f"The P99 latency of {name} is {format_duration(plan_s)} under the plan, above p99_latency, "
                f"{format_duration(entry.p99_latency)}; always-on has {format_duration(always_on_s)}. The plan uses "
                "the slack up to the deadline. Lower the job's deadline_factor, or raise p99_latency."
            )


def _build_profile(inputs: Inputs, outcome: Outcome) -> PolicyProfile:
    cluster, latencies = inputs.resources.cluster, outcome.latencies
    return PolicyProfile(
        latencies_s=np.array([latencies.compute_quantile_s(1 - fraction) for fraction in TAIL_FRACTIONS]),
        rack_awake=np.bincount(cluster.rack_of, outcome.server_awake) / np.bincount(cluster.rack_of),
        switch_awake=np.bincount(cluster.card_switch, outcome.card_awake) / np.bincount(cluster.card_switch),
    )


def _compute_metrics(
    inputs: Inputs, forecast: ServicesForecast, plan: ServicesPlan, simulations: Simulations
) -> ServicesMetrics:
    planned, baseline = simulations.results["plan"].outcome, simulations.results["always-on"].outcome
    periods = [*plan.validation, *plan.horizon]
    gaps = [period.result.gap for period in periods]
    return ServicesMetrics(
        energy_j=planned.window_energy_j,
        saving=1 - planned.window_energy_j / baseline.window_energy_j if baseline.window_energy_j else 0.0,
        jobs=planned.latencies.jobs,
        missed=planned.latencies.missed,
        lower_bound_j=simulations.lower_bound_j,
        floor_w=inputs.floor_w,
        validation_start=inputs.demand.format_step_times(inputs.start_step).item(),
        validation_s=inputs.workload.end_s,
        chosen=forecast.chosen_models,
        model_reused=forecast.is_model_reused,
        periods=len(periods),
        methods=Counter(period.result.method for period in periods),
        fallbacks=Counter(period.result.fallback for period in periods if period.result.fallback),
        worst_gap=None if None in gaps else max(filter(None, gaps), default=0.0),
        shortfalls=[period.shortfall for period in periods if period.shortfall],
        tuned={
            name: {
                "fill": settings.max_tasks_per_core,
                "patience": settings.queue_delay_fraction,
                "nap": settings.wake_latency_fraction,
                **settings.timers.model_dump(),
            }
            for name, (settings, _) in simulations.results.items()
        },
    )
