"""The caps analysis: each application's power and runtime at any cap, and its best caps."""

from flows.analyses.base import AnalysisType
from flows.analyses.caps.config import CapsSettings
from flows.analyses.caps.inputs import CapsInputs, CapsTraces, load_inputs, read_traces
from flows.analyses.caps.report import build_section
from flows.analyses.caps.result import CapsMetrics, CapsResult
from flows.analyses.caps.tables import OUTPUT_FILES, build_tables
from flows.report.curve_charts import sample_curves
from flows.sections import Context
from forecast.curves import fit_curves
from forecast.curves.models import NON_BINDING_FRACTION

_MIN_REPORTED_SAVING = 0.02  # the fraction of energy above which a saving without a binding cap causes a warning


class CapsAnalysis(AnalysisType[CapsSettings, CapsTraces, CapsInputs, CapsResult]):
    """`joulery caps`."""

    config_type = CapsSettings
    title = "Power caps"
    output_files = OUTPUT_FILES

    read_traces = staticmethod(read_traces)
    load_inputs = staticmethod(load_inputs)
    build_section = staticmethod(build_section)

    def run_analysis(self, inputs: CapsInputs, context: Context) -> CapsResult:
        """Fit a curve to each sweep, and find its best cap for each goal."""
        fit = fit_curves(inputs.sweeps, inputs.settings.model)
        tables = build_tables(fit, inputs.settings)
        best_caps = tables["best.csv"]
        saving_applications = set(best_caps["application"][best_caps["energy_saving"] > _MIN_REPORTED_SAVING])
        return CapsResult(
            metrics=CapsMetrics(
                applications=len(fit.curves),
                leave_one_out_error=fit.compute_mean_errors(),
                models={curve.sweep.application: dict(curve.models) for curve in fit.curves},
                max_slowdown=inputs.settings.max_slowdown,
                mean_energy_saving=dict(best_caps.groupby("goal", sort=False)["energy_saving"].mean()),
            ),
            tables=tables,
            notes=inputs.notes,
            warnings=inputs.warnings,
            curve_points=sample_curves(fit.curves),
            has_requested_caps=bool(inputs.settings.at),
            untested_count=sum(len(sweep.cap_w) < 3 for sweep in inputs.sweeps),
            unbound_applications=[
                sweep.application
                for sweep in inputs.sweeps
                if sweep.power_w.max() < NON_BINDING_FRACTION * sweep.cap_w[0]
                and sweep.application in saving_applications
            ],
        )
