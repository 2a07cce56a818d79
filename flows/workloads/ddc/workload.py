"""The DDC workload: forecasts demand, allocates workers for the coming horizon, and compares allocation policies."""

from collections import Counter

from flows.report.measures import Measure, build_duration_measure, build_energy_measure
from flows.sections import MODEL_FILE
from flows.workloads.ddc import exports, report
from flows.workloads.ddc.config import BASELINE_POLICY, DdcSettings
from flows.workloads.ddc.inputs import Inputs, Traces, load_inputs, read_traces
from flows.workloads.ddc.planning import DdcForecast, DdcPlan, forecast_load, optimize_plan
from flows.workloads.ddc.result import DdcMetrics, DdcResult
from flows.workloads.ddc.simulation import Simulations, get_exact_power, simulate_policies
from flows.workloads.ddc.tables import TABLE_FILES, build_tables
from flows.workloads.validation_window import DemandWorkload


class DdcWorkload(DemandWorkload[DdcSettings, Traces, Inputs, DdcForecast, DdcPlan, Simulations, DdcResult]):
    """Chains of micro-services on the compute and memory pools of a disaggregated data center."""

    config_type = DdcSettings
    title = report.TITLE
    label = "DDC"
    baseline_label = f"the policy {BASELINE_POLICY}"
    flow_name = "allocate_ddc"
    output_files = (*TABLE_FILES, MODEL_FILE)
    measures = {
        "energy_j": build_energy_measure("IT energy"),
        "violation_s": build_duration_measure("Violated time"),
        "resource_s": Measure("Resource-seconds"),
    }

    read_traces = staticmethod(read_traces)
    load_inputs = staticmethod(load_inputs)
    forecast_load = staticmethod(forecast_load)
    optimize_plan = staticmethod(optimize_plan)
    simulate_policies = staticmethod(simulate_policies)
    build_section = staticmethod(report.build_section)
    build_advice = staticmethod(report.build_advice)
    build_exports = staticmethod(exports.build_exports)

    def build_result(self, inputs: Inputs, forecast: DdcForecast, plan: DdcPlan, simulations: Simulations) -> DdcResult:
        """Reduce the plan and its simulations to tables and metrics."""
        center, replays, horizon = inputs.planner.center, list(simulations.replays.values()), plan.horizon
        tables = build_tables(inputs, forecast, horizon, replays)
        solved = [decision for replay in (*replays, horizon) for decision in replay.decisions if decision.method]
        metrics = DdcMetrics(
            policies=tables["policies.csv"].set_index("policy").to_dict("index"),
            validation_start=inputs.demand.format_step_times(inputs.start_step).item(),
            validation_s=len(replays[0].worker_shortfall),
            plan_s=inputs.settings.horizon * inputs.demand.step_s,
            plan_peak_w=get_exact_power(horizon).watts.max(),
            plan_short_s=int(horizon.worker_shortfall.any(axis=1).sum()),
            chosen=forecast.chosen_models,
            model_reused=forecast.is_model_reused,
            methods=Counter(decision.method for decision in solved),
            fallbacks=Counter(decision.fallback for decision in solved if decision.fallback),
        )
        last_change_s = max((time_s for time_s in horizon.workers if time_s <= 0), default=0.0)
        return DdcResult(
            metrics=metrics,
            tables=tables,
            model=forecast.model,
            notes=[*inputs.collect_notes(), *forecast.notes],
            power=get_exact_power(simulations.replays["plan"]),
            reservation=simulations.reservation,
            resource_count=int(center.size.sum()),
            usable_resource_count=2 * center.max_workers + len(center.steps),
            peak_worker_count=max(
                int(counts.sum()) for time_s, counts in horizon.workers.items() if time_s >= last_change_s
            ),
        )
