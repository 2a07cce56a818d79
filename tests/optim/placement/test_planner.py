from dataclasses import replace
from itertools import product

import networkx as nx
import numpy as np
import pyomo.environ as pyo
import pytest
from model_files import solve_model_file
from scipy.optimize import linprog
from service_systems import JOBS, SERVER, build_system

from optim import solver
from optim.placement.checker import check
from optim.placement.heuristic import generate_placements
from optim.placement.model import PlacementModel
from optim.placement.planner import Planner, build_model
from optim.placement.problem import Problem, Resources
from optim.result import ImpossibleError, SolverOutput, ViolationError
from simcore.jobs import Job
from simcore.topology import build_fat_tree, build_leaf_spine

COLOCATED_JOB = JOBS["web-service"].model_copy(update={"spread": False})
LOW_POWER_SERVER = SERVER.model_copy(update={"cores": 4, "idle_w": 120.0, "peak_w": 150.0})


def make_small_problem(seed):
    """Build three racks of two servers under two spines, with the two roles pinned to different sets."""
    rng = np.random.default_rng(seed)
    graph = build_leaf_spine(3, 2, 2)
    nx.set_node_attributes(graph, dict.fromkeys(["server0", "server1"], "low-power"), "type")
    pins = [{"application": [0, 1, 2, 3], "database": [4, 5]}, {"application": [0, 1, 4, 5], "database": [2, 3, 4, 5]}]
    resources = Resources(
        build_system(COLOCATED_JOB, graph, pins[seed % 2], {"server": SERVER, "low-power": LOW_POWER_SERVER})
    )
    return Problem(resources, (rng.uniform(1, 19),), rng.choice([5.0, 60.0]))


def solve_by_brute_force(problem, is_allowed=lambda servers: True):
    """Enumerate the sets of awake servers and switches by ascending cost, and route jobs with a linear program."""
    site, rate = problem.resources, problem.jobs_per_s[0]
    group_count, link_count, size_bytes = len(site.group_size), len(site.link_limit), site.commodities[0].size_bytes
    balance = np.zeros((len(site.chassis_w), 2 * group_count + link_count))
    balance[site.rack, np.arange(group_count)], balance[site.rack, group_count + np.arange(group_count)] = 1, -1
    link_columns = 2 * group_count + np.arange(link_count)
    balance[site.link_tail, link_columns], balance[site.link_head, link_columns] = -1, 1
    demand = np.r_[np.ones(group_count), np.zeros(group_count + link_count)]
    limits = np.vstack(
        [np.c_[np.diag(usage[0]), np.diag(usage[1]), np.zeros((group_count, link_count))] for usage in site.usage]
    )
    choices = []
    for servers, cards in product(product(*map(range, site.group_size + 1)), product([0, 1], repeat=len(site.card_w))):
        servers, cards = np.array(servers), np.array(cards)
        if (cards[site.card] >= (servers > 0)).all() and is_allowed(servers):
            watts = site.server_w @ servers + (site.card_w + site.chassis_w) @ cards
            wake_j = site.server_wake_j @ servers + site.card_wake_j @ cards
            if not cards[3]:  # the first spine is on every path to the core, so it is at least in LPS3
                watts, wake_j = watts + 211.5 - 45 + 56.25 - 7, wake_j + site.card_wake_j[3]
            choices.append((watts * problem.period_s + wake_j, servers, cards))
    best_j = np.inf
    for fixed_j, servers, cards in sorted(choices, key=lambda choice: choice[0]):
        if fixed_j < best_j:
            upper_bounds = np.r_[
                site.allowed.ravel() * rate, cards[site.link_cards].min(axis=1) * site.link_limit / size_bytes
            ]
            routing = linprog(
                np.r_[site.job_j.ravel(), site.byte_j * size_bytes] * problem.period_s,
                limits,
                np.tile(servers, 3),
                np.vstack([balance, demand]),
                np.r_[np.zeros(len(balance)), rate],
                np.c_[0 * upper_bounds, upper_bounds],
            )
            best_j = min(best_j, fixed_j + routing.fun) if routing.success else best_j
    return best_j


