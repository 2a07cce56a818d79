"""Joint placement of services on servers and the network."""

from optim.placement.planner import Period, Planner, build_model, solve
from optim.placement.policies.custom import JobView, Placer, SiteView, TaskView
from optim.placement.problem import Commodity, Placement, Problem, Resources, Unit
from simcore.cluster import Cluster
from simcore.hardware import ServerType, SleepState, SwitchType
from simcore.jobs import Job, Role
from simcore.system import Service, System
from simcore.topology import build_fat_tree, build_leaf_spine

__all__ = [
    "Cluster",
    "Commodity",
    "Job",
    "JobView",
    "Period",
    "Placement",
    "Placer",
    "Planner",
    "Problem",
    "Resources",
    "Role",
    "ServerType",
    "Service",
    "SiteView",
    "SleepState",
    "SwitchType",
    "System",
    "TaskView",
    "Unit",
    "build_fat_tree",
    "build_leaf_spine",
    "build_model",
    "solve",
]
