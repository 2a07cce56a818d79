"""The workload `[batch]`: a job log replayed under a power limit, the other policies, and the cost of shedding."""

from flows.report.measures import Measure, build_duration_measure, build_energy_measure
from flows.workloads.base import LoadForecast, WorkloadType
from flows.workloads.batch.advice import build_advice
from flows.workloads.batch.config import BatchSettings
from flows.workloads.batch.exports import EXPORT_FILES, build_exports
from flows.workloads.batch.horizon import forecast_load
from flows.workloads.batch.inputs import Inputs, Traces, get_window, load_inputs, read_traces
from flows.workloads.batch.planning import Plan, Simulations, optimize_plan, simulate_policies
from flows.workloads.batch.report import TITLE, build_section
from flows.workloads.batch.result import ENERGY_SCOPE, BatchResult
from flows.workloads.batch.tables import OUTPUT_FILES, build_result


class BatchWorkload(WorkloadType[BatchSettings, Traces, Inputs, LoadForecast, Plan, Simulations, BatchResult]):
    """A batch queue under a power limit."""

    config_type = BatchSettings
    title = TITLE
    label = "Batch"
    baseline_label = "EASY, uncapped"
    flow_name = "run_batch"
    is_flexible = True
    own_power_keys = frozenset({"catalogue", "calibration", "busy_w"})
    output_files = OUTPUT_FILES
    export_files = EXPORT_FILES
    measures = {
        "mean_wait_s": build_duration_measure("Mean wait"),
        "energy_j": build_energy_measure(f"Energy ({ENERGY_SCOPE})"),
        "p95_wait_s": build_duration_measure("P95 wait"),
        "makespan_s": build_duration_measure("Makespan"),
        "never_ran": Measure("Jobs that never ran"),
    }

    read_traces = staticmethod(read_traces)
    load_inputs = staticmethod(load_inputs)
    get_window = staticmethod(get_window)
    forecast_load = staticmethod(forecast_load)
    optimize_plan = staticmethod(optimize_plan)
    simulate_policies = staticmethod(simulate_policies)
    build_result = staticmethod(build_result)
    build_section = staticmethod(build_section)
    build_advice = staticmethod(build_advice)
    build_exports = staticmethod(build_exports)

    def can_use_battery_credit(self, config: BatchSettings) -> bool:
        """The Slurm controller reads the credit from `plan` in `[batch.control]`, and otherwise enforces the cap."""
        return not config.has_controller or bool(config.control and config.control.plan)
