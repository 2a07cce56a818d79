"""Worker sizing for the `plan` policy: each worker goes where it most reduces the risk of a violated second."""

import math
from typing import Annotated, Any

import numpy as np

from optim.ddc.allocator import Allocator
from optim.ddc.sizing import PaperSizer, ScaleDownTimer, WorkerTarget
from simcore.arrays import Floats, Ints
from simcore.ddc.profile import MAX_CHAIN, MAX_RESOURCES, MAX_SERVICES
from simcore.ddc.queues import compute_erlang_c
from simcore.jit import NONE, allocate_record, jit_entry_point, jit_kernel

LEVEL_WEIGHT = 0.5  # of the risk at the smoothed monitored rate
UPPER_WEIGHT = 0.05  # of the risk at the forecast's P90
BURST_FACTOR, BURST_WEIGHT = 1.5, 0.0005  # a multiple of the P90, and the weight of the risk at that rate
MAX_DRAIN_FRACTION = 0.2  # a backlog is to be drained in one second, but adds at most this fraction to the rate
SMOOTHING_FACTOR = 0.2  # of the monitored rate's exponential moving average, per second
RESET_SIGMAS = 2.5  # a count this many standard deviations above the average replaces the average
NOISE_MARGIN_SIGMAS = 1.5  # standard deviations of a second's mean run time, subtracted from the wait budget
ALARM_RATE_FACTOR, ALARM_DEPTH_FACTOR = 1.5, 3.0  # multiples of the upper rate and of its square root
MAX_ALARM_GROWTH = 4.0  # the maximum factor by which one alarm raises the average, as arrivals can be bursty
MIN_PRICE, MAX_PRICE = 1e-6, 1e-2  # violated seconds per worker-second
PRICE_TIME_CONSTANT_S = 10.0  # the price grows by a factor of e for each overspend of this many seconds of allowance
REQUIRED_GAIN = 0.01  # a worker that reduces the risk by this much counts towards `WorkerTarget.required`
URGENT_GAIN = 0.02  # a target that reduces the risk by more than this is urgent


class _Step:
    drain_per_s: float  # the additional rate that drains the backlog of this step and the preceding ones
    run_s: float
    worker_count: int
    risk: float
    next_risk: float  # with one more worker


class _CurvePoint:
    """Point n of a service's risk curve: its best allocation of n extra workers, beyond one for each step."""

    risk: float
    step: int  # the step that received worker n
    gain: float  # the risk reduction from worker n
    backpointer: int  # in the knapsack: the service's extra workers, if it and the preceding services share n


class _Service:
    level_per_s: float  # the smoothed monitored rate
    upper_per_s: float
    limit_s: float
    wait_budget_s: float
    first_step: int
    stop_step: int  # exclusive
    point_count: int
    extra_workers: int
    curve: Annotated[list[_CurvePoint], MAX_RESOURCES]


class _SizerState:
    price: float
    variation: float
    steps: Annotated[list[_Step], MAX_SERVICES * MAX_CHAIN]
    services: Annotated[list[_Service], MAX_SERVICES]
    min_risk: Annotated[list[float], MAX_RESOURCES]  # knapsack table: the minimum total risk, by extra workers


class RiskSizer:
    """Adds workers while their risk reduction exceeds a price.

    The price rises while the cumulative worker-seconds exceed `allowance` times those of `PaperSizer`.
    """

    def __init__(self, allocator: Allocator, release_after_s: float, allowance: float) -> None:
        self._simulation = simulation = allocator.simulation
        center, step_count = simulation.center, len(simulation.workers_by_step)
        self._states = allocate_record(_SizerState)
        self._states["variation"] = center.profile.variation
        services = self._states[0]["services"][: len(center.services)]
        services["limit_s"] = center.limit_s - center.entry_s
        services["first_step"], services["stop_step"] = center.first_step, [*center.first_step[1:], step_count]
        self._desired, self._required = np.zeros((2, step_count), np.int64)
        self._baseline, self._timer = (
            PaperSizer(allocator),
            ScaleDownTimer(step_count, release_after_s, simulation.now_s),
        )
        self._baseline_counts = simulation.steps["workers"].astype(np.int64)
        self._allowance, self._allowed_workers, self._overspent_s = allowance, 1.0, 0.0

    def compute_target(self, peak_per_s: Floats, upper_per_s: Floats, max_workers: int) -> WorkerTarget:
        """Compute the worker counts that minimize the risk at the current price.

        Args:
            peak_per_s: The forecast's highest median, in requests per second by service.
            upper_per_s: The forecast's highest P90, in requests per second by service.
            max_workers: The total that the pools and the power cap allow.

        Returns:
            The target. The next call overwrites its arrays.
        """
        simulation = self._simulation
        if simulation.alarmed == NONE and simulation.now_s > simulation.start_s:
            self._update_overspend(self._baseline.compute_target(peak_per_s, upper_per_s, max_workers), max_workers)
        exponent = min(max(self._overspent_s, 0) / (self._allowed_workers * PRICE_TIME_CONSTANT_S), 50)
        _update_rates(self._states, simulation.services, peak_per_s, upper_per_s, simulation.alarmed)
        price, max_extra = min(MIN_PRICE * math.exp(exponent), MAX_PRICE), max_workers - len(self._desired)
        gain = _compute_worker_counts(self._states, simulation.steps, price, max_extra, self._desired, self._required)
        return WorkerTarget(self._desired, self._required, gain > URGENT_GAIN)

    def _update_overspend(self, baseline_target: WorkerTarget, max_workers: int) -> None:
        """Accumulate one second's workers in excess of the allowance, which is relative to Eq. 17."""
        if self._timer.update_change(baseline_target.desired, self._baseline_counts, self._simulation.now_s):
            self._baseline_counts += self._timer.change
        self._allowed_workers = self._allowance * min(sum(self._baseline_counts.tolist()), max_workers)
        self._overspent_s += len(self._simulation.routes) - self._allowed_workers


