"""Reduces the scaling plan and its simulations to a result."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from flows.formatting import format_duration
from flows.workloads.reserve import SimulatedPower
from flows.workloads.services.fleet.inputs import FleetInputs
from flows.workloads.services.fleet.planning import FleetForecast, FleetPlan
from flows.workloads.services.fleet.pools import tabulate_link_capacity_per_s
from flows.workloads.services.fleet.reserve import build_load_profiles, build_reservation
from flows.workloads.services.fleet.result import FleetMetrics, FleetResult, PoolSetpoints
from flows.workloads.services.fleet.simulation import FleetSimulations
from flows.workloads.services.fleet.tables import build_tables
from simcore.steps import StepPower, combine_powers


def build_result(
    inputs: FleetInputs, forecast: FleetForecast, plan: FleetPlan, simulations: FleetSimulations
) -> FleetResult:
    """Reduce everything to data. The section's power and metrics are those of the exported policy."""
    demand, tables = inputs.demand, build_tables(inputs, plan, simulations)
    power = SimulatedPower(
        _sum_power(inputs, simulations, simulations.exported_policy), _sum_power(inputs, simulations, "autoscaler")
    )
    return FleetResult(
        metrics=_compute_metrics(inputs, forecast, simulations, tables["policies.csv"]),
        tables=tables,
        model=forecast.model,
        notes=[*inputs.notes, *forecast.notes],
        warnings=list(_check_links(inputs, simulations)),
        power=power.plan,
        reservation=build_reservation(inputs, plan, power),
        violations=simulations.violations,
        pools=[_build_setpoints(inputs, plan, service) for service in range(len(inputs.pools))],
        step_s=demand.step_s,
        horizon_s=inputs.settings.horizon * demand.step_s,
        period_s=inputs.period_steps * demand.step_s,
        horizon_start=demand.format_step_times(demand.step_count).item(),
        server_count=len(inputs.system.cluster.servers),
        constant_w=inputs.constant_w,
        server_pools=inputs.pools if plan.budget else [],
        load_profiles=build_load_profiles(inputs, plan, simulations),
    )


def _sum_power(inputs: FleetInputs, simulations: FleetSimulations, policy: str) -> StepPower:
    powers = [outcome.power for outcome in simulations.list_outcomes(policy) if outcome.power]
    total = combine_powers(lambda *pool_w: inputs.constant_w + sum(pool_w), *powers)
    return total.truncate_at(inputs.validation_s)


def _build_setpoints(inputs: FleetInputs, plan: FleetPlan, service: int) -> PoolSetpoints:
    name, pool = inputs.system.services[service].name, inputs.pools[service]
    return PoolSetpoints(
        service=name,
        rule=plan.pools[service].rule,
        autoscaler=inputs.autoscalers[service],
        min_servers=pool.min_servers,
        max_servers=len(pool.servers),
        scale=inputs.entries[service].scale,
        target=inputs.targets[name],
    )


def _check_links(inputs: FleetInputs, simulations: FleetSimulations) -> Iterator[str]:
    """The simulator does not queue transfers, so its latency is too low wherever the links are saturated."""
    step_s, outcomes = inputs.demand.step_s, simulations.list_outcomes(simulations.exported_policy)
    rates_per_s = inputs.demand.filled[:, inputs.start_step :] / step_s
    times_s = np.arange(rates_per_s.shape[1]) * step_s
    for name, pool, rates, outcome in zip(inputs.demand.values, inputs.pools, rates_per_s, outcomes, strict=True):
        capacities_per_s = tabulate_link_capacity_per_s(pool)[outcome.commands.sample_servers(times_s) - 1]
        if step_count := int((rates > capacities_per_s).sum()):
            yield (
                f"For {format_duration(step_count * step_s)}, the transfers of {name} exceed the links of its "
                "commanded servers. The simulation does not queue transfers, so it understates latency. Raise "
                "min_servers."
            )


def _compute_metrics(
    inputs: FleetInputs, forecast: FleetForecast, simulations: FleetSimulations, policies: pd.DataFrame
) -> FleetMetrics:
    rows = policies.set_index("policy").to_dict("index")
    exported, baseline_j = rows[simulations.exported_policy], rows["autoscaler"]["energy_j"]
    tuned = {name: pool.tuned_settings for name, pool in simulations.pools.items()}
    return FleetMetrics(
        exported_policy=simulations.exported_policy,
        energy_j=exported["energy_j"],
        saving=1 - exported["energy_j"] / baseline_j if baseline_j else 0.0,
        jobs=exported["jobs"],
        missed=exported["missed"],
        p99_latency_s=exported["p99_latency_s"],
        p99_objective_s={name: pool.objective.p99_s for name, pool in simulations.pools.items()},
        spare_servers=exported["spare_servers"],
        floor_w=inputs.floor_w,
        validation_start=inputs.demand.format_step_times(inputs.start_step).item(),
        validation_s=inputs.validation_s,
        chosen=forecast.chosen_models,
        model_reused=forecast.is_model_reused,
        tuned={
            name: {"target_utilization": own.target_utilization, "scale_down_delay_s": own.scale_down_delay_s}
            for name, own in tuned.items()
        },
    )
