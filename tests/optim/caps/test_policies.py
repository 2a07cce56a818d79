"""The engine and the policies, against hand calculation, a naive EASY, queueing theory and brute force."""

import itertools
import math

import numpy as np
import pytest

from optim.caps import POLICIES, Jobs, Levels, NodeType, Scenario, Tuning, Window, compute_shed_curve, replay
from optim.caps.checker import check
from optim.caps.model import solve_model
from optim.caps.problem import Candidate, Option, Problem
from optim.result import ViolationError
from simcore.steps import StepPower, merge_step_times

FLAT = Levels.create_uncapped(100.0)
CURVE = Levels([100, 150, 200], [100, 150, 200], [2.0, 1.25, 1.0])  # energy: 200, 187.5, 200
NO_MODEL = Tuning(solves=0)
SPEED_FIRST = Tuning(solves=0, energy_weight=1e-3)


def run_policy(policy, jobs, nodes=4, idle_w=0.0, curves=(FLAT,), limit=None, tuning=NO_MODEL, **sleep):
    scenario = Scenario([NodeType(nodes, idle_w, **sleep)], curves, jobs, limit or StepPower.constant())
    return replay(scenario, policy, tuning).outcome


def start_jobs_greedily(queue):
    for job in queue.waiting:
        queue.start(job, job.curve.cap_w[job.number % len(job.curve.cap_w)])
    for job in queue.running:
        queue.set_cap(job, math.inf)


def generate_scenario(seed, sleep):
    """Return a scenario with two node types, non-monotonic curves, and a limit from the floor to above peak demand."""
    rng = np.random.default_rng(seed)
    sleep_options = {"sleep_w": 3, "sleep_after_s": rng.choice([0, 40]), "boot_s": rng.choice([0, 25]), "boot_w": 130}
    node_types = [NodeType(8, 30.3, **(sleep_options if sleep else {})), NodeType(3, 20.1, name="small")]
    curves = [Levels([1, 2, 3, 4], rng.uniform(35, 200, 4), rng.uniform(1, 3, 4)) for _ in range(2)] + [CURVE]
    runtime_s = rng.uniform(1, 200, 60)
    jobs = Jobs(
        np.sort(rng.integers(0, 1500, 60)),
        runtime_s,
        runtime_s * rng.choice([1, 1.5, 6], 60),
        rng.integers(1, 6, 60),
        rng.random(60) < 0.3,
        rng.integers(3, size=60),
        rng.uniform(0.8, 1.2, 60),
    )
    times_s = np.r_[0, np.sort(rng.choice(np.arange(1, 4000), 20, replace=False))]
    floor_w = sum(node_type.count * node_type.base_w for node_type in node_types)
    return Scenario(node_types, curves, jobs, StepPower(times_s, floor_w + rng.choice([0, 300, 700, 2500], 21) + 1e-6))


@pytest.mark.parametrize("sleep", [False, True])
@pytest.mark.parametrize("policy", [*POLICIES, start_jobs_greedily])
def test_policy_respects_power_limit_and_node_count(policy, sleep):
    for seed in range(8 if callable(policy) else 40):
        scenario = generate_scenario(seed, sleep)
        outcome = replay(scenario, policy, Tuning(solves=4 if seed < 4 else 0)).outcome
        times_s, jobs = merge_step_times([scenario.limit, outcome.power]), scenario.jobs
        assert (outcome.power.sample_watts(times_s) <= scenario.limit.sample_watts(times_s)).all()
        assert (outcome.wait_s >= 0).all()
        assert callable(policy) or (outcome.ran ^ outcome.refused).all()
        busy_node_s = np.nan_to_num(outcome.end_s - outcome.start_s) * jobs.nodes
        idle_j = 0.0
        for pool, node_type in enumerate(scenario.node_types):
            running = (outcome.start_s <= times_s[:, None]) & (times_s[:, None] < outcome.end_s) & (jobs.pool == pool)
            assert (running @ jobs.nodes <= node_type.count).all()
            idle_j += node_type.idle_w * (node_type.count * outcome.makespan_s - busy_node_s[jobs.pool == pool].sum())
        if not sleep:
            assert outcome.energy_j == pytest.approx(np.nansum(outcome.job_energy_j) + idle_j)
        slowdowns = [
            np.divide(scenario.curves[curve].runtime_s, scenario.curves[curve].runtime_s[-1]) for curve in jobs.curve
        ]
        for job in np.flatnonzero(outcome.ran):
            slowdown = (outcome.end_s[job] - outcome.start_s[job]) / jobs.runtime_s[job]
            assert slowdowns[job].min() - 1e-9 <= slowdown <= slowdowns[job].max() + 1e-9