@pytest.mark.parametrize("seed", range(8))
def test_milp_matches_brute_force(seed):
    problem = make_small_problem(seed)
    cold_start = PlacementModel(problem.resources).solve(problem, None, 30, 0.0, 0)
    assert check(problem, cold_start.solution) == pytest.approx(solve_by_brute_force(problem))
    result = Planner(problem.resources, 30, gap=0.0).solve(problem)
    assert (result.objective, result.bound) == pytest.approx((cold_start.bound, cold_start.bound))
    assert (result.method, result.fallback) == ("milp", None)


@pytest.mark.parametrize("seed", [2, 3])
def test_open_model_with_rack_limit_matches_brute_force(seed, tmp_path):
    problem = make_small_problem(seed)
    formulation = build_model(problem)
    model, unconstrained = formulation.model, formulation.solve(relative_gap=0)
    assert unconstrained.objective == pytest.approx(solve_by_brute_force(problem))
    assert formulation.solve(time_limit_s=0).method == "cns"
    model.rack_limit = pyo.Constraint(expr=model.rack_servers["leaf0"] + model.rack_servers["leaf1"] >= 3)
    with pytest.raises(ImpossibleError, match="violates the constraint rack_limit"):
        formulation.solve(time_limit_s=0)
    expected_j = solve_by_brute_force(problem, lambda servers: servers[:2].sum() >= 3)
    assert formulation.solve(relative_gap=0).objective == pytest.approx(expected_j)
    assert expected_j > unconstrained.objective * 1.01
    for name in ("placement.lp", "placement.mps"):
        formulation.write(tmp_path / name)
        assert solve_model_file(tmp_path / name) == pytest.approx(expected_j)


@pytest.mark.parametrize(
    ("jobs_per_s", "period_s", "argument"),
    [((1, 2), 60, "jobs_per_s"), ((-1,), 60, "jobs_per_s"), ((np.nan,), 60, "jobs_per_s"), ((1,), 0, "period_s")],
)
def test_problem_rejects_invalid_argument(jobs_per_s, period_s, argument):
    with pytest.raises(ValueError, match=f"{argument} must"):
        Problem(Resources(build_system()), jobs_per_s, period_s)


def test_open_model_moves_servers_away_from_disabled_switch():
    resources = Resources(build_system())
    formulation = build_model(Problem(resources, (1.0,), 60.0))
    baseline = formulation.solve(time_limit_s=0)
    rack = resources.cluster.switches[resources.rack[baseline.solution.servers.argmax()]]
    formulation.model.chassis[rack].fix(0)
    result = formulation.solve()
    assert result.solution.servers[baseline.solution.servers.argmax()] == 0
    assert result.objective == pytest.approx(baseline.objective)  # the racks are symmetric


def test_spread_job_at_low_load_uses_two_servers_and_one_path_to_core():
    resources = Resources(build_system())
    result = Planner(resources).solve(Problem(resources, (1.0,), 60.0))
    assert (result.solution.servers.max(), result.solution.servers.sum(), result.solution.cards.sum()) == (2, 2, 3)
    # The edge card is active, and the aggregation and core cards are in LPS3. All three wake for 1 s at active power.
    switch_w = 3 * (211.5 - 45 - 7) + 170 + 310 - 22 * 1.2027 + 56.25 + 67.5
    wake_j = 2 * 308 + 3 * (211.5 - 45 - 7) + 170 + 310 + 212.5 + 387.5 + 255 + 465 - 24 * (1.2027 + 1.5033 + 1.804)
    assert result.objective == pytest.approx(60 * (2 * (308 - 51) + switch_w + (385 - 308) / 20) + wake_j)


@pytest.mark.parametrize("time_limit_s", [0, 5])
def test_job_without_transfers_keeps_path_to_core_awake(time_limit_s):
    resources = Resources(build_system(Job(roles={"web": {"run_s": 1}}), pins={"web": [6, 7]}))
    problem, cluster = Problem(resources, (1.0,), 60.0), resources.cluster
    placement = Planner(resources, time_limit_s).solve(problem).solution
    assert [cluster.switches[switch] for switch in cluster.card_switch[placement.cards]] == ["edge3", "agg2", "core0"]
    with pytest.raises(ViolationError, match="path to the core is asleep"):
        check(problem, replace(placement, cards=placement.cards & (np.arange(20) < 16)))


