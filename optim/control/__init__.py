"""The policy of the Slurm controller, and a simulation of its closed loop with Slurm."""

from optim.control.planner import decide
from optim.control.problem import (
    MAX_PRIORITY,
    MAX_RESERVATIONS,
    ControlSettings,
    Decisions,
    FinishedJob,
    Job,
    JobCurve,
    JobDecision,
    Reservation,
    Snapshot,
)

__all__ = [
    "MAX_PRIORITY",
    "MAX_RESERVATIONS",
    "ControlSettings",
    "Decisions",
    "FinishedJob",
    "Job",
    "JobCurve",
    "JobDecision",
    "Reservation",
    "Snapshot",
    "decide",
]