def simulate_naive_easy(jobs, nodes, limit, node_w):
    """Return EASY's start times by testing every event time, with the head's reservation as an extra allocation."""
    starts = {}

    def can_start(job, start_s, allocations):
        allocations = [*allocations, (job, start_s)]
        times = {start_s, *limit.times_s, *(start for _, start in allocations)}
        for time in (time for time in times if start_s <= time < start_s + jobs.limit_s[job]):
            busy = [other for other, start in allocations if start <= time < start + jobs.limit_s[other]]
            if jobs.nodes[busy].sum() > nodes or jobs.nodes[busy] @ node_w[busy] > limit.sample_watts(time):
                return False
        return True

    now = 0.0
    while len(starts) < len(jobs):
        allocations, reserved = (
            [(job, start_s) for job, start_s in starts.items() if start_s + jobs.runtime_s[job] > now],
            False,
        )
        for job in (job for job in range(len(jobs)) if jobs.submit_s[job] <= now and job not in starts):
            if can_start(job, now, allocations):
                starts[job] = now
                allocations.append((job, now))
            elif not reserved:
                later = sorted({*limit.times_s, *(start_s + jobs.limit_s[other] for other, start_s in allocations)})
                allocations.append(
                    (job, next(start_s for start_s in later if start_s > now and can_start(job, start_s, allocations)))
                )
                reserved = True
        ends = [start_s + jobs.runtime_s[job] for job, start_s in starts.items()]
        now = min(time for time in [*jobs.submit_s, *limit.times_s, *ends, math.inf] if time > now)
    return [starts[job] for job in range(len(jobs))]


@pytest.mark.parametrize("seed", range(25))
def test_easy_matches_naive_oracle_under_varying_limit(seed):
    rng = np.random.default_rng(seed)
    runtime_s, curve = rng.integers(1, 60, 25), rng.integers(2, size=25)
    limit_s = runtime_s + rng.integers(1, 80, 25)
    jobs = Jobs(np.sort(rng.integers(0, 300, 25)), runtime_s, limit_s, rng.integers(1, 7, 25), curve=curve)
    limit = StepPower(np.arange(9) * 70, [*rng.choice([200, 500, 900], 8), 900])
    outcome = run_policy("easy", jobs, 8, curves=[Levels.create_uncapped(50), Levels.create_uncapped(150)], limit=limit)
    assert outcome.start_s.tolist() == simulate_naive_easy(jobs, 8, limit, np.array([50, 150])[curve])


def test_easy_matches_naive_oracle_on_queue_long_enough_for_tree_search():
    rng = np.random.default_rng(0)
    runtime_s, curve = rng.integers(1, 60, 110), rng.integers(2, size=110)
    limit_s = runtime_s + rng.integers(1, 80, 110)
    jobs = Jobs(np.sort(rng.integers(0, 150, 110)), runtime_s, limit_s, rng.integers(1, 7, 110), curve=curve)
    limit = StepPower(np.arange(9) * 70, [*rng.choice([200, 500, 900], 8), 900])
    outcome = run_policy("easy", jobs, 8, curves=[Levels.create_uncapped(50), Levels.create_uncapped(150)], limit=limit)
    assert (outcome.start_s > 300).sum() > 64
    assert outcome.start_s.tolist() == simulate_naive_easy(jobs, 8, limit, np.array([50, 150])[curve])


