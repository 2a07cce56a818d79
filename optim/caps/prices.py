"""The prices of time, in watts, from which the `plan` policy chooses caps. They depend only on the past."""

from optim.caps.plan_state import PlanState
from simcore.batch.admission import compute_dynamic_w, get_speed
from simcore.batch.state import Engine, Job
from simcore.jit import jit_kernel

# The number of jobs that are delayed per waiting job, as more arrive before the queue drains. It rises from the
# minimum while the finished jobs have saved more energy than the target, which converts the surplus into shorter waits.
_MIN_DELAY_FACTOR, _MAX_DELAY_FACTOR = 3.0, 32.0
_TARGET_SAVING_PER_WEIGHT = 0.3  # the target, as a fraction of the jobs' energy, per unit of `energy_weight`
_SURPLUS_PER_DOUBLING = 0.005
_EXPECTED_ARRIVALS = 0.5  # added to the queue length, as a job can also delay one that has not arrived yet
_PRICE_TOLERANCE = 0.1  # relative; a smaller change is not worth revaluing every running job


@jit_kernel
def record_energy(engine: Engine, plan: PlanState, job: Job) -> None:
    """Add a finished job's energy, and what it would have used at the highest cap that fits the present limit."""
    level = engine.curves[job.curve].count - 1
    while level > job.reserved_level and compute_dynamic_w(engine, job, level) > engine.capacity_w:
        level -= 1
    power_w = compute_dynamic_w(engine, job, level) + job.nodes * engine.pools[job.pool].base_w
    plan.reference_j += power_w * job.done_s / get_speed(engine, job, level)
    plan.finished_j += job.energy_j


@jit_kernel
def update_prices(engine: Engine, plan: PlanState) -> bool:
    """Update `time_price_w` and `queue_price_w`, and return whether they changed.

    At the time price, 1% of energy is worth `energy_weight` % of turnaround.
    """
    time_price_w = plan.extra_j / plan.job_seconds / plan.energy_weight if plan.extra_j > 0 else plan.time_price_w
    queue_length = engine.waiting - plan.deferred.size + _EXPECTED_ARRIVALS
    queue_price_w = time_price_w * _compute_delay_factor(plan) * queue_length / plan.node_count
    if _is_close(time_price_w, plan.time_price_w) and _is_close(queue_price_w, plan.queue_price_w):
        return False
    plan.time_price_w, plan.queue_price_w = time_price_w, queue_price_w
    return True


@jit_kernel
def _compute_delay_factor(plan: PlanState) -> float:
    saving = 1 - plan.finished_j / plan.reference_j if plan.reference_j > 0 else 0.0
    surplus = max(0.0, saving - _TARGET_SAVING_PER_WEIGHT * plan.energy_weight)
    factor: float = _MIN_DELAY_FACTOR * 2 ** (surplus / _SURPLUS_PER_DOUBLING)
    return min(factor, _MAX_DELAY_FACTOR)


@jit_kernel
def _is_close(price_w: float, previous_w: float) -> bool:
    return abs(price_w - previous_w) <= _PRICE_TOLERANCE * previous_w
