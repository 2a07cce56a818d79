"""One control cycle: read the limit, the meter and Slurm, decide, and reconcile."""

import math
from collections import Counter
from dataclasses import replace

from flows.control.cost_source import CostSource
from flows.control.feedback import MeterFeedback
from flows.control.limit import LimitSource
from flows.control.meter import read_latest_reading
from flows.control.metrics import CycleReport
from flows.control.power_model import PowerModel
from flows.control.site import ControlledSite
from flows.control.slurm.actions import Action
from flows.control.slurm.reconcile import plan_actions
from flows.control.slurm.state import ClusterState
from flows.control.snapshot import JobTracker, sum_running_watts
from flows.control.state import ControlState, FeedbackState
from flows.formatting import format_power
from optim.control import ControlSettings, Decisions, Snapshot, decide
from optim.cost_signal import CostSignal
from simcore.batch.scenario import compute_floor_w
from simcore.steps import StepPower

_MAX_PREDICTION_WAIT_S = 1.0


class Controller:
    """Computes the actions of each cycle.

    Args:
        site: The site's settings.
        model: The power of the nodes and jobs.
        state: The state from before a restart, which each cycle updates.
        is_single_cycle: Whether a cycle waits until the watts of every job are predicted.
    """

    def __init__(
        self, site: ControlledSite, model: PowerModel, state: ControlState, is_single_cycle: bool = False
    ) -> None:
        self.site, self.model, self.state = site, model, state
        self.limits = LimitSource(site, state, model.log_zone)
        self._jobs, control = JobTracker(model, site.batch.max_delay), site.control
        self._costs = CostSource(site)
        self._settings = ControlSettings(
            interval_s=control.interval, suspend=control.suspend, max_delay_s=site.batch.max_delay
        )
        self._timeout_s = None if is_single_cycle else min(control.interval / 2, _MAX_PREDICTION_WAIT_S)
        floor_w = model.bound.base_w + compute_floor_w([pool.node_type for pool in model.pools])
        max_w = self._compute_model_w(model.license_total_w)
        if not control.meter:
            state.feedback = FeedbackState()
        self._feedback = MeterFeedback(control, floor_w, max_w, state.feedback)

    def plan_cycle(self, cluster: ClusterState, report: CycleReport) -> list[Action]:
        """Return the actions that bring `cluster` to its target state, and add the observations to `report`."""
        now_s, model = cluster.time_s, self.model
        limit, faults = self.limits.read_limit(now_s)
        report.faults |= faults
        jobs = self._jobs.build_jobs(cluster, self._timeout_s)
        running_w = sum_running_watts(jobs)
        self._feedback.record_model(now_s, self._compute_model_w(running_w))
        self._read_meter(now_s, float(limit.watts[0]), not running_w, report)
        if faults:
            self._feedback.discard_headroom()
        node_limit = model.bound.convert_limit(self._feedback.correct_limit(limit), model.idle_w)
        budget = StepPower(node_limit.times_s, (node_limit.watts - model.idle_w).clip(0))
        total_w = cluster.license_total_w or model.license_total_w
        node_counts = self._jobs.count_usable_nodes(cluster)
        signal = self._read_cost_signal(now_s, report)
        snapshot = Snapshot(now_s, jobs, node_counts, budget, total_w, list(self._jobs.finished), signal)
        decisions = decide(snapshot, self._settings)
        self._feedback.record_model(now_s, self._compute_model_w(decisions.planned_w))
        report.job_counts = dict.fromkeys(("pending", "running", "suspended"), 0) | Counter(job.state for job in jobs)
        report.gauges |= {
            "limit_watts": float(limit.watts[0]),
            "model_watts": self._compute_model_w(running_w),
            "feedback_watts": self._feedback.offset_w,
            "budget_watts": min(float(budget.watts[0]), total_w),
            "excess_watts": decisions.excess_w,
        }
        self._report_faults(cluster, limit, decisions, report)
        return plan_actions(replace(cluster, license_total_w=total_w), snapshot, decisions, model.device)

    def _compute_model_w(self, running_w: float) -> float:
        return self.model.bound.compute_upper_w(self.model.idle_w + running_w)

    def _read_cost_signal(self, now_s: float, report: CycleReport) -> CostSignal | None:
        if not self.site.batch.max_delay:
            return None
        try:
            return self._costs.read_signal(now_s).subtract_base_power(self.model.bound.base_w + self.model.idle_w)
        except Exception as error:  # no fault of a tariff file or a plan may stop the control of the cap
            report.faults["cost"] = f"{error} No job is deferred."
            return None

    def _read_meter(self, now_s: float, limit_w: float, is_idle: bool, report: CycleReport) -> None:
        if not (source := self.site.control.meter):
            return
        try:
            reading = read_latest_reading(source, self.site.batch)
        except Exception as error:  # no fault of the meter may stop the control of the cap
            self._feedback.discard_headroom()
            report.faults["meter"] = str(error)
            return
        if fault := self._feedback.update_offset(reading, now_s, limit_w, is_idle):
            report.faults["meter"] = fault
        else:
            report.gauges["meter_watts"] = reading.power_w

    def _report_faults(
        self, cluster: ClusterState, limit: StepPower, decisions: Decisions, report: CycleReport
    ) -> None:
        node_count = sum(pool.node_type.count for pool in self.model.pools)
        if self._jobs.curves.fault:
            report.faults["model"] = self._jobs.curves.fault
        elif len(cluster.nodes) > node_count:
            report.faults["model"] = (
                f"Slurm has {len(cluster.nodes):,} nodes, and [batch] has {node_count:,}. The idle power of the others "
                "is not counted."
            )
        elif (cluster.license_total_w or math.inf) < self.model.license_total_w:
            report.faults["model"] = (
                f"slurm.conf has {cluster.license_total_w:,} licences, and the nodes can use "
                f"{self.model.license_total_w:,}. Repeat --setup."
            )
        if limit.watts.min() < (idle_w := self._compute_model_w(0.0)):
            report.faults["limit"] = (
                f"it falls below the {format_power(idle_w)} of the idle nodes, so it cannot be held."
            )
        elif decisions.excess_w:
            hint = "" if self.site.control.suspend else " Set suspend in [batch.control] to suspend jobs."
            report.faults["limit"] = f"the running jobs exceed it at their lowest caps.{hint}"