@pytest.mark.parametrize(("backfill_depth", "start_s"), [(99, 110), (100, 0)])
def test_backfill_depth_bounds_tree_search(backfill_depth, start_s):
    """Only the last job fits beside the first, and it is the 100th behind the queue head."""
    jobs = Jobs(np.zeros(102), [110] + [10] * 101, [111] + [11] * 101, [2] + [3] * 100 + [1])
    outcome = run_policy("paper", jobs, tuning=Tuning(backfill_depth=backfill_depth))
    assert outcome.start_s[-1] == start_s


def test_backfill_mode_determines_start_order():
    jobs = Jobs([0, 1, 2, 3], [100, 10, 500, 50], [101, 11, 501, 51], [2, 4, 1, 1])
    starts = {policy: run_policy(policy, jobs).start_s.tolist() for policy in ("fcfs", "easy", "paper")}
    assert starts == {"fcfs": [0, 100, 110, 110], "easy": [0, 100, 110, 3], "paper": [0, 502, 2, 3]}


@pytest.mark.parametrize("policy", POLICIES)
def test_single_node_wait_matches_md1_queue(policy):
    submit_s = np.random.default_rng(1).exponential(20, 60_000).cumsum()
    assert run_policy(policy, Jobs(submit_s, 10, 20, 1), nodes=1).wait_s.mean() == pytest.approx(5, rel=0.04)


def test_paper_uses_min_energy_cap_and_counts_all_nodes():
    outcome = run_policy("paper", Jobs([0, 0], 100, 200, 2), idle_w=10, curves=[CURVE], limit=StepPower.constant(599))
    assert outcome.start_s.tolist() == [0, 125]
    assert outcome.cap_w.tolist() == [150, 150]
    assert outcome.energy_j == (2 * 150 + 2 * 10) * 250


def test_plan_throttles_through_limit_decrease_while_easy_waits():
    jobs, limit = Jobs([0], 100, 100, 1), StepPower([0, 50, 90], [200, 100, 200])
    planned = run_policy("plan", jobs, curves=[CURVE], limit=limit, tuning=SPEED_FIRST)
    assert (planned.start_s[0], planned.end_s[0]) == (0, 120)
    assert planned.power.watts.tolist() == [200, 100, 200, 0]
    assert run_policy("easy", jobs, curves=[CURVE], limit=limit).start_s[0] == 90


def test_plan_lowers_running_cap_to_start_waiting_job():
    outcome = run_policy(
        "plan", Jobs([0, 10], 100, 200, 1), curves=[CURVE], limit=StepPower.constant(300), tuning=SPEED_FIRST
    )
    assert outcome.start_s.tolist() == [0, 10]
    assert outcome.end_s[0] == pytest.approx(10 + 90 * 1.25)


def test_plan_reserves_faster_cap_to_end_before_zero_limit():
    outcome = run_policy("plan", Jobs([0], 90, 100, 1), curves=[CURVE], limit=StepPower([0, 110, 900], [200, 0, 200]))
    assert (outcome.start_s[0], outcome.end_s[0]) == (0, 90)


def test_plan_starts_short_job_before_older_long_job():
    outcome = run_policy("plan", Jobs([0, 1, 90], [100, 100, 10], [101, 101, 11], 1), nodes=1)
    assert outcome.start_s.tolist() == [0, 110, 100]