@pytest.mark.parametrize("time_limit_s", [0, 5])
def test_three_role_clique_uses_three_servers(time_limit_s):
    roles = {"a": {}, "b": {"a": 10}, "c": {"a": 10, "b": 10}}
    resources = Resources(
        build_system(Job(roles={name: {"run_s": 1, "input_bytes": input_bytes} for name, input_bytes in roles.items()}))
    )
    assert Planner(resources, time_limit_s).solve(Problem(resources, (0.1,), 60.0)).solution.servers.sum() == 3


def test_gap_is_below_one_percent_on_1024_servers():
    resources = Resources(build_system(graph=build_fat_tree(16)))
    result = Planner(resources, time_limit_s=120).solve(Problem(resources, (500.0,), 60.0))
    assert result.gap < 0.01
    assert result.solution.servers.sum() >= 500 * 0.08  # each job occupies a cable for 80 ms


@pytest.mark.parametrize("seed", range(12))
def test_heuristic_placements_pass_checker(seed):
    rng = np.random.default_rng(seed)
    pins = {role: sorted(rng.choice(16, 9, replace=False)) for role in ("database", "indexer") if rng.random() < 0.6}
    resources = Resources(build_system(["web-service", "web-search"], pins=pins))
    problem = Problem(resources, tuple(rng.uniform(0, 15, 2)), 60.0)
    objectives = [check(problem, placement) for placement in generate_placements(problem)]
    assert min(objectives) >= Planner(resources, 0.3).solve(problem).objective > 0


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda placement: replace(placement, servers=np.minimum(placement.servers, 1)), "overloads"),
        (lambda placement: replace(placement, jobs_per_s=placement.jobs_per_s / 2), "differs from its demand"),
        (lambda placement: replace(placement, jobs_per_s=placement.jobs_per_s[::-1]), "not pinned to"),
        (lambda placement: replace(placement, cards=placement.cards & (np.arange(20) < 8)), "overloaded or asleep"),
        (lambda placement: replace(placement, cards=placement.cards & (np.arange(20) >= 8)), "its line card is asleep"),
        (lambda placement: replace(placement, routed_per_s=placement.routed_per_s * 0), "violates flow conservation"),
    ],
)
def test_checker_rejects_constraint_violations(corrupt, message):
    resources = Resources(build_system(pins={"application": [0, 1], "database": [14, 15]}))
    problem = Problem(resources, (18.0,), 60.0)
    with pytest.raises(ViolationError, match=message):
        check(problem, corrupt(next(generate_placements(problem))))


def raise_solver_error(*_):
    raise OSError("no licence")


def make_invalid_output(self, problem, start, *_):
    return SolverOutput(replace(start, servers=start.servers * 0), 0.0)


@pytest.mark.parametrize(
    ("patch", "time_limit_s", "reason"),
    [
        (None, 0, "given no time"),
        ((solver.Solver, "solve", raise_solver_error), 5, "the solver failed: OSError: no licence"),
        ((PlacementModel, "solve", make_invalid_output), 5, "failed the check"),
        ((solver, "MAX_VARIABLES", 10), 5, "over the limit of 10"),
    ],
)
def test_fallback_is_validated_and_reports_reason(monkeypatch, patch, time_limit_s, reason):
    if patch:
        monkeypatch.setattr(*patch)
    problem = make_small_problem(0)
    result = Planner(problem.resources, time_limit_s).solve(problem)
    assert (result.method, result.bound, result.objective) == ("cns", None, check(problem, result.solution))
    assert reason in result.fallback


def test_excess_demand_reports_bottleneck_and_uses_full_capacity():
    resources = Resources(build_system())
    with pytest.raises(ImpossibleError, match="runs out of server links"):
        Planner(resources).solve(Problem(resources, (400.0,), 60.0))
    base_period, peak_period = Planner(resources, 0).plan_periods(np.array([[5.0, 5.0, 5.0, 400.0]]), 60.0, 2)
    assert (base_period.shortfall, peak_period.result.solution.servers.sum()) == (None, 16)
    assert "asks for 400" in peak_period.shortfall


def test_period_provisions_for_demand_within_wake_latency():
    first, _ = Planner(Resources(build_system()), 0).plan_periods(np.array([[5.0] * 10 + [40.0] * 10]), 1.0, 10)
    assert first.demand_per_s == (40.0,)
