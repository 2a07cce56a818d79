"""Changing, solving and exporting an open model. Expected values are calculated by hand or by brute force."""

import itertools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import highspy
import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.contrib.solver.solvers.highs import Highs
from pyomo.gdp import Disjunction

from optim import attribution, caps, site
from optim.caps.checker import check
from optim.caps.model import assign_choices, build_milp, read_choices
from optim.result import ImpossibleError, Result, SolverError, ViolationError
from optim.solver import Solver, SolverOutcome, compute_duals

HOUR_S = 3600.0

# Two of three jobs can run fast. The heuristic selects jobs 0 and 1 and loses 7, and the optimum loses 3.
CAPS_PROBLEM = caps.Problem(
    [
        caps.Candidate([caps.Option(0, 1, 0), caps.Option(1, 2, gain_w)], current_option=int(gain_w < 7))
        for gain_w in (3, 5, 7)
    ],
    headroom_w=5,
    reservable_w=0,
    free_nodes=[0],
)


def build_site_problem(scale=1.0, **changes):
    """Return two hours of 100 W at 1 and then 3 per Wh, with an empty, lossless battery of 80 W and 80 Wh."""
    battery = site.Battery(capacity_j=80 * scale * HOUR_S, power_w=80 * scale, efficiency=1.0, initial_charge=0.0)
    fields = {"price_per_j": np.array([1, 3]) / HOUR_S, "battery": battery} | changes
    return site.Problem([HOUR_S] * 2, 100 * scale, **fields)


def build_attribution_problem():
    """Return two processes of 10 W and 30 W, which overlap in readings 3 and 4."""
    meter = attribution.Meter.from_readings(range(8), [5, 15, 15, 45, 45, 35, 35, 5])
    processes = attribution.Processes(["gzip", "make"], start_s=[1, 3], end_s=[5, 7])
    return attribution.Problem(meter, processes, static_w=5, lag_s=0)


@pytest.fixture
def formulation():
    return caps.build_model(CAPS_PROBLEM)


def test_each_change_between_solves_is_honored(formulation):
    model = formulation.model
    result = formulation.solve()
    assert (result.solution, result.objective, result.bound, result.fallback) == ((0, 1, 1), 3, 3, None)
    model.exclusion = pyo.Constraint(expr=model.selected[1, 1] + model.selected[2, 1] <= 1)
    assert formulation.solve().solution == (1, 0, 1)
    assert [model.selected[job, 1].value for job in range(3)] == pytest.approx([1, 0, 1])
    model.selected[0, 1].fix(0)
    assert formulation.solve().objective == 8
    model.exclusion.deactivate()
    assert formulation.solve().objective == 3


def test_persistent_solver_honors_a_later_constraint():
    model = build_milp(CAPS_PROBLEM)
    solver = Solver(model)
    assert solver.solve(lambda: read_choices(CAPS_PROBLEM, model), 10, 0, 0).solution == (0, 1, 1)
    model.exclusion = pyo.Constraint(expr=model.selected[2, 1] == 0)
    assert solver.solve(lambda: read_choices(CAPS_PROBLEM, model), 10, 0, 0).solution == (1, 1, 0)


@pytest.mark.parametrize("seed", range(5))
def test_caps_optimum_with_a_user_constraint_matches_brute_force(seed):
    random = np.random.default_rng(seed)
    held_w, gain_w, weights = np.sort(random.integers(1, 20, (3, 4, 3)))
    jobs = [
        caps.Candidate(list(map(caps.Option, range(3), held, gain, strict=True)))
        for held, gain in zip(held_w, gain_w, strict=True)
    ]
    problem, limit = caps.Problem(jobs, held_w[:, 1].sum(), 0, [0]), weights[:, 0].sum() + 8
    formulation = caps.build_model(problem)
    model = formulation.model
    model.limit = pyo.Constraint(expr=sum(weights[key] * model.selected[key] for key in model.selected) <= limit)
    expected = min(
        check(problem, choices)
        for choices in itertools.product(range(3), repeat=4)
        if held_w[range(4), choices].sum() <= problem.headroom_w and weights[range(4), choices].sum() <= limit
    )
    assert formulation.solve().objective == expected


