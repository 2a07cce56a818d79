"""Tunes policies on the same past demand, and simulates them on the same arrivals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from optim.placement.planner import Planner
from optim.placement.policies.catalogue import PolicySettings, create_published_policy
from optim.placement.policies.custom import Placer, create_user_policy
from optim.placement.policies.planned import Schedule, create_planned_policy
from optim.placement.policies.tuning import TUNABLE_PARAMETERS, Trials, tune_settings
from optim.placement.problem import Resources
from simcore.arrays import Floats
from simcore.arrivals import Workload
from simcore.hardware import ALWAYS_ON, Timers
from simcore.services.outcome import Outcome
from simcore.services.simulation import OverloadError, Simulation
from simcore.steps import StepPower

_TRIAL_PERIOD_S = 60
METERED_POLICIES = ("plan", "always-on")  # whose exact power is recorded


class PolicyResult(NamedTuple):
    """A policy's tuned settings, and the outcome of its simulation with them."""

    settings: PolicySettings
    outcome: Outcome


@dataclass(frozen=True)
class PolicyComparison:
    """The inputs that all compared policies share.

    Attributes:
        site: The system and its placement coefficients.
        trials: The tuning workloads, sampled from before `workload`.
        workload: The arrivals on which the policies are scored.
        schedule: The placements of the `plan` policy, from time 0.
        seed: The random seed of the simulations and the policies.
        timers: Fixed timers for all policies. With None, they are tuned.
        placers: The user-defined policies, by name.
        meter_window_s: The interval over which the power of `METERED_POLICIES` will be averaged, or 0.
    """

    site: Resources
    trials: Trials
    workload: Workload
    schedule: Schedule
    seed: int = 0
    timers: Timers | None = None
    placers: Mapping[str, Placer] = field(default_factory=dict)
    meter_window_s: float = 0.0

    def evaluate_policy(self, name: str, progress: Callable[[float], None] = lambda fraction: None) -> PolicyResult:
        """Tune a policy on the trials, and simulate it on the workload.

        Args:
            name: A key of `BUILT_IN_POLICIES` or of `placers`.
            progress: A callback that receives the completed fraction.

        Returns:
            The tuned settings and the outcome.

        Raises:
            OverloadError: The policy's backlog exceeds the simulator's capacity.
            PolicyError: A user-defined policy returned an invalid assignment.
        """
        settings = PolicySettings(ALWAYS_ON)
        if name != "always-on":
            schedules = [self._build_trial_schedule(trial) if name == "plan" else () for trial in self.trials]

            def create_trial(is_long: bool, settings: PolicySettings) -> Simulation:
                return self._create_simulation(name, self.trials[is_long], schedules[is_long], settings)

            settings = tune_settings(
                self.site.system,
                create_trial,
                TUNABLE_PARAMETERS.get(name, ()),
                self.timers,
                lambda fraction: progress(fraction / 2),
            )
        schedule = [(self.workload.start_s, self.schedule[0][1]), *self.schedule] if name == "plan" else ()
        simulation = self._create_simulation(name, self.workload, schedule, settings)
        if name in METERED_POLICIES:
            simulation.record_power(self.meter_window_s)
        return PolicyResult(
            settings, simulation.run_to_completion(progress=lambda fraction: progress(0.5 + fraction / 2))
        )

    def simulate_power(
        self, name: str, settings: PolicySettings, workload: Workload, upper_per_s: Floats
    ) -> StepPower | None:
        """Return the exact power of a policy on another workload, or None if that overloads the cluster.

        Args:
            name: A key of `BUILT_IN_POLICIES` or of `placers`.
            settings: The policy's tuned settings.
            workload: The arrivals.
            upper_per_s: The jobs per second, by service, for which the heuristic provisions `plan`.
        """
        schedule = []
        if name == "plan":
            period = next(Planner(self.site, time_limit_s=0).plan_periods(upper_per_s[:, None], workload.end_s, 1))
            schedule.append((workload.start_s, period.result.solution))
        simulation = self._create_simulation(name, workload, schedule, settings)
        simulation.record_power()
        try:
            return simulation.run_to_completion(samples=1).power
        except OverloadError:
            return None

    def _create_simulation(
        self, name: str, workload: Workload, schedule: Schedule, settings: PolicySettings
    ) -> Simulation:
        system = self.site.system
        if name == "plan":
            policy = create_planned_policy(self.site, schedule, settings, self.seed)
        elif name in self.placers:
            policy = create_user_policy(self.placers[name], system, settings, self.seed)
        else:
            policy = create_published_policy(name, system, settings, self.seed)
        return Simulation(system, workload, settings.timers, policy, self.seed)

    def _build_trial_schedule(self, trial: Workload) -> Schedule:
        """Plan each minute of `trial` for its own P90 with the heuristic, instead of a forecast and the MILP."""
        planner, schedule = Planner(self.site, time_limit_s=0), []
        for first_step in [0, *range(trial.warm_up, trial.counts.shape[1], _TRIAL_PERIOD_S)]:
            upper_per_s = np.quantile(
                trial.counts[:, first_step : first_step + _TRIAL_PERIOD_S], 0.9, axis=1, keepdims=True
            )
            period = next(planner.plan_periods(upper_per_s, _TRIAL_PERIOD_S, 1))
            schedule.append((float(first_step - trial.warm_up), period.result.solution))
        return schedule
