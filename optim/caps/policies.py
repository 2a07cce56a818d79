"""Replays a scenario under a built-in policy or a user policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pydantic import Field, field_validator

from joulery_values.display import format_record
from joulery_values.times import convert_duration, is_temporal
from optim.caps import baselines, dispatch
from optim.caps.backfill_tree import assign_leaves
from optim.caps.custom import Queue, advance_instant
from optim.caps.plan_setup import create_plan_state
from optim.caps.planner import Decision, optimize_decision
from simcore.batch.mean_power import apply_mean_power
from simcore.batch.scenario import Jobs, Scenario
from simcore.batch.sharing import SlotScenario, build_slot_scenario
from simcore.batch.simulation import Outcome, build_outcome, create_engine
from simcore.frozen import Frozen
from simcore.jit import allocate_record

if TYPE_CHECKING:
    import pandas as pd


Policy = str | Callable[[Queue], object]
Progress = Callable[[float], None]

# name -> (backfill mode, whether jobs run at their minimum-energy cap)
_BASELINES = {
    "fcfs": (baselines.NO_BACKFILL, False),
    "easy": (baselines.EASY_BACKFILL, False),
    "paper": (baselines.GREEDY_BACKFILL, True),
}
POLICIES = (*_BASELINES, "plan")

_INSTANTS_PER_CALL = 20_000  # Python reports progress and handles Ctrl-C between calls


class Tuning(Frozen):
    """The settings of the built-in policies.

    Attributes:
        energy_weight: For `plan`, the percentage of turnaround that 1% of energy is worth.
        solves: The maximum number of decisions that `plan` solves with its model.
        solve_time_limit: The time limit of each solve, in seconds or as a duration.
        backfill_depth: The maximum number of waiting jobs that `easy` and `paper` scan in one pass.
    """

    energy_weight: float = Field(default=0.4, ge=1e-3, le=1e3)
    solves: int = Field(default=10, ge=0, le=1 << 30)
    solve_time_limit: float = Field(default=2.0, gt=0, le=3600)
    backfill_depth: int = Field(default=10_000, ge=1, le=1 << 30)

    @field_validator("solve_time_limit", mode="before")
    @classmethod
    def _convert_time_limit(cls, value: Any) -> Any:
        return convert_duration(value, "solve_time_limit") if is_temporal(value) else value


@dataclass(frozen=True)
class Replay:
    """The result of `replay`.

    Attributes:
        outcome: The times and energy of each job, and the cluster's power.
        decisions: The decisions that `plan` solved with its model.
        recapped_count: The number of jobs that a baseline ran at another cap because of the power limit.
        truncated_pass_count: The number of backfill passes that stopped at `backfill_depth`.
        jobs: The jobs of the scenario.
    """

    outcome: Outcome
    decisions: Sequence[Decision] = ()
    recapped_count: int = 0
    truncated_pass_count: int = 0
    jobs: Jobs | None = None

    __repr__ = format_record

    def to_frame(self) -> pd.DataFrame:
        """Return `Outcome.to_frame`: one row for each job, with the pandas index and the dates that the jobs had."""
        return self.outcome.to_frame(self.jobs)


def replay(
    scenario: Scenario,
    policy: Policy = "plan",
    tuning: Tuning | None = None,
    seed: int = 0,
    progress: Progress = lambda fraction: None,
) -> Replay:
    """Simulate a scenario under a policy.

    Args:
        scenario: The node types, curves, jobs and power limit.
        policy: A name in `POLICIES`, or a function that is called with the `Queue` at every event time.
        tuning: The policy's settings. None selects the defaults.
        seed: The seed of the solver, and of `Queue.random`.
        progress: Called with the fraction of the jobs that have left the queue.

    Raises:
        ValueError: If `policy` is an unknown name.
    """
    if not callable(policy) and policy not in POLICIES:
        raise ValueError(f"unknown policy {policy!r}; use one of {', '.join(POLICIES)}, or a function")
    slots = build_slot_scenario(scenario)
    result = _replay_slots(scenario, slots, policy, tuning or Tuning(), seed, progress)
    return replace(
        result, outcome=apply_mean_power(scenario, slots.restore_outcome(result.outcome)), jobs=scenario.jobs
    )


def _replay_slots(
    scenario: Scenario, slots: SlotScenario, policy: Policy, tuning: Tuning, seed: int, progress: Progress
) -> Replay:
    memory = create_engine(slots.scenario)

    def report_progress() -> None:
        progress(float(memory[0]["arrived"] - memory[0]["waiting"]) / len(scenario.jobs))

    if callable(policy):
        queue = Queue(scenario, memory, slots.slots_per_node, seed)
        while advance_instant(memory):
            policy(queue)
            report_progress()
        return Replay(build_outcome(memory))
    if policy == "plan":
        return _replay_plan(slots.scenario, memory, tuning, seed, report_progress)
    state = allocate_record(baselines.BaselineState)
    state["backfill_mode"], state["minimizes_energy"] = _BASELINES[policy]
    state["backfill_depth"] = tuning.backfill_depth
    assign_leaves(state[0]["tree"], slots.scenario.jobs)
    while baselines.run_baseline(memory, state, _INSTANTS_PER_CALL):
        report_progress()
    recapped_count = int(state[0]["choices"]["recapped"][: len(scenario.jobs)].sum())
    return Replay(
        build_outcome(memory), recapped_count=recapped_count, truncated_pass_count=int(state[0]["truncated_pass_count"])
    )


def _replay_plan(
    scenario: Scenario, memory: Any, tuning: Tuning, seed: int, report_progress: Callable[[], None]
) -> Replay:
    """Run the `plan` policy, with its solves spaced evenly over the arrivals."""
    plan, job_count = create_plan_state(scenario, tuning.energy_weight), len(scenario.jobs)
    decisions: list[Decision] = []
    while True:
        solve_number = len(decisions) + 1
        plan["next_solve"] = (
            job_count * solve_number // (tuning.solves + 1) if solve_number <= tuning.solves else job_count + 1
        )
        status = dispatch.run_plan(memory, plan, _INSTANTS_PER_CALL)
        if status == dispatch.FINISHED:
            return Replay(build_outcome(memory), decisions)
        if status == dispatch.CONTENDED:
            decisions.append(optimize_decision(memory, plan, tuning.solve_time_limit, seed))
        report_progress()
