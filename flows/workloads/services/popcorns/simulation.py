"""Simulates the validation window under every policy."""

import math
import os
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from flows import progress
from flows.errors import SettingError, wrap_setting_errors
from flows.workloads.base import PowerReservation
from flows.workloads.power_trials import PowerModel
from flows.workloads.reserve import SimulatedPower, build_reservation
from flows.workloads.services.popcorns.inputs import Inputs
from flows.workloads.services.popcorns.planning import ServicesPlan
from flows.workloads.upper_demand import compute_trailing_mean
from optim.placement.policies.comparison import METERED_POLICIES, PolicyComparison, PolicyResult
from optim.placement.policies.planned import SPARE_HOLD_FACTOR
from optim.placement.policies.tuning import sample_trials
from optim.result import PolicyError
from simcore.arrivals import Workload
from simcore.services.bound import compute_window_lower_bound_j
from simcore.services.layout import compute_max_power_w
from simcore.services.simulation import OverloadError
from simcore.steps import StepPower

_TUNING_HISTORY_S = 7 * 86400
_PROGRESS_STEP = "Tuning and simulating policies"


class Simulations(NamedTuple):
    """The simulations of all policies on the same arrivals.

    Attributes:
        results: The tuned settings and the outcome of each policy that finished.
        overloaded: The reason for each policy that did not finish.
        lower_bound_j: A lower bound on the energy of any policy in the window.
        power: The exact power of `plan` and `always-on`.
        reservation: The reserve, if the plan has a budget.
    """

    results: dict[str, PolicyResult]
    overloaded: dict[str, str]
    lower_bound_j: float
    power: SimulatedPower
    reservation: PowerReservation | None


def simulate_policies(inputs: Inputs, plan: ServicesPlan, seed: int) -> Simulations:
    """Tune each policy on the demand before the validation window, and simulate the window.

    Raises:
        InputError: If a user's policy fails, or the cluster is overloaded under `plan` or `always-on`.
    """
    system, step_s = inputs.resources.system, inputs.demand.step_s
    first_step = max(inputs.start_step - math.ceil(_TUNING_HISTORY_S / step_s), 0)
    history = inputs.demand.filled[:, first_step : inputs.start_step]
    trials = sample_trials(system, history, step_s, inputs.workload.end_s, seed)
    schedule = [(period.start_s, period.result.solution) for period in plan.validation]
    window_s = plan.budget.site.cap_window_s if plan.budget else 0.0
    comparison = PolicyComparison(
        inputs.resources,
        trials,
        inputs.workload,
        schedule,
        seed,
        inputs.settings.timers,
        inputs.user_policies,
        window_s,
    )
    results = _ParallelPolicyRunner(comparison, inputs).run_policies()
    finished = {name: result for name, result in results.items() if isinstance(result, PolicyResult)}
    overloaded = {name: result for name, result in results.items() if isinstance(result, str)}
    for name in ("plan", "always-on"):
        if name in overloaded:
            raise SettingError(f"under the policy {name}, {overloaded[name]}. Lower scale, or add hardware.")
    outcomes = [result.outcome for result in finished.values()]
    lower_bound_j = compute_window_lower_bound_j(system, inputs.workload, seed, outcomes)
    plan_power, baseline_power = (finished[name].outcome.power for name in METERED_POLICIES)
    assert plan_power and baseline_power
    power, reservation = SimulatedPower(plan_power, baseline_power), None
    if plan.budget and plan.upper:
        model = _build_power_model(inputs, comparison, finished)
        reservation = build_reservation(inputs, plan.upper, model, power, window_s, seed)
    return Simulations(finished, overloaded, lower_bound_j, power, reservation)


def _build_power_model(inputs: Inputs, comparison: PolicyComparison, results: dict[str, PolicyResult]) -> PowerModel:
    """Describe `plan` and `always-on` with their tuned settings, which depend only on demand before the window."""
    resources, cluster = inputs.resources, inputs.resources.cluster

    def simulate_trial(name: str, trial: Workload) -> StepPower | None:
        upper_per_s = [
            np.quantile(compute_trailing_mean(counts, math.ceil(max(job_s, inputs.demand.step_s) / trial.step_s)), 0.9)
            for counts, job_s in zip(trial.counts / trial.step_s, inputs.job_durations_s, strict=True)
        ]
        return comparison.simulate_power(name, results[name].settings, trial, np.array(upper_per_s))

    # A spare rack wakes its switch, and as many servers as a job's linked tasks need.
    switch_w = resources.card_w.max() + resources.chassis_w.max()
    return PowerModel(
        partial(simulate_trial, "plan"),
        partial(simulate_trial, "always-on"),
        compute_max_power_w(cluster),
        activation_w=max(resources.clique_sizes) * resources.server_w.max() + switch_w,
        activation_s=max(2 * SPARE_HOLD_FACTOR * cluster.max_wake_s, *inputs.job_durations_s),
        job_duration_s=max(inputs.job_durations_s),
    )


class _ParallelPolicyRunner:
    """Runs the compiled policies, which release the GIL, in threads. Users' policies run first, to fail early."""

    def __init__(self, comparison: PolicyComparison, inputs: Inputs) -> None:
        self._comparison, self._settings = comparison, inputs.settings
        self._completed_fractions = dict.fromkeys([*inputs.settings.placement_policies, *inputs.user_policies], 0.0)
        self._cancelled = threading.Event()

    def run_policies(self) -> dict[str, PolicyResult | str]:
        """Return the result of each policy, or the reason why it overloaded the cluster."""
        progress.report_progress(_PROGRESS_STEP)
        user_results = {name: self._run_policy(name) for name in self._settings.user_policies}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            try:
                results = pool.map(self._run_policy, self._settings.placement_policies)
                return dict(zip(self._settings.placement_policies, results, strict=True)) | user_results
            finally:
                self._cancelled.set()

    def _run_policy(self, name: str) -> PolicyResult | str:
        try:
            with wrap_setting_errors(f"user_policies.{name}", PolicyError):
                return self._comparison.evaluate_policy(
                    name, lambda fraction: self._report_progress(name, min(fraction, 0.99))
                )
        except OverloadError as error:
            return str(error)
        finally:
            self._report_progress(name, 1.0)

    def _report_progress(self, name: str, fraction: float) -> None:
        if self._cancelled.is_set():
            raise CancelledError
        self._completed_fractions[name] = fraction
        progress.report_progress(
            _PROGRESS_STEP, sum(self._completed_fractions.values()), len(self._completed_fractions)
        )
