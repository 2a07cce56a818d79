"""A greedy solution of the knapsack in `problem.py`, updated incrementally as jobs start and end and the limit steps.

Running jobs are in two heaps, keyed by the gain per watt of a step up and the loss per watt of a step down. An update
takes a few heap operations, regardless of the number of running jobs.
"""

from optim.caps.plan_state import MAX_BLOCKED, PlanState
from simcore.batch.admission import compute_allocated_w, compute_dynamic_w, get_speed
from simcore.batch.engine import set_job_level
from simcore.batch.state import POWER_QUANTUM_W, Engine, Job
from simcore.events import cancel_event, peek_time_s, pop_event, schedule_event
from simcore.jit import INFINITE_TIME, NONE, jit_kernel


@jit_kernel
def compute_job_value(engine: Engine, plan: PlanState, index: int) -> None:
    """Set a job's `value_w`: the minimum over its levels of the time and energy cost of one second of work."""
    job, job_state = engine.jobs[index], plan.job_states[index]
    frontier = plan.frontiers[job.curve]
    time_w = plan.time_price_w + job.nodes * plan.queue_price_w
    level, job_state.value_w = frontier.min_power_level, INFINITE_TIME
    while level != NONE:
        job_state.value_w = min(
            job_state.value_w, (time_w + compute_dynamic_w(engine, job, level)) / get_speed(engine, job, level)
        )
        level = frontier.next_on_hull[level]


@jit_kernel
def should_start_job(engine: Engine, plan: PlanState, index: int) -> bool:
    """Return whether a waiting job fits in the headroom, or gains more per watt than the job that would step down."""
    job = engine.jobs[index]
    level = plan.frontiers[job.curve].min_energy_level
    watts = compute_dynamic_w(engine, job, level)
    if engine.load_w + watts <= engine.capacity_w or plan.step_downs.size == 0:
        return True
    compute_job_value(engine, plan, index)
    return plan.job_states[index].value_w * get_speed(engine, job, level) >= peek_time_s(plan.step_downs) * watts


@jit_kernel
def assign_initial_level(engine: Engine, plan: PlanState, index: int) -> None:
    """Raise a newly started job's level while its marginal gain exceeds that of the other jobs."""
    job = engine.jobs[index]
    compute_job_value(engine, plan, index)
    next_on_hull, price = (
        plan.frontiers[job.curve].next_on_hull,
        max(1.0, min(-peek_time_s(plan.step_ups), peek_time_s(plan.step_downs))),
    )
    level = job.level
    while (
        next_on_hull[level] != NONE and _compute_marginal_gain(engine, plan, index, level, next_on_hull[level]) > price
    ):
        level = next_on_hull[level]
    move_to_level(engine, plan, index, level)


@jit_kernel
def lower_levels(engine: Engine, plan: PlanState) -> None:
    """Step jobs down until the limit holds and every step is worth its energy."""
    while plan.step_downs.size and (engine.load_w > engine.capacity_w or peek_time_s(plan.step_downs) < 1):
        index = pop_event(plan.step_downs)
        move_to_level(engine, plan, index, _find_previous_level(engine, plan, engine.jobs[index]))


@jit_kernel
def balance_levels(engine: Engine, plan: PlanState) -> None:
    """Step jobs down as `lower_levels` does, then allocate the headroom."""
    lower_levels(engine, plan)
    blocked_count = 0
    while blocked_count < MAX_BLOCKED and -peek_time_s(plan.step_ups) > 1:
        index = pop_event(plan.step_ups)
        job = engine.jobs[index]
        level = plan.frontiers[job.curve].next_on_hull[job.level]
        if (
            engine.load_w + compute_allocated_w(engine, job, level) - compute_allocated_w(engine, job, job.level)
            <= engine.capacity_w
        ):
            move_to_level(engine, plan, index, level)
        else:
            plan.blocked[blocked_count] = index
            blocked_count += 1
    for position in range(blocked_count):
        _push_step_up(engine, plan, plan.blocked[position])


@jit_kernel
def move_to_level(engine: Engine, plan: PlanState, index: int, level: int) -> None:
    """Set a running job's level, and update its keys in both heaps."""
    job = engine.jobs[index]
    if level != job.level:
        set_job_level(engine, index, level)
    remove_from_heaps(plan, index)
    _push_step_up(engine, plan, index)
    if level != job.reserved_level:
        schedule_event(
            plan.step_downs,
            index,
            _compute_marginal_gain(engine, plan, index, _find_previous_level(engine, plan, job), level),
        )


@jit_kernel
def remove_from_heaps(plan: PlanState, index: int) -> None:
    """Remove a job from the step-up and step-down heaps."""
    cancel_event(plan.step_ups, index)
    cancel_event(plan.step_downs, index)


@jit_kernel
def _push_step_up(engine: Engine, plan: PlanState, index: int) -> None:
    job = engine.jobs[index]
    level = plan.frontiers[job.curve].next_on_hull[job.level]
    if level != NONE:
        schedule_event(plan.step_ups, index, -_compute_marginal_gain(engine, plan, index, job.level, level))


@jit_kernel
def _compute_marginal_gain(engine: Engine, plan: PlanState, index: int, low_level: int, high_level: int) -> float:
    """Return the value gained per watt between two levels. Above 1, the step is worth its energy."""
    job = engine.jobs[index]
    watts = max(compute_dynamic_w(engine, job, high_level) - compute_dynamic_w(engine, job, low_level), POWER_QUANTUM_W)
    return (
        plan.job_states[index].value_w
        * (get_speed(engine, job, high_level) - get_speed(engine, job, low_level))
        / watts
    )


@jit_kernel
def _find_previous_level(engine: Engine, plan: PlanState, job: Job) -> int:
    next_on_hull, level = plan.frontiers[job.curve].next_on_hull, job.reserved_level
    while next_on_hull[level] != job.level:
        level = next_on_hull[level]
    return level