@pytest.mark.parametrize(
    ("change_model", "message"),
    [
        (lambda m: m.add_component("mine", pyo.Constraint(expr=m.selected[0, 1] == 0)), "the constraint mine"),
        (lambda m: m.selected[0, 1].fix(0), r"fixed value 0 of selected\[0,1\]"),
        (lambda m: m.selected[0, 1].setub(0), r"bounds or the domain of selected\[0,1\]"),
    ],
)
def test_heuristic_that_violates_the_model_is_not_returned(formulation, change_model, message, caplog):
    assert formulation.solve(time_limit_s=0).solution == (1, 1, 0)
    change_model(formulation.model)
    with pytest.raises(ImpossibleError, match=message):
        formulation.solve(time_limit_s=0)
    assert formulation.solve().solution == (0, 1, 1)
    assert not caplog.records


def test_heuristic_is_completed_with_user_variables(formulation):
    model = formulation.model
    model.fast_count = pyo.Var(domain=pyo.NonNegativeIntegers)
    model.count = pyo.Constraint(expr=model.fast_count >= sum(model.selected[:, 1]))
    model.lost_gain.expr += 4 * model.fast_count
    result = formulation.solve(time_limit_s=0)
    assert (result.method, result.objective, model.fast_count.value) == ("greedy", 7 + 8, 2)
    model.fast_count.setub(1)
    with pytest.raises(ImpossibleError, match="no values of the other variables"):
        formulation.solve(time_limit_s=0)
    result = formulation.solve()
    assert (result.solution, result.objective) == ((0, 0, 1), pytest.approx(8 + 4))


def test_stopped_solver_and_heuristic_are_compared_by_the_new_objective(formulation, monkeypatch):
    model = formulation.model

    def stop_with_incumbent(*_, **__):
        assign_choices(model, (0, 1, 1))
        return SolverOutcome(True, None, "stopped")

    monkeypatch.setattr("optim.solver.run_solver", stop_with_incumbent)
    assert formulation.solve().solution == (0, 1, 1)
    model.lost_gain.expr += 10 * model.selected[2, 1]
    result = formulation.solve()
    assert (result.solution, result.objective, result.method) == ((1, 1, 0), 7, "greedy")
    assert model.selected[2, 1].value == 0


def test_new_objective_decides_and_is_reported(formulation):
    model = formulation.model
    model.mine = pyo.Objective(expr=10 * model.selected[0, 1] - sum(model.selected[:, 1]), sense=pyo.maximize)
    with pytest.raises(ValueError, match="one active objective"):
        formulation.solve()
    model.lost_gain.deactivate()
    result = formulation.solve()
    assert (result.solution, result.objective, result.gap) == ((1, 0, 0), 9, 0)
    assert replace(result, bound=18).gap == 1


def test_relaxed_built_in_constraint_is_reported(formulation):
    formulation.model.power.deactivate()
    with pytest.raises(ViolationError, match=r"headroom_w is 5.*check=False"):
        formulation.solve()
    result = formulation.solve(check=False)
    assert (result.solution, result.objective) == ((1, 1, 1), 0)


SOLVERS = {
    "default": lambda: "highs",
    "new_interface": Highs,
    "legacy_wrapper": lambda: pyo.SolverFactory("highs"),
    "appsi": lambda: "appsi_highs",
    "glpk": lambda: "glpk",
    "cbc": lambda: "cbc",
}


