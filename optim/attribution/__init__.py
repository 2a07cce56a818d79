"""Attribution of the energy that one meter measured to the processes that ran behind it."""

from optim.attribution.accumulator import Energies
from optim.attribution.planner import Attribution, Method, attribute, build_model, solve
from optim.attribution.problem import CpuTime, Meter, Problem, Processes

__all__ = [
    "Attribution",
    "CpuTime",
    "Energies",
    "Meter",
    "Method",
    "Problem",
    "Processes",
    "attribute",
    "build_model",
    "solve",
]
