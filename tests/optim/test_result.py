"""The optimality gap, and the choice between a heuristic's solution and a model's."""

import math

import pytest

from optim.result import Result, SolverOutput, solve_with_fallback


@pytest.mark.parametrize(
    ("objective", "bound", "expected_gap"),
    [
        (10, 8, 0.2),
        (10, 0, 1),
        (10, -5, 1.5),
        (10, 10, 0),
        (10, 10.001, 0),  # solver tolerances can put the bound above the objective
        (0, 0, 0),
        (0, 1e-12, 0),
        (0, -1e-12, 0),
        (0, -1, math.inf),
        (-10, -12, 0.2),
        (-10, -25, 1.5),
        (-10, -10, 0),
        (-10, -9.999, 0),
    ],
)
def test_gap_matches_hand_calculation(objective, bound, expected_gap):
    assert Result("solution", objective, bound, "milp", None, 0, 0.0).gap == pytest.approx(expected_gap)


@pytest.mark.parametrize("objective", [10, 0, -10])
def test_gap_is_none_without_bound(objective):
    assert Result("solution", objective, None, "greedy", None, 0, 0.0).gap is None


@pytest.mark.parametrize("heuristic_objective", [10.0, -10.0])
@pytest.mark.parametrize(
    ("model_difference", "termination_reason", "expected_method"),
    [
        (-1, None, "milp"),
        (-1, "time limit", "milp"),
        (1, None, "greedy"),
        (1, "time limit", "greedy"),
        # Within the relative tolerance of 1e-9, the model wins only if it converged.
        (0, None, "milp"),
        (0, "time limit", "greedy"),
        (1e-9, None, "milp"),
        (-1e-9, "time limit", "greedy"),
    ],
)
def test_lower_objective_wins_for_either_sign(
    heuristic_objective, model_difference, termination_reason, expected_method
):
    objectives = {"greedy": heuristic_objective, "milp": heuristic_objective + model_difference}
    output = SolverOutput("milp", -20.0, termination_reason)
    result = solve_with_fallback("greedy", lambda: "greedy", lambda _: output, objectives.__getitem__, 0)
    assert (result.method, result.solution) == (expected_method, expected_method)
    assert (result.objective, result.bound, result.fallback) == (objectives[expected_method], -20, termination_reason)
