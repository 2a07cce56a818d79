"""The attribution analysis: the energy of each process and program, from one meter."""

import numpy as np

from flows import progress
from flows.analyses.attribution.config import AttributionSettings
from flows.analyses.attribution.inputs import AttributionInputs, AttributionTraces, load_inputs, read_traces
from flows.analyses.attribution.report import build_section
from flows.analyses.attribution.result import AttributionMetrics, AttributionResult, FrontierMetrics, MeterStatistics
from flows.analyses.attribution.tables import OUTPUT_FILES, build_stacked_power, build_tables
from flows.analyses.base import AnalysisType
from flows.report.measures import build_energy_measure, build_power_measure
from flows.sections import Context
from optim.attribution import Attribution, Meter, attribute

_OUTLIER_FACTOR = 20  # times the 98th percentile of the readings


class AttributionAnalysis(AnalysisType[AttributionSettings, AttributionTraces, AttributionInputs, AttributionResult]):
    """`[attribution]` and `joulery attribute`."""

    config_type = AttributionSettings
    title = "Attribution"
    output_files = OUTPUT_FILES
    measures = {
        "unattributed_j": build_energy_measure("Unattributed energy"),
        "static_w": build_power_measure("Static power"),
    }
    flow_name = "attribute_power"

    read_traces = staticmethod(read_traces)
    load_inputs = staticmethod(load_inputs)
    build_section = staticmethod(build_section)

    def run_analysis(self, inputs: AttributionInputs, context: Context) -> AttributionResult:
        """Split the metered energy between static power and the processes."""
        settings, traces = inputs.settings, inputs.traces
        attribution = attribute(
            inputs.problem,
            settings.method,
            inputs.catalogue,
            settings.time_limit,
            context.seed,
            progress.report_progress,
        )
        fallbacks = list(dict.fromkeys(filter(None, (solution.fallback for solution in attribution.lp_results))))
        tables = build_tables(attribution, traces.process_list, traces.meter_data.clock, settings.step)
        tied_count = int((tables["processes.csv"]["tied_with"] != "").sum())
        return AttributionResult(
            metrics=_build_metrics(inputs, attribution, tied_count, fallbacks),
            tables=tables,
            notes=inputs.notes,
            warnings=inputs.warnings,
            stacked_power=build_stacked_power(attribution, inputs.problem.processes.programs),
            meter_statistics=_compute_meter_statistics(attribution.meter),
            fallbacks=fallbacks,
            uncatalogued_programs=attribution.uncatalogued,
        )


def _build_metrics(
    inputs: AttributionInputs, attribution: Attribution, tied_count: int, fallbacks: list[str]
) -> AttributionMetrics:
    metrics = AttributionMetrics(
        method=attribution.method,
        **attribution.balance._asdict(),
        static_w=attribution.static.watts,
        static_sd_w=attribution.static.sd_w,
        static_source=attribution.static.source,
        lag_s=attribution.lag_s,
        lag_source="estimated" if inputs.settings.lag is None else "given",
        processes=len(inputs.problem.processes),
        programs=len(inputs.problem.processes.programs),
        tied_processes=tied_count,
        readings_merged=attribution.merge_factor,
        windows=attribution.window_count,
    )
    if not attribution.lp_results:
        return metrics
    return FrontierMetrics(
        **metrics.model_dump(),
        objective_w=sum(solution.objective for solution in attribution.lp_results),
        lp_windows=len(attribution.lp_results),
        fallback=fallbacks[0] if fallbacks else None,
    )


def _compute_meter_statistics(meter: Meter) -> MeterStatistics:
    is_outlier = meter.watts > _OUTLIER_FACTOR * np.quantile(meter.watts, 0.98, method="lower")
    outlier_energy_j = float(meter.watts[is_outlier] @ meter.seconds[is_outlier])
    return MeterStatistics(meter.seconds.sum(), meter.watts.max(), int(is_outlier.sum()), outlier_energy_j)
