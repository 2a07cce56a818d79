"""The Pyomo model of one decision. x_jo, or `selected[j, o]`, is 1 if job j uses option o.

minimize    sum_j max_o gain_jo - sum_jo gain_jo x_jo         lost_gain
subject to  sum_o x_jo = 1, or <= 1 if j is waiting           choice
            sum_jo held_jo x_jo <= headroom                   power
            sum_jo reserved_j x_jo <= reservable power        reservations
            sum_jo nodes_j x_jo <= free nodes, in each pool   nodes
"""

from collections.abc import Callable
from typing import Any

import pyomo.environ as pyo

from optim.caps.problem import Candidate, Choices, Option, Problem
from optim.result import SolverOutput, ViolationError
from optim.solver import Solver

RELATIVE_GAP = 1e-4
# The warm start is nearly optimal, so plain branching proves the optimum sooner than HiGHS's heuristics and restarts.
_HIGHS_OPTIONS = {
    **{f"mip_heuristic_run_{name}": False for name in ("feasibility_jump", "rins", "rens", "root_reduced_cost")},
    "mip_allow_restart": False,
    "mip_allow_cut_separation_at_nodes": False,
    "mip_pscost_minreliable": 0,
}


def build_milp(problem: Problem) -> Any:
    """Return the model of `problem`, which must have a candidate."""
    jobs = problem.candidates
    model = pyo.ConcreteModel(name="caps")
    keys = [(job, option) for job, candidate in enumerate(jobs) for option in range(len(candidate.options))]
    model.selected = pyo.Var(keys, domain=pyo.Binary, initialize=0)

    def sum_selected(get_coefficient: Callable[[Candidate, Option], float]) -> Any:
        return pyo.quicksum(
            get_coefficient(jobs[job], jobs[job].options[option]) * model.selected[job, option] for job, option in keys
        )

    def constrain_choice(_: Any, job: int) -> Any:
        option_count = sum(model.selected[job, option] for option in range(len(jobs[job].options)))
        return int(not jobs[job].waiting), option_count, 1

    def constrain_nodes(_: Any, pool: int) -> Any:
        return (
            sum_selected(lambda candidate, _: candidate.nodes if candidate.pool == pool else 0)
            <= problem.free_nodes[pool]
        )

    model.choice = pyo.Constraint(range(len(jobs)), rule=constrain_choice)
    model.power = pyo.Constraint(expr=sum_selected(lambda _, option: option.held_w) <= problem.headroom_w)
    model.nodes = pyo.Constraint(
        sorted({candidate.pool for candidate in jobs if candidate.nodes}), rule=constrain_nodes
    )
    if any(candidate.reserved_w for candidate in jobs):
        model.reservations = pyo.Constraint(
            expr=sum_selected(lambda candidate, _: candidate.reserved_w) <= problem.reservable_w
        )
    max_gain_w = sum(max(option.gain_w for option in candidate.options) for candidate in jobs)
    model.lost_gain = pyo.Objective(expr=max_gain_w - sum_selected(lambda _, option: option.gain_w))
    return model


def assign_choices(model: Any, choices: Choices) -> None:
    """Set the model's variables to `choices`."""
    for (job, option), variable in model.selected.items():
        variable.value = int(choices[job] == option)


def read_choices(problem: Problem, model: Any) -> Choices:
    """Return the choices that the model's variables hold, or raise `ViolationError` if a job has several options."""
    selected = [key for key, variable in model.selected.items() if variable.value > 0.5]
    if len(option_by_job := dict(selected)) < len(selected):
        raise ViolationError(f"a job has more than one option among the selected (job, option) pairs {selected}")
    return tuple(map(option_by_job.get, range(len(problem.candidates))))


def solve_model(problem: Problem, warm_start: Choices | None, time_limit_s: float, seed: int) -> SolverOutput[Choices]:
    """Build the MILP and solve it from `warm_start`, within `time_limit_s` seconds."""
    model = build_milp(problem)
    if warm_start:
        assign_choices(model, warm_start)
    return Solver(model).solve(lambda: read_choices(problem, model), time_limit_s, RELATIVE_GAP, seed, **_HIGHS_OPTIONS)