@jit_entry_point
def _update_rates(
    states: list[_SizerState], services: Any, peak_per_s: Floats, upper_per_s: Floats, alarmed: int
) -> None:
    """Update each service's smoothed rate, and the thresholds of its alarm for a rate increase."""
    for index in range(len(services)):
        service, monitored = states[0].services[index], services[index]
        level = service.level_per_s
        if index == alarmed:
            level = min(monitored.per_s, MAX_ALARM_GROWTH * max(level, peak_per_s[index], 1.0))
        elif alarmed == NONE:
            is_outlier = monitored.per_s > level + RESET_SIGMAS * math.sqrt(level + 1)
            level += (monitored.per_s - level) * (1.0 if is_outlier else SMOOTHING_FACTOR)
        service.level_per_s, service.upper_per_s = level, max(level, upper_per_s[index])
        monitored.alarm_per_s = ALARM_RATE_FACTOR * service.upper_per_s + 1
        monitored.alarm_depth = ALARM_DEPTH_FACTOR * math.sqrt(service.upper_per_s + 9)


@jit_entry_point
def _compute_worker_counts(
    states: list[_SizerState], steps: Any, price: float, max_extra: int, desired: Ints, required: Ints
) -> float:
    """Write `desired` and `required` by step, and return the risk reduction relative to the current workers."""
    state, service_count = states[0], steps[len(steps) - 1].service + 1
    state.price = price
    gain, total_extra = 0.0, 0
    for index in range(service_count):
        service = state.services[index]
        gain += _load_service_state(state, service, steps)
        _build_risk_curve(state, service, max_extra)
        total_extra += service.extra_workers
    if total_extra > max_extra:
        _solve_knapsack(state, service_count, max_extra)
    for index in range(service_count):
        service = state.services[index]
        gain -= service.curve[service.extra_workers].risk
        for step in range(service.first_step, service.stop_step):
            desired[step] = required[step] = 1
        for extra in range(1, service.point_count):
            point = service.curve[extra]
            desired[point.step] += extra <= service.extra_workers
            required[point.step] += point.gain >= REQUIRED_GAIN
    return gain


@jit_kernel
def _load_service_state(state: _SizerState, service: _Service, steps: Any) -> float:
    """Store a service's backlog and wait budget, and return its risk with its current workers."""
    run_s = sum_of_squares = backlog = 0.0
    for index in range(service.first_step, service.stop_step):
        run_s += steps[index].run_s
        sum_of_squares += steps[index].run_s ** 2
        # A queue that is shorter than the worker count is noise, which the risk already includes.
        backlog += max(0, steps[index].waiting - steps[index].workers)
        state.steps[index].drain_per_s = min(backlog, MAX_DRAIN_FRACTION * (service.level_per_s + 1))
        state.steps[index].run_s = steps[index].run_s
    slack_s = max(service.limit_s - run_s, 0.05 * service.limit_s)
    noise_s = state.variation * math.sqrt(sum_of_squares / max(service.level_per_s, 1.0))
    service.wait_budget_s = max(slack_s - NOISE_MARGIN_SIGMAS * noise_s, slack_s / 4)
    for index in range(service.first_step, service.stop_step):
        state.steps[index].worker_count = steps[index].workers
        state.steps[index].risk = _compute_step_risk(state, service, state.steps[index], steps[index].workers)
    return _compute_service_risk(state, service)


