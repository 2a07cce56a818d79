"""What the batch queue contributes to the report's overview and to the site's section."""

import numpy as np

from flows.formatting import (
    format_duration,
    format_power,
    format_signed_duration,
)
from flows.workloads.advice import Advice, EnergySaving, ServiceLevel
from flows.workloads.batch.labels import get_policy_label
from flows.workloads.batch.result import (
    CONTROLLER,
    ENFORCED_POLICIES,
    BatchResult,
)

_CONTROLLER_ACTION = "Batch: run joulery control with --apply. It enforces the limit, so no script is exported."
_NODE_NAMES_ACTION = "Batch: set node_names to export the Slurm reservations. Without them nothing enforces the limit."


def build_advice(result: BatchResult) -> Advice:
    """State the limit over the horizon, and compare the wait and the turnaround with business as usual."""
    metrics, comparison, risks = result.metrics, result.comparison, []
    if metrics.jobs and comparison:
        risks.append(
            f"Batch: under {metrics.policy}, the mean turnaround was {format_duration(metrics.mean_turnaround_s)}, "
            f"against {format_duration(comparison.baseline_turnaround_s)} as usual. The longest wait was "
            f"{format_duration(metrics.max_wait_s)}."
        )
    if metrics.deferral:
        risks.append(f"Batch: {metrics.deferral.describe_effect()}")
    if metrics.policy not in ENFORCED_POLICIES:
        label = get_policy_label(metrics.policy)
        risks.append(f"Batch: {metrics.policy} is {label}. Remove policy and user_policy to plan for Slurm.")
    saving = None
    if metrics.policy in result.savings:
        baseline = "the recorded schedule" if metrics.baseline else "easy under the same limit"
        saving = EnergySaving(result.compute_net_saving(metrics.policy), baseline)
    actions = [*_list_limit_actions(result), *list_setup_actions(result)]
    start = metrics.controls.log_end if metrics.controls else None
    return Advice(actions, risks, _list_service_levels(result), saving, start)


def _list_limit_actions(result: BatchResult) -> list[str]:
    if not result.reservation:
        return []
    limit = result.reservation.reserve.horizon
    watts = limit.watts[limit.times_s < result.horizon.horizon_s]
    if not np.isfinite(watts).any():
        return []
    minimum = f", and at its lowest under {format_power(watts.min())}" if watts.min() < watts[0] else ""
    initial = f"under {format_power(watts[0])}" if np.isfinite(watts[0]) else "as it is"
    return [f"Batch: hold the machine {initial} for now{minimum}. power/plan.csv has the limit over time."]


def list_setup_actions(result: BatchResult) -> list[str]:
    """List what the user must do before anything enforces the limit."""
    actions = [_NODE_NAMES_ACTION] if result.needs_node_names else []
    return [*actions, _CONTROLLER_ACTION] if result.metrics.policy == CONTROLLER else actions


def _list_service_levels(result: BatchResult) -> list[ServiceLevel]:
    metrics, label = result.metrics, "Batch: mean wait"
    if not metrics.jobs:
        return []
    if baseline := metrics.baseline:
        error = format_signed_duration(baseline.simulated_wait_s - baseline.recorded_wait_s)
        return [ServiceLevel(label, metrics.mean_wait_s, baseline.recorded_wait_s, f"simulator's error {error}")]
    if result.comparison:
        return [ServiceLevel(label, metrics.mean_wait_s, result.comparison.baseline_wait_s)]
    easy_waits_s = result.tables["policies.csv"].query("policy == 'easy'")["mean_wait_s"]
    return [
        ServiceLevel(label, metrics.mean_wait_s, wait_s, "that is easy under the same limit") for wait_s in easy_waits_s
    ]
