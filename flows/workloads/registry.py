"""The workloads, in the order in which they receive power."""

from pkgutil import resolve_name

from flows.workloads.base import WorkloadType

# By section name. A run imports only the workloads that it uses.
WORKLOADS = {
    "services": "flows.workloads.services.workload:ServicesWorkload",
    "ddc": "flows.workloads.ddc.workload:DdcWorkload",
    "workflows": "flows.workloads.workflows.workload:WorkflowsWorkload",
    "batch": "flows.workloads.batch.workload:BatchWorkload",
}


def load_workload_type(name: str) -> WorkloadType:
    """Import and instantiate the workload of the section `name`."""
    return resolve_name(WORKLOADS[name])()
