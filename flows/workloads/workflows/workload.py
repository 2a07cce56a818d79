"""The workload `[workflows]`: a schedule under the cap, its baselines, and replays with noisy runtimes."""

from flows.report.measures import build_duration_measure, build_energy_measure, build_power_measure
from flows.workloads.base import LoadForecast, SimulationWindow, WorkloadType
from flows.workloads.workflows.config import WorkflowSettings
from flows.workloads.workflows.inputs import Inputs, Traces, load_inputs, read_traces
from flows.workloads.workflows.planning import Plan, Simulations, forecast_load, optimize_plan, simulate_policies
from flows.workloads.workflows.report import TITLE, build_advice, build_section
from flows.workloads.workflows.result import WorkflowsResult
from flows.workloads.workflows.tables import OUTPUT_FILES, build_result


class WorkflowsWorkload(
    WorkloadType[WorkflowSettings, Traces, Inputs, LoadForecast, Plan, Simulations, WorkflowsResult]
):
    """Workflows on VMs under a power cap that varies over time."""

    config_type = WorkflowSettings
    title = label = TITLE
    baseline_label = "FCFS"
    flow_name = "schedule_workflows"
    is_flexible = True
    own_power_keys = frozenset({"vm_watts", "vm_type", "catalogue"})
    output_files = OUTPUT_FILES
    measures = {
        "makespan_s": build_duration_measure("Makespan"),
        "energy_j": build_energy_measure("Energy"),
        "peak_w": build_power_measure("Peak power"),
    }

    read_traces = staticmethod(read_traces)
    load_inputs = staticmethod(load_inputs)
    forecast_load = staticmethod(forecast_load)
    optimize_plan = staticmethod(optimize_plan)
    simulate_policies = staticmethod(simulate_policies)
    build_result = staticmethod(build_result)
    build_section = staticmethod(build_section)
    build_advice = staticmethod(build_advice)

    def get_window(self, inputs: Inputs) -> SimulationWindow:
        """Return the empty window: workflows have no timestamps and no idle power."""
        return SimulationWindow(max_delay_s=inputs.settings.max_delay)