@pytest.mark.parametrize(("energy_weight", "saving"), [(0.4, 0.12), (0.5, 0.15)])
def test_plan_spends_energy_saved_beyond_target_on_speed(energy_weight, saving):
    """The target is 0.3 x `energy_weight`. The lowest queue price would save more, and the highest less."""
    curve = Levels(np.linspace(100, 200, 11), np.linspace(100, 200, 11), 1 + 0.1 * np.linspace(1, 0, 11) ** 2)
    jobs = Jobs(np.random.default_rng(0).exponential(100, 3000).cumsum(), 100, 120, 1)
    outcome = run_policy("plan", jobs, 2, curves=[curve], tuning=Tuning(solves=0, energy_weight=energy_weight))
    assert saving <= 1 - outcome.job_energy_j.sum() / (3000 * 100 * 200) <= saving + 0.02


def test_plan_prevents_starvation_of_wide_job():
    submit_s, nodes = np.arange(3000) * 30.0, np.where(np.arange(3000) == 10, 4, 1)
    waits = {policy: run_policy(policy, Jobs(submit_s, 100, 120, nodes)).wait_s[10] for policy in ("plan", "paper")}
    # Each small job would delay it by 30 s to save itself 170 s, so they overtake until its weight is 6: 6 x 400 s.
    assert waits["plan"] < 3000 < 80_000 < waits["paper"]


@pytest.mark.parametrize("policy", POLICIES)
def test_start_times_are_independent_of_unfinished_runtimes(policy):
    rng = np.random.default_rng(3)
    submit_s, runtime_s, nodes = np.arange(80) * 20, rng.uniform(10, 300, 80), rng.integers(1, 5, 80)
    limit = StepPower([0, 700, 1200], [700, 450, 700])
    before = run_policy(policy, Jobs(submit_s, runtime_s, 1000, nodes), curves=[CURVE], limit=limit)
    cut_s = np.median(before.end_s)
    longer = Jobs(submit_s, np.where(before.end_s > cut_s, 999, runtime_s), 1000, nodes)
    after = run_policy(policy, longer, curves=[CURVE], limit=limit)
    assert np.minimum(before.start_s, cut_s).tolist() == np.minimum(after.start_s, cut_s).tolist()


@pytest.mark.parametrize("policy", [*POLICIES, start_jobs_greedily])
def test_infeasible_job_does_not_block_queue(policy):
    outcome = run_policy(policy, Jobs([0, 1, 2], 10, 20, [5, 4, 1]), limit=StepPower.constant(350))
    assert outcome.refused.tolist() == [True, True, False]
    assert outcome.start_s[2] == 2


@pytest.mark.parametrize("policy", POLICIES)
def test_job_that_becomes_infeasible_does_not_block_queue(policy):
    outcome = run_policy(policy, Jobs([0, 1, 2], 90, 95, [4, 4, 1]), limit=StepPower([0, 100], [400, 100]))
    assert outcome.refused.tolist() == [False, True, False]
    assert outcome.start_s[2] == 90


def test_plan_defers_job_delayed_by_limit_without_blocking_queue():
    jobs = Jobs(np.arange(21), 10, 20, 1, curve=[0] * 20 + [1])
    outcome = run_policy(
        "plan", jobs, 30, curves=[FLAT, Levels.create_uncapped(40)], limit=StepPower([0, 5e5], [50, 2000])
    )
    assert outcome.start_s.tolist() == [5e5] * 20 + [20]


def test_sleep_and_boot_match_hand_calculation():
    sleep = {"sleep_w": 2, "sleep_after_s": 50, "boot_s": 30, "boot_w": 60}
    outcome = run_policy("fcfs", Jobs([0, 120], 100, 200, [1, 2]), nodes=2, idle_w=20, **sleep)
    assert outcome.start_s.tolist() == [0, 150]
    assert outcome.power.times_s.tolist() == [0, 50, 100, 120, 150, 250]
    assert outcome.power.watts.tolist() == [120, 102, 22, 80, 200, 0]


def test_idle_nodes_sleep_early_to_meet_limit():
    outcome = run_policy("easy", Jobs([0], 10, 20, 1), idle_w=20, limit=StepPower.constant(125), sleep_after_s=1e6)
    assert outcome.power.watts.tolist() == [120, 0]


