"""The result of `[ddc]`, as data."""

from flows.records import Record
from flows.workloads.base import WorkloadResult
from flows.workloads.validation_window import ENERGY_BASIS


class DdcMetrics(Record):
    """The section's entries in summary.json.

    Attributes:
        policies: The rows of policies.csv, by policy.
        energy_basis: What every energy of the section includes.
        validation_start: The start of the validation window, formatted as in the tables.
        validation_s: Its length.
        plan_s: The length of the planned horizon.
        plan_peak_w: The peak power in the horizon, with demand at P90.
        plan_short_s: The time in the horizon for which a service has fewer workers than it needs.
        chosen: The forecast model of each series.
        model_reused: Whether the forecast model is a saved one.
        methods: The number of decisions that each method solved.
        fallbacks: The number of decisions with each fallback reason.
    """

    policies: dict[str, dict[str, int | float]]
    energy_basis: str = ENERGY_BASIS
    validation_start: str | int | float
    validation_s: int
    plan_s: float
    plan_peak_w: float
    plan_short_s: int
    chosen: dict[str, str]
    model_reused: bool
    methods: dict[str, int]
    fallbacks: dict[str, int]


class DdcResult(WorkloadResult):
    """What `[ddc]` computed.

    Attributes:
        resource_count: The compute and memory resources in all pools.
        usable_resource_count: The number of them that workers and queues can hold at once.
        peak_worker_count: The maximum number of workers in the horizon.
    """

    metrics: DdcMetrics
    resource_count: int
    usable_resource_count: int
    peak_worker_count: int
