"""The services workload. Each step is dispatched to the implementation of the section's `hardware`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flows.formatting import format_percent
from flows.report.measures import Measure, build_duration_measure, build_energy_measure
from flows.report.page import Section
from flows.sections import MODEL_FILE, Context
from flows.workloads.advice import Advice
from flows.workloads.base import BudgetPair, PowerBudget, SiteContext
from flows.workloads.exports import TEXTFILE, ExportContext, Exports
from flows.workloads.services.config import Hardware, ServicesSettings
from flows.workloads.services.fleet import exports as fleet_exports
from flows.workloads.services.fleet import inputs as fleet_inputs
from flows.workloads.services.fleet import planning as fleet_planning
from flows.workloads.services.fleet import report as fleet_report
from flows.workloads.services.fleet import reserve as fleet_reserve
from flows.workloads.services.fleet import simulation as fleet_simulation
from flows.workloads.services.fleet import summary as fleet_summary
from flows.workloads.services.fleet import tables as fleet_tables
from flows.workloads.services.fleet.result import FleetResult
from flows.workloads.services.inputs import ServicesInputs, Traces, read_traces
from flows.workloads.services.popcorns import exports, inputs, planning, report, simulation, summary, tables
from flows.workloads.services.popcorns.result import ServicesResult
from flows.workloads.services.report import TITLE
from flows.workloads.validation_window import DemandForecast, DemandWorkload

type Result = FleetResult | ServicesResult


class _Implementation(NamedTuple):
    """The methods of `WorkloadType` for one value of `hardware`."""

    load_inputs: Callable[..., ServicesInputs]
    forecast_load: Callable[..., DemandForecast]
    optimize_plan: Callable[..., Any]
    simulate_policies: Callable[..., Any]
    build_result: Callable[..., Result]
    build_section: Callable[..., Section]
    build_advice: Callable[..., Advice]
    build_exports: Callable[..., Exports]
    describe_shortfalls: Callable[..., list[str]] = lambda result, available: []


_IMPLEMENTATIONS: dict[Hardware, _Implementation] = {
    "commodity": _Implementation(
        fleet_inputs.load_inputs,
        fleet_planning.forecast_load,
        fleet_planning.optimize_plan,
        fleet_simulation.simulate_policies,
        fleet_summary.build_result,
        fleet_report.build_section,
        fleet_report.build_advice,
        fleet_exports.build_exports,
        fleet_reserve.describe_shortfalls,
    ),
    "popcorns": _Implementation(
        inputs.load_inputs,
        planning.forecast_load,
        planning.optimize_plan,
        simulation.simulate_policies,
        summary.build_result,
        report.build_section,
        report.build_advice,
        exports.build_exports,
    ),
}


def _select_implementation(value: ServicesInputs | Result) -> _Implementation:
    return _IMPLEMENTATIONS[
        value.settings.selected_hardware if isinstance(value, ServicesInputs) else value.metrics.hardware
    ]


class ServicesWorkload(DemandWorkload[ServicesSettings, Traces, ServicesInputs, DemandForecast, Any, Any, Result]):
    """Request-driven services."""

    config_type = ServicesSettings
    title = TITLE
    label = "Services"
    baseline_label = "always on"  # a commodity fleet's reservation names the autoscaler instead
    flow_name = "plan_services"
    output_files = (*dict.fromkeys([*fleet_tables.TABLE_FILES, *tables.TABLE_FILES]), MODEL_FILE)
    export_files = (TEXTFILE, *fleet_exports.EXPORT_FILES)
    measures = {
        "energy_j": build_energy_measure("IT energy"),
        "p99_latency_s": build_duration_measure("P99 latency"),
        "missed": Measure("Missed deadlines"),
        "saving": Measure("Saving", format_percent, lambda _: (0.01, "%")),
    }

    read_traces = staticmethod(read_traces)

    def load_inputs(self, config: ServicesSettings, traces: Traces) -> ServicesInputs:
        """Build and validate the problem."""
        return _IMPLEMENTATIONS[config.selected_hardware].load_inputs(config, traces)

    def forecast_load(self, inputs: ServicesInputs, site: SiteContext | None, context: Context) -> DemandForecast:
        """Forecast the validation window and the coming horizon."""
        return _select_implementation(inputs).forecast_load(inputs, site, context)

    def optimize_plan(
        self, inputs: ServicesInputs, forecast: DemandForecast, budget: PowerBudget | None, seed: int
    ) -> Any:
        """Decide which hardware is on."""
        return _select_implementation(inputs).optimize_plan(inputs, forecast, budget, seed)

    def simulate_policies(self, inputs: ServicesInputs, plan: Any, seed: int) -> Any:
        """Simulate the plan and its baselines on the same arrivals."""
        return _select_implementation(inputs).simulate_policies(inputs, plan, seed)

    def build_result(self, inputs: ServicesInputs, forecast: DemandForecast, plan: Any, simulations: Any) -> Result:
        """Reduce the plan and its simulations to data."""
        return _select_implementation(inputs).build_result(inputs, forecast, plan, simulations)

    def build_section(self, result: Result) -> Section:
        """Build the report's section."""
        return _select_implementation(result).build_section(result)

    def build_advice(self, result: Result) -> Advice:
        """Describe the result for the site's section."""
        return _select_implementation(result).build_advice(result)

    def describe_shortfalls(self, result: Result, available: BudgetPair) -> list[str]:
        """Describe the servers and requests that do not fit within `available`."""
        return _select_implementation(result).describe_shortfalls(result, available)

    def build_exports(self, result: Result, context: ExportContext) -> Exports:
        """Build the files and metrics that carry the plan out."""
        return _select_implementation(result).build_exports(result, context)