def test_user_cap_is_bounded_by_reserved_level_and_limit():
    return_values = []

    def apply_policy(queue):
        for job in queue.waiting:
            return_values.extend([queue.start(job), queue.start(job, 160), queue.start(job, 160)])
            return_values.extend([queue.set_cap(job, 100), queue.set_cap(job, 200)])

    outcome = run_policy(apply_policy, Jobs([0], 100, 100, 1), curves=[CURVE], limit=StepPower([0, 60], [200, 150]))
    assert return_values == [False, True, False, False, True]
    assert outcome.end_s[0] == 60 + 40 * 1.25


def test_shed_curve_matches_hand_calculation():
    """Two 100 W jobs arrive at the window's start. Any reduction delays one, and more than half delays both."""
    scenario = Scenario([NodeType(2, 0.0)], [FLAT], Jobs([0, 0], 100, 150, 1))
    points = compute_shed_curve(scenario, Window(0, 100), "easy")
    assert [point.shed_w for point in points] == pytest.approx([0, 20, 40, 60, 90, 120, 160])
    assert [point.added_wait_s for point in points] == [0, 50, 50, 50, 50, 100, 100]


def test_shed_curve_ignores_window_after_makespan():
    scenario = Scenario([NodeType(2, 50.0)], [FLAT], Jobs([0, 0], 100, 150, 1))
    assert compute_shed_curve(scenario, Window(50, 1000), "easy")[0].limit_w == 200


@pytest.mark.parametrize("seed", range(6))
def test_model_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    options = [
        [Option(level, *np.cumsum(rng.uniform(1, 9, (level + 1, 2)), 0)[-1]) for level in range(3)] for _ in range(5)
    ]
    candidates = [Candidate(job_options) for job_options in options[:2]] + [
        Candidate(job_options, True, 0, 2, job_options[0].held_w) for job_options in options[2:]
    ]
    problem = Problem(candidates, 35.0, 11.0, [4])
    losses = []
    for choices in itertools.product(
        *([0, 1, 2, None] if candidate.waiting else [0, 1, 2] for candidate in candidates)
    ):
        try:
            losses.append(check(problem, choices))
        except ViolationError:
            continue
    output = solve_model(problem, problem.current_choices, 10, seed)
    assert check(problem, output.solution) == pytest.approx(min(losses), rel=1e-3)


@pytest.mark.parametrize(
    ("choices", "message"), [((None, None), "no cap"), ((1, None), "hold"), ((0, 0), "reserve"), ((0, None), "nodes")]
)
def test_checker_rejects_invalid_choices(choices, message):
    options = [Option(0, 1, 1), Option(1, 9, 2)]
    with pytest.raises(ViolationError, match=message):
        check(Problem([Candidate(options), Candidate(options, True, 0, 1, 3.0)], 5, 2, [-1]), choices)


def test_solver_failure_falls_back_to_heuristic(monkeypatch):
    scenario = generate_scenario(0, False)
    monkeypatch.setattr("optim.caps.model.solve_model", lambda *_: 1 / 0)
    result = replay(scenario)
    assert {decision.result.method for decision in result.decisions} == {"greedy"}
    assert "ZeroDivisionError" in result.decisions[0].result.fallback
    np.testing.assert_array_equal(result.outcome.end_s, replay(scenario, tuning=NO_MODEL).outcome.end_s)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Jobs([5, 1], 1, 2, 1), "never fall"),
        (lambda: Jobs([0], math.nan, 2, 1), "above zero"),
        (lambda: Scenario([NodeType(1, 0)], [FLAT], Jobs([0], 1, 2, 1, curve=1)), "not there"),
        (lambda: Scenario([NodeType(2, 50)], [FLAT], Jobs([0], 1, 2, 1), StepPower.constant(99)), "below the 100 W"),
    ],
)
def test_invalid_scenario_is_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()