@pytest.mark.parametrize("name", SOLVERS)
def test_solvers_find_the_optimum_and_detect_infeasibility(formulation, name):
    if name in ("glpk", "cbc") and not pyo.SolverFactory(name).available(exception_flag=False):
        pytest.skip(f"{name} is not installed")
    solver, model = SOLVERS[name](), formulation.model
    assert formulation.solve(solver).solution == (0, 1, 1)
    model.exclusion = pyo.Constraint(expr=model.selected[1, 1] + model.selected[2, 1] <= 1)
    result = formulation.solve(solver, time_limit_s=9.5, relative_gap=0)
    assert (result.solution, result.objective, result.fallback) == ((1, 0, 1), 5, None)
    model.all_fast = pyo.Constraint(expr=sum(model.selected[:, 1]) == 3)
    with pytest.raises(ImpossibleError, match="infeasible"):
        formulation.solve(solver)


@pytest.mark.parametrize("solver", ["highs", "appsi_highs"])
def test_unbounded_model_is_distinguished_from_an_infeasible_one(formulation, solver):
    model = formulation.model
    model.free = pyo.Var()
    model.lost_gain.expr += model.free
    with pytest.raises(SolverError, match="is unbounded"):
        formulation.solve(solver)
    model.all_fast = pyo.Constraint(expr=sum(model.selected[:, 1]) == 3)
    with pytest.raises(ImpossibleError, match="is infeasible;"):
        formulation.solve(solver)
    model.all_fast.deactivate()
    model.free.setlb(-10)
    assert formulation.solve(solver).objective == 3 - 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"solver": "hihgs"}, "'hihgs' is neither"),
        ({"solver": "hihgs", "time_limit_s": 0}, "'hihgs' is neither"),
        ({"solver": 3}, "must be a name"),
        ({"options": {"mip_gap": 0.1}}, "no option 'mip_gap'"),
    ],
)
def test_invalid_solver_is_rejected(formulation, arguments, message):
    with pytest.raises(SolverError, match=message):
        formulation.solve(**arguments)


def test_model_that_highs_cannot_take_has_no_duals(formulation):
    formulation.solve()
    formulation.model.exclusive = pyo.SOSConstraint(var=formulation.model.selected, sos=1)
    assert compute_duals(formulation.model, 10) is None
    assert not formulation.model.selected[0, 0].fixed


def test_scip_gets_only_a_complete_warm_start(formulation, monkeypatch):
    monkeypatch.setattr("optim.solver._identify_solver", lambda _: "scip")
    warm_starts = []

    class RecordingSolver(Highs):
        def solve(self, model, **settings):
            warm_starts.append(settings["warmstart_discrete_vars"])
            return super().solve(model, **settings | {"solver_options": {}})

    solver = RecordingSolver()
    formulation.solve(solver)
    formulation.model.mine = pyo.Var(domain=pyo.Binary)
    formulation.solve(solver)
    assert warm_starts == [True, False]


def test_model_that_the_solver_cannot_take_is_rejected(formulation):
    model = formulation.model
    model.product = pyo.Constraint(expr=model.selected[0, 1] * model.selected[2, 1] <= 0)
    with pytest.raises(SolverError, match="'highs' failed"):
        formulation.solve()
    model.product.deactivate()
    model.either = Disjunction(expr=[[model.selected[1, 1] == 0], [model.selected[2, 1] == 0]])
    with pytest.raises(SolverError, match="Disjunction"):
        formulation.solve()
    pyo.TransformationFactory("gdp.bigm").apply_to(model)
    assert formulation.solve().solution == (1, 0, 1)


