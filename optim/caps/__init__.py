"""Policies for a batch queue under a power limit. Pyomo is imported only when `plan` first solves its model."""

from optim.caps.custom import JobView, Queue
from optim.caps.planner import build_model, solve
from optim.caps.policies import POLICIES, Replay, Tuning, replay
from optim.caps.problem import Candidate, Choices, Option, Problem
from optim.caps.shedding import Window, compute_shed_curve
from simcore.batch.scenario import Jobs, Levels, NodeType, Scenario

__all__ = [
    "POLICIES",
    "Candidate",
    "Choices",
    "JobView",
    "Jobs",
    "Levels",
    "NodeType",
    "Option",
    "Problem",
    "Queue",
    "Replay",
    "Scenario",
    "Tuning",
    "Window",
    "build_model",
    "compute_shed_curve",
    "replay",
    "solve",
]
