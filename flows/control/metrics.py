"""The controller's Prometheus metrics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from flows.site.textfile import render_textfile
from flows.workloads.exports import MetricSample

FAULT_SOURCES = (
    "batch.cap",
    "power.cap",
    "power.pue",
    "plan",
    "cost",
    "meter",
    "model",
    "limit",
    "slurm",
    "output",
    "cycle",
)

_HELP_TEXTS = {
    "heartbeat_timestamp_seconds": "When the last cycle started.",
    "success_timestamp_seconds": "When the last cycle without a failure started.",
    "cycle_duration_seconds": "The duration of the last cycle.",
    "limit_watts": "The batch limit now, before meter feedback.",
    "model_watts": "The upper bound of the machine's power, from the running jobs.",
    "meter_watts": "The last plausible reading of the meter.",
    "feedback_watts": "What meter feedback subtracts from the limit. A negative value is headroom.",
    "budget_watts": "The licences available to jobs now.",
    "excess_watts": "By how much the running jobs exceed the budget after all actions.",
    "actions": "The actions of the last cycle.",
    "failed_actions": "The actions of the last cycle that failed.",
}


@dataclass
class CycleReport:
    """What one cycle observed.

    Attributes:
        gauges: The value of each metric, by its name without the prefix.
        job_counts: The number of jobs in each state.
        faults: The problem of each of `FAULT_SOURCES` that has one.
    """

    gauges: dict[str, float] = field(default_factory=dict)
    job_counts: Mapping[str, int] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)

    @property
    def has_failed(self) -> bool:
        """Whether the cycle raised an error, or an action failed."""
        return "cycle" in self.faults or "slurm" in self.faults

    def render_metrics(self, site_title: str) -> str:
        """Return the textfile. An infinite value, such as the limit without a cap, is omitted."""
        samples = [
            MetricSample(f"joulery_control_{name}", _HELP_TEXTS[name], {}, round(value, 3))
            for name, value in self.gauges.items()
            if math.isfinite(value)
        ]
        samples += [
            MetricSample("joulery_control_jobs", "The jobs in each state.", {"state": state}, count)
            for state, count in self.job_counts.items()
        ]
        samples += [
            MetricSample("joulery_control_fault", "1 while a source has a fault.", {"source": key}, key in self.faults)
            for key in FAULT_SOURCES
        ]
        return render_textfile(samples, site_title)
