"""Compiled access to a paused `plan` policy, to build its decision problem and apply the solution."""

from typing import Annotated

from optim.caps import heuristic, holding
from optim.caps.dispatch import find_reserved_level, launch_job
from optim.caps.plan_state import PlanState
from simcore.batch.admission import (
    compute_allocated_w,
    compute_dynamic_w,
    compute_requirements,
    find_step_before,
    get_speed,
)
from simcore.batch.headroom import find_min_headroom_w
from simcore.batch.state import MAX_LEVELS, WAITING, Engine
from simcore.jit import NONE, jit_entry_point


class CapOption:
    """The record form of `problem.Option`, with the same field order."""

    level: int
    held_w: float
    gain_w: float


class JobOptions:
    """The options of one job. A waiting job's power assumes that all its nodes must boot."""

    count: int
    reservable_w: float
    options: Annotated[list[CapOption], MAX_LEVELS]


@jit_entry_point
def fill_job_options(memory: list[Engine], policy: list[PlanState], output: list[JobOptions], index: int) -> None:
    """Write the options of job `index` to `output[0]`. A waiting job that cannot start now has none."""
    engine, plan, job_options = memory[0], policy[0], output[0]
    job = engine.jobs[index]
    frontier, is_waiting = plan.frontiers[job.curve], job.phase == WAITING
    job_options.count, job_options.reservable_w = 0, engine.capacity_w - engine.reserved_w
    level = frontier.min_power_level if is_waiting else job.reserved_level
    if is_waiting:
        is_eligible = job.nodes <= engine.pools[job.pool].free and not plan.deferred.position[index]
        if not (
            is_eligible
            and holding.can_overtake(engine, plan, index)
            and find_reserved_level(engine, plan, job) == level
        ):
            return
        heuristic.compute_job_value(engine, plan, index)
        last_step = find_step_before(engine, engine.now_s + compute_requirements(engine, job, level, 0)[1])
        if last_step > engine.step:
            job_options.reservable_w = min(
                job_options.reservable_w, find_min_headroom_w(engine.headroom_tree, engine.step + 1, last_step)
            )
    while level != NONE:
        option = job_options.options[job_options.count]
        option.level = level
        option.held_w = (
            compute_requirements(engine, job, level, 0)[0] if is_waiting else compute_allocated_w(engine, job, level)
        )
        option.gain_w = plan.job_states[index].value_w * get_speed(engine, job, level) - compute_dynamic_w(
            engine, job, level
        )
        job_options.count += 1
        level = frontier.next_on_hull[level]


@jit_entry_point
def apply_decision(memory: list[Engine], policy: list[PlanState], index: int, level: int) -> None:
    """Move job `index` to `level`, starting it first if it is waiting."""
    engine, plan = memory[0], policy[0]
    job = engine.jobs[index]
    if job.phase == WAITING:
        launch_job(engine, plan, index, plan.frontiers[job.curve].min_power_level)
    heuristic.move_to_level(engine, plan, index, level)
