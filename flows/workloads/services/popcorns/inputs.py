"""The inputs of `[services]` on the paper's hardware."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from flows.errors import SettingError
from flows.workloads.services.config import ServicesSettings
from flows.workloads.services.inputs import ServicesInputs, Traces, load_common_inputs
from flows.workloads.services.user_policies import load_user_policies
from optim.placement.heuristic import place_greedily
from optim.placement.problem import Problem, Resources
from optim.result import ImpossibleError
from simcore.arrivals import Workload


@dataclass(frozen=True)
class Inputs(ServicesInputs):
    """The validated placement problem.

    Attributes:
        resources: The cluster and its services, as the planner sees them.
        user_policies: The user's placement functions, by name.
    """

    resources: Resources
    user_policies: dict[str, Callable[..., Any]]

    @cached_property
    def workload(self) -> Workload:
        """The arrivals in the validation window, after a warm-up."""
        return replace(
            self.demand.build_workload(self.start_step, warm_up_s=6 * max(self.job_durations_s)), phase_in=True
        )


def load_inputs(config: ServicesSettings, traces: Traces) -> Inputs:
    """Build the placement problem, and load the user's policies.

    Raises:
        InputError: If the hardware or a policy is invalid, or the demand exceeds a limit or the cluster's capacity.
    """
    policies = load_user_policies(config)  # first: a scaling policy here means that `hardware` is wrong
    common = load_common_inputs(config, traces)
    inputs = Inputs(**common.get_fields(), resources=Resources(common.system), user_policies=policies)
    mean_per_s = inputs.demand.filled[:, inputs.start_step :].mean(axis=1) / inputs.demand.step_s
    try:
        place_greedily(Problem(inputs.resources, tuple(mean_per_s), 60.0))
    except ImpossibleError as error:
        raise SettingError(f"on average, {error}. Lower scale, or add hardware.") from None
    return inputs