@pytest.mark.parametrize("suffix", ["lp", "mps"])
@pytest.mark.parametrize("package", ["caps", "site", "attribution"])
def test_written_model_has_the_same_optimum(package, suffix, tmp_path):
    if package == "caps":
        formulation, expected = caps.build_model(CAPS_PROBLEM), 8
        formulation.model.mine = pyo.Constraint(expr=sum(formulation.model.selected[:, 1]) <= 1)
    elif package == "site":
        problem = build_site_problem(cap_w=[170, np.inf], demand_charge_per_w=0.5, month_index=[0, 1])
        formulation, expected = site.build_model(problem), 150 + 3 * 50 + 0.5 * (150 + 50)
        formulation.model.mine = pyo.Constraint(expr=formulation.model.grid_w[0] <= 150)
    else:
        formulation, expected = attribution.build_model(build_attribution_problem()), 12
        formulation.model.mine = pyo.Constraint(expr=formulation.model.energy_j[0] <= 28)
    formulation.write(path := tmp_path / f"model.{suffix}")
    highs = highspy.Highs()
    highs.silent()
    highs.readModel(str(path))
    highs.run()
    highs.resetGlobalScheduler(True)
    assert highs.getObjectiveValue() * formulation.objective_scale == pytest.approx(expected)
    assert formulation.solve().objective == pytest.approx(expected)
    assert "mine" in path.read_text()


def test_write_rejects_unknown_suffix(formulation, tmp_path):
    with pytest.raises(ValueError, match=r"\.lp or \.mps"):
        formulation.write(tmp_path / "model.txt")


@pytest.mark.parametrize("scale", [1, 1e6])
def test_site_constraint_on_stored_energy(scale):
    formulation = site.build_model(build_site_problem(scale))
    model = formulation.model
    assert formulation.solve().objective == pytest.approx((180 + 3 * 20) * scale)
    assert formulation.solve(time_limit_s=0).objective == pytest.approx(400 * scale)
    model.final_energy = pyo.Constraint(expr=model.stored_j[1] >= 30 * HOUR_S * scale)
    with pytest.raises(ImpossibleError, match="final_energy"):
        formulation.solve(time_limit_s=0)
    result = formulation.solve()
    assert result.solution.battery_w == pytest.approx(np.array([80, -50]) * scale)
    assert [result.objective, result.bound, pyo.value(model.total_cost)] == pytest.approx([(180 + 3 * 50) * scale] * 3)


def test_site_marginal_price_includes_a_user_constraint():
    formulation = site.build_model(build_site_problem())
    model = formulation.model
    assert formulation.solve().solution.marginal_price_per_j * HOUR_S == pytest.approx([1, 3])
    model.mine = pyo.Constraint(expr=model.grid_w[0] <= 150)  # more load in step 0 displaces charging
    assert formulation.solve().solution.marginal_price_per_j * HOUR_S == pytest.approx([3, 3])
    assert all(variable.is_binary() and not variable.fixed for variable in model.is_charging.values())
    model.cost.expr = model.total_cost
    assert np.isnan(formulation.solve().solution.marginal_price_per_j).all()


@pytest.mark.parametrize("seed", range(8))
def test_site_marginal_price_matches_finite_differences(seed):
    random = np.random.default_rng(seed)
    load_w = random.uniform(50, 150, 8) * 1e3
    fields = {
        "price_per_j": random.uniform(0.5, 3, 8) * 1e-7,
        "solar_w": random.uniform(-90, 200, 8).clip(0) * 1e3,
        "export_price_per_j": (0.3e-7, 2e-7)[seed % 2],
        "export_limit_w": (30e3, 1e6)[seed % 2],
        "battery": site.Battery(capacity_j=4e8, power_w=40e3, efficiency=0.85, initial_charge=0.25),
    }
    planner, problem = site.Planner(relative_gap=0), site.Problem([HOUR_S] * 8, load_w, **fields)
    result = planner.solve(problem)
    costs = [planner.solve(site.Problem([HOUR_S] * 8, load_w + step_w, **fields)).objective for step_w in np.eye(8)]
    expected = pytest.approx((np.array(costs) - result.objective) / HOUR_S, abs=1e-10)
    assert result.solution.marginal_price_per_j == expected
    assert site.build_model(problem).solve().solution.marginal_price_per_j == expected


def test_site_checker_detects_a_relaxed_battery():
    formulation = site.build_model(build_site_problem())
    formulation.model.storage.deactivate()
    with pytest.raises(ViolationError, match="energy balance"):
        formulation.solve()


