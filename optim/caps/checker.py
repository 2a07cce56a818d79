"""Validates a decision and computes its objective. It shares no code with the model or the heuristic."""

from optim.caps.problem import Choices, Problem
from optim.result import ViolationError


def check(problem: Problem, choices: Choices) -> float:
    """Return the gain lost relative to every job having its best option, in watts.

    Raises:
        ViolationError: If a running job has no option, or the choices exceed the power or the free nodes.
    """
    held_w = reserved_w = lost_gain_w = 0.0
    free_nodes = list(problem.free_nodes)
    for index, (job, choice) in enumerate(zip(problem.candidates, choices, strict=True)):
        lost_gain_w += max(option.gain_w for option in job.options)
        if choice is not None:
            lost_gain_w -= job.options[choice].gain_w
            held_w += job.options[choice].held_w
            reserved_w += job.reserved_w
            free_nodes[job.pool] -= job.nodes
        elif not job.waiting:
            raise ViolationError(f"choices[{index}] is None, so a running job has no cap")
    if held_w > problem.headroom_w:
        raise ViolationError(f"the jobs hold {held_w:g} W, but headroom_w is {problem.headroom_w:g}")
    if reserved_w > problem.reservable_w:
        raise ViolationError(f"the new jobs reserve {reserved_w:g} W, but reservable_w is {problem.reservable_w:g}")
    if min(free_nodes) < 0:
        raise ViolationError(f"the new jobs use more nodes than free_nodes={list(problem.free_nodes)}")
    return lost_gain_w