@jit_kernel
def _build_risk_curve(state: _SizerState, service: _Service, max_extra: int) -> None:
    """Add workers greedily from one per step: to the bottleneck while it is overloaded, then by highest gain.

    The curve continues past `max_extra`, to measure the shortfall.
    """
    for index in range(service.first_step, service.stop_step):
        step = state.steps[index]
        step.worker_count = 1
        step.risk, step.next_risk = (
            _compute_step_risk(state, service, step, 1),
            _compute_step_risk(state, service, step, 2),
        )
    service.curve[0].risk, service.point_count = _compute_service_risk(state, service), 1
    while service.point_count < min(2 * max_extra + MAX_CHAIN, MAX_RESOURCES):
        point = service.curve[service.point_count]
        point.step, point.gain = _find_bottleneck(state, service), 1.0
        if _compute_utilization(service, state.steps[point.step]) < 1:
            point.gain = -1.0
            for index in range(service.first_step, service.stop_step):
                if state.steps[index].risk - state.steps[index].next_risk > point.gain:
                    point.step, point.gain = index, state.steps[index].risk - state.steps[index].next_risk
        if point.gain < state.price:
            break
        step = state.steps[point.step]
        step.worker_count += 1
        step.risk, step.next_risk = step.next_risk, _compute_step_risk(state, service, step, step.worker_count + 1)
        point.risk = _compute_service_risk(state, service)
        service.point_count += 1
    service.extra_workers = service.point_count - 1


@jit_kernel
def _solve_knapsack(state: _SizerState, service_count: int, max_extra: int) -> None:
    """Distribute `max_extra` workers over the services' risk curves.

    The optimum can leave one service overloaded so that the others meet their limits.
    """
    for total_extra in range(max_extra + 1):
        state.min_risk[total_extra] = 0.0
    for index in range(service_count):
        service = state.services[index]
        for total_extra in range(max_extra, -1, -1):
            min_risk, best_extra = np.inf, 0
            for extra in range(min(total_extra + 1, service.point_count)):
                risk = state.min_risk[total_extra - extra] + service.curve[extra].risk
                if risk <= min_risk:
                    min_risk, best_extra = risk, extra
            state.min_risk[total_extra], service.curve[total_extra].backpointer = min_risk, best_extra
    for index in range(service_count - 1, -1, -1):
        service = state.services[index]
        service.extra_workers = service.curve[max_extra].backpointer
        max_extra -= service.extra_workers


@jit_kernel
def _compute_service_risk(state: _SizerState, service: _Service) -> float:
    """Return the probability of a violated second or, under overload, 1 plus the unserved fraction of requests."""
    risk = 0.0
    for index in range(service.first_step, service.stop_step):
        risk += state.steps[index].risk
    utilization = _compute_utilization(service, state.steps[_find_bottleneck(state, service)])
    return -math.expm1(-risk) if utilization < 1 else 2 - 1 / utilization


@jit_kernel
def _find_bottleneck(state: _SizerState, service: _Service) -> int:
    bottleneck = service.first_step
    for index in range(service.first_step + 1, service.stop_step):
        if _compute_utilization(service, state.steps[index]) > _compute_utilization(service, state.steps[bottleneck]):
            bottleneck = index
    return bottleneck


@jit_kernel
def _compute_utilization(service: _Service, step: _Step) -> float:
    return (service.level_per_s + step.drain_per_s) * step.run_s / step.worker_count


@jit_kernel
def _compute_step_risk(state: _SizerState, service: _Service, step: _Step, worker_count: int) -> float:
    budget_s, variation = service.wait_budget_s, state.variation
    level_risk = second_risk(service.level_per_s + step.drain_per_s, worker_count, step.run_s, budget_s, variation)
    upper_risk = second_risk(service.upper_per_s + step.drain_per_s, worker_count, step.run_s, budget_s, variation)
    burst_risk = second_risk(BURST_FACTOR * service.upper_per_s, worker_count, step.run_s, budget_s, variation)
    return LEVEL_WEIGHT * level_risk + UPPER_WEIGHT * upper_risk + BURST_WEIGHT * burst_risk


@jit_entry_point
def second_risk(per_s: float, worker_count: int, run_s: float, budget_s: float, variation: float) -> float:
    """Approximate the probability that the requests of one second have a mean wait above `budget_s`.

    The most probable cause is a single excursion of the queue length, which rises and falls at the rate
    1 - utilization. The wait at its peak has the exponential tail of an M/M/c queue.

    Args:
        per_s: The arrival rate, in requests per second.
        worker_count: The number of workers.
        run_s: The mean run time of a request.
        budget_s: The limit on the mean wait.
        variation: The variability of run times, from 0 (constant) to 1 (exponential).

    Returns:
        The probability or, under overload, 1 plus the excess load in standard deviations.
    """
    offered_load = per_s * run_s
    if offered_load >= worker_count:
        return 1 + (offered_load - worker_count) / math.sqrt(offered_load)
    idle_fraction = 1 - offered_load / worker_count
    peak_s = math.sqrt(budget_s * idle_fraction) if budget_s < idle_fraction / 4 else budget_s + idle_fraction / 4
    return compute_erlang_c(worker_count, offered_load) * math.exp(
        -(worker_count - offered_load) / run_s * peak_s * 2 / (1 + variation**2)
    )