@pytest.mark.parametrize("seed", range(4))
def test_unchanged_site_model_matches_planner(seed):
    random = np.random.default_rng(seed)
    problem = site.Problem(
        [900.0] * 8,
        random.uniform(50, 150, 8) * 1e3,
        price_per_j=random.uniform(-1, 3, 8) * 1e-7,
        solar_w=random.uniform(0, 90, 8) * 1e3,
        cap_w=(60e3, 200e3)[seed % 2],
        export_price_per_j=1e-7,
        export_limit_w=30e3,
        demand_charge_per_w=1e-4,
        peak_so_far_w=40e3,
        battery=site.Battery(capacity_j=2e8, power_w=40e3, efficiency=0.85, initial_charge=0.25),
        reserve_j=1e8,
        terminal_price_per_j=1e-7,
        flexible=(site.FlexibleLoad(random.uniform(0, 2e7, 8), 1800.0, min_w=5e3),),
    )
    expected, result = site.solve(problem), site.build_model(problem).solve()
    assert [result.objective, result.bound] == pytest.approx([expected.objective] * 2, rel=1e-4)
    assert result.solution.excess_w.sum() == pytest.approx(expected.solution.excess_w.sum(), rel=1e-4)


def test_attribution_constraint_on_energy():
    formulation = attribution.build_model(build_attribution_problem())
    model = formulation.model
    for time_limit_s in (0, 60):
        assert formulation.solve(time_limit_s=time_limit_s).solution.processes.energy_j == pytest.approx([40, 120])
    model.gzip_energy = pyo.Constraint(expr=model.energy_j[0] <= 28)
    with pytest.raises(ImpossibleError, match="gzip_energy"):
        formulation.solve(time_limit_s=0)
    result = formulation.solve()
    assert result.solution.processes.energy_j == pytest.approx([28, 132])
    assert result.solution.process_w.toarray()[:, 0] == pytest.approx([0, 10, 10, 4, 4, 0, 0, 0])


def test_unchanged_attribution_model_matches_reduced_lp():
    random = np.random.default_rng(0)
    meter = attribution.Meter.from_readings(range(40), random.uniform(10, 50, 40))
    processes = attribution.Processes(list("abcd"), start_s=[90, 2, 9, 15], end_s=[95, 20, 31, 38])
    problem = attribution.Problem(meter, processes, static_w=5, lag_s=0)
    assert attribution.build_model(problem).solve().objective == pytest.approx(attribution.solve(problem).objective)


def test_result_prints_briefly_and_escapes_html():
    result = Result(np.zeros(10_000), 8.0, 6.0, "greedy", "<b>stopped</b>", 0, 0.25)
    assert repr(result) == (
        "Result(objective=8, bound=6, gap=25.00%, method='greedy', fallback='<b>stopped</b>', time_s=0.25, "
        "solution=<ndarray>)"
    )
    assert "&lt;b&gt;stopped" in result._repr_html_()
    assert "<b>" not in result._repr_html_()


THREAD_COUNT_SCRIPT = """
import highspy
from optim import caps, site

def run_own_model(thread_count):
    highs = highspy.Highs()
    highs.silent()
    highs.setOptionValue("threads", thread_count)
    highs.addVariable(1, 2, 1)
    highs.run()
    assert highs.getModelStatus() == highspy.HighsModelStatus.kOptimal

run_own_model(2)
print(caps.solve(caps.Problem([caps.Candidate([caps.Option(0, 1, 0), caps.Option(1, 2, 3)])], 3, 0, [0])).fallback)
run_own_model(3)
print(site.solve(site.Problem([3600.0], 100.0, 1e-7)).fallback)
run_own_model(2)
"""


def test_solves_are_independent_of_the_callers_thread_count():
    command, root = [sys.executable, "-c", THREAD_COUNT_SCRIPT], Path(caps.__file__).parents[2]
    assert subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout == "None\nNone\n"
