"""Allocates the resources of a disaggregated data center as demand changes."""

from optim.ddc.loop import Outlook
from optim.ddc.planner import POLICIES, Planner, Replay, build_model, solve
from optim.ddc.problem import Allocation, Problem
from optim.ddc.user_policy import AllocationPolicy, AllocationView, WorkerDecision

__all__ = [
    "POLICIES",
    "Allocation",
    "AllocationPolicy",
    "AllocationView",
    "Outlook",
    "Planner",
    "Problem",
    "Replay",
    "WorkerDecision",
    "build_model",
    "solve",
]
