"""Solves a power-constrained decision of the `plan` policy with the model."""

from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from joulery_values.arguments import convert_arguments
from optim.caps.checker import check
from optim.caps.job_options import JobOptions, apply_decision, fill_job_options
from optim.caps.problem import Candidate, Choices, Option, Problem
from optim.formulation import Formulation
from optim.result import Result, SolverOutput, solve_with_fallback
from simcore.batch.simulation import iter_waiting_jobs
from simcore.jit import allocate_record

# The model includes the widest running jobs and the oldest waiting jobs. The others are unchanged.
MAX_RUNNING = 60
MAX_WAITING = 40


class Decision(NamedTuple):
    """The outcome of one solve during a replay.

    Attributes:
        result: The checked solution.
        improvement: The gain over the heuristic's solution, as a fraction of that solution's gain.
    """

    result: Result[Choices]
    improvement: float


@convert_arguments
def solve(problem: Problem, time_limit_s: float = 2.0, seed: int = 0) -> Result[Choices]:
    """Solve one decision, with `problem.current_choices` as the warm start and the fallback.

    Args:
        problem: The jobs' options and the available capacity.
        time_limit_s: The solver's time limit, in seconds.
        seed: The solver's random seed.

    Returns:
        An option for each job. The objective is the lost gain, in watts.
    """

    def run_model(warm_start: Choices | None) -> SolverOutput[Choices]:
        from optim.caps.model import solve_model

        return solve_model(problem, warm_start, time_limit_s, seed)

    return solve_with_fallback("greedy", lambda: problem.current_choices, run_model, partial(check, problem), seed)


def build_model(problem: Problem) -> Formulation[Choices]:
    """Build the MILP of one decision, for the caller to change and solve.

    Args:
        problem: The jobs' options and the available capacity.

    Returns:
        The formulation. Its objective is the lost gain in watts, and its heuristic is `problem.current_choices`.

    Raises:
        ValueError: There are no candidates, or a candidate has no options.
    """
    from optim.caps.model import RELATIVE_GAP, assign_choices, build_milp, read_choices

    if not problem.candidates or not all(candidate.options for candidate in problem.candidates):
        raise ValueError("problem.candidates must not be empty, and each candidate must have an option")
    model = build_milp(problem)
    return Formulation(
        model,
        read_solution=partial(read_choices, problem, model),
        assign_solution=partial(assign_choices, model),
        check=partial(check, problem),
        heuristic_name="greedy",
        heuristic=lambda: problem.current_choices,
        relative_gap=RELATIVE_GAP,
    )


def optimize_decision(memory: Any, policy: Any, time_limit_s: float, seed: int) -> Decision:
    """Solve the decision at which `plan` has paused, and apply the solution if it improves on the heuristic's."""
    indices, problem = _build_problem(memory, policy)
    current_choices, result = problem.current_choices, solve(problem, time_limit_s, seed)
    gain_w = sum(
        candidate.options[choice].gain_w
        for candidate, choice in zip(problem.candidates, current_choices, strict=True)
        if choice is not None
    )
    improvement = (check(problem, current_choices) - result.objective) / max(abs(gain_w), 1e-9)
    if improvement <= 1e-9:
        return Decision(result, 0.0)
    for index, candidate, choice in zip(indices, problem.candidates, result.solution, strict=True):
        if choice is not None:
            apply_decision(memory, policy, index, candidate.options[choice].level)
    return Decision(result, improvement)


def _build_problem(memory: Any, policy: Any) -> tuple[list[int], Problem]:
    """Return the job index of each candidate, and the decision problem."""
    engine, output = memory[0], allocate_record(JobOptions)
    running = engine["running"][: engine["running_count"]]
    widest = running[np.argsort(-engine["jobs"]["nodes"][running], kind="stable")[:MAX_RUNNING]].tolist()
    headroom_w, reservable_w = float(engine["capacity_w"] - engine["load_w"]), np.inf
    candidates: dict[int, Candidate] = {}
    for index in [*widest, *islice(iter_waiting_jobs(engine), MAX_WAITING)]:
        fill_job_options(memory, policy, output, index)
        job, job_options = engine["jobs"][index], output[0]
        options = [Option(*row) for row in job_options["options"][: job_options["count"]].tolist()]
        if index in widest:
            current_option = [option.level for option in options].index(job["level"])
            candidates[index] = Candidate(options, current_option=current_option)
            headroom_w += options[current_option].held_w
        elif options:
            candidates[index] = Candidate(options, True, int(job["pool"]), int(job["nodes"]), options[0].held_w)
            reservable_w = min(reservable_w, float(job_options["reservable_w"]))
    free_nodes = engine["pools"]["free"][: engine["pool_count"]].tolist()
    return list(candidates), Problem(list(candidates.values()), headroom_w, reservable_w, free_nodes)
