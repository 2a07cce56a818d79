"""Power-capped HEFT with insertion. `search.py` improves its schedule."""

import numpy as np

from optim.workflow.placing import create_partial_schedule, place_in_order
from optim.workflow.problem import Problem, Schedule
from simcore.arrays import Floats


def upward_rank_s(problem: Problem) -> Floats:
    """Return each task's upward rank, in seconds.

    rank_i = mean duration_i + max over children j of (transfer_ij + rank_j), with the mean over the VMs that can run i.
    """
    is_feasible = np.isfinite(problem.duration_s)
    weights = is_feasible * problem.vm_counts / (is_feasible @ problem.vm_counts)[:, None]
    mean_s = (np.where(is_feasible, problem.duration_s, 0) * weights).sum(axis=1)
    return problem.workflow.compute_longest_paths(mean_s, problem.transfer_s)


def heft(problem: Problem) -> Schedule:
    """Schedule the tasks by descending upward rank, each where it finishes earliest.

    With one VM type, the paper's dummy jobs block the VMs. With several, a task may use any VM whose power fits.

    Args:
        problem: The workflow, VM types and cap.

    Returns:
        Each task's VM, start and end.

    Raises:
        ImpossibleCapError: If the cap falls permanently before a task can be placed.
    """
    partials = create_partial_schedule(problem, pooled=False, dummy_jobs=len(problem.vm_types) == 1)
    return place_in_order(problem, partials, problem.sort_tasks(-upward_rank_s(problem)))
