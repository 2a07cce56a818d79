"""Validates an allocation and computes its cost, sharing no code with the model or the heuristic."""

from optim.ddc.problem import Allocation, Problem
from optim.result import ViolationError

_TOLERANCE = 1 + 1e-6


def check(problem: Problem, allocation: Allocation) -> float:
    """Validate `allocation` against every constraint of `problem`, and return its cost (Eq. 19).

    Raises:
        ViolationError: A constraint is violated.
    """
    if allocation.shape != problem.cost.shape or (allocation < 0).any() or (allocation % 1).any():
        raise ViolationError(
            f"allocation must have a non-negative integer for each of {len(problem.cost)} options, got {allocation}"
        )
    placed_counts, max_time_s = [0] * len(problem.count), problem.current_time_s.tolist()
    for option in allocation.nonzero()[0]:
        requirement = problem.requirement[option]
        placed_counts[requirement] += allocation[option]
        max_time_s[requirement] = max(max_time_s[requirement], problem.time_s[option])
    total_s = dict.fromkeys(problem.service.tolist(), 0.0)
    for requirement, (placed_count, count) in enumerate(zip(placed_counts, problem.count, strict=True)):
        if placed_count != count:
            raise ViolationError(f"requirement {requirement} has {placed_count} placements, expected {count}")
        total_s[problem.service[requirement]] += max_time_s[requirement]
    for service, time_s in total_s.items():
        if time_s > problem.budget_s[service] * _TOLERANCE:
            raise ViolationError(
                f"service {service} takes {time_s:g} s, over its budget_s of {problem.budget_s[service]:g}"
            )
    over_capacity = allocation @ problem.usage > problem.capacity * _TOLERANCE
    if over_capacity.any():
        raise ViolationError(f"the usage of pool or link {over_capacity.argmax()} exceeds its capacity")
    return float(allocation @ problem.cost)
