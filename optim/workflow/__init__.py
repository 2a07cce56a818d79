"""Workflow scheduling under a time-varying power cap."""

from optim.workflow.dispatch import fcfs
from optim.workflow.heuristic import heft, upward_rank_s
from optim.workflow.planner import Method, build_model, solve
from optim.workflow.problem import Problem, Schedule
from optim.workflow.user_policy import ListDecision, WorkflowPolicy, WorkflowView, run_policy
from simcore.steps import StepPower
from simcore.workflow.graph import Workflow
from simcore.workflow.setup import Runs, VmType

schedule = solve  # the documented name, which matches the `schedule` command

__all__ = [
    "ListDecision",
    "Method",
    "Problem",
    "Runs",
    "Schedule",
    "StepPower",
    "VmType",
    "Workflow",
    "WorkflowPolicy",
    "WorkflowView",
    "build_model",
    "fcfs",
    "heft",
    "run_policy",
    "schedule",
    "solve",
    "upward_rank_s",
]
