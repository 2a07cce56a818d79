"""Plans a site's battery, solar curtailment, export and flexible loads against its tariff and its cap."""

from optim.site.planner import Planner, build_model, solve
from optim.site.problem import FlexibleLoad, Problem, Solution
from optim.site.user_policy import BatteryDecision, BatteryPolicy, BatteryView, run_policy
from simcore.facility import Battery

__all__ = [
    "Battery",
    "BatteryDecision",
    "BatteryPolicy",
    "BatteryView",
    "FlexibleLoad",
    "Planner",
    "Problem",
    "Solution",
    "build_model",
    "run_policy",
    "solve",
]
