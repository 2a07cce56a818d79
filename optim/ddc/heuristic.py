"""Ant colony optimization: a MAX-MIN ant system with local search.

A requirement with a count of n has n slots, and a solution assigns one option to each slot.
"""

from typing import NamedTuple

import numpy as np

from optim.ddc.problem import RELATIVE_TOLERANCE, Allocation, Problem
from optim.result import ImpossibleError
from simcore.arrays import Floats, Ints
from simcore.jit import NONE, draw_uniform, jit_entry_point, jit_kernel

ANT_COUNT = 4
MIN_ITERATIONS, MAX_ITERATIONS = 2, 30
EVALUATION_BUDGET = 80_000  # iterations x slots x options per slot, so that a large problem gets fewer iterations
MAX_STALLED_ITERATIONS = 6  # consecutive iterations without improvement
EVAPORATION_RATE = 0.2
MIN_PHEROMONE = 0.05  # the maximum is 1
HEURISTIC_EXPONENT = 2
EXCHANGES_PER_SLOT = 6  # attempted by each ant


class _Instance(NamedTuple):
    """The usable options of a `Problem`, with `usage` in compressed sparse row format for compiled code."""

    requirement: Ints  # by slot
    option_offsets: Ints  # by requirement
    service: Ints  # by requirement
    min_time_s: Floats  # by requirement
    slack_s: Floats  # by service
    capacity: Floats  # by resource
    cost: Floats  # by option
    time_s: Floats  # by option
    heuristic_weight: Floats  # by option
    usage_offsets: Ints  # by option: the start of its range in the next two arrays
    usage_resource: Ints
    usage_amount: Floats


class _Ant(NamedTuple):
    """A solution under construction, and its work arrays."""

    slot_order: Ints
    assignment: Ints  # by slot: its option
    residual: Floats  # by resource: the unused capacity
    slack_s: Floats  # by service
    max_time_s: Floats  # by requirement
    cumulative_weight: Floats  # by option


def run_ant_colony(problem: Problem, seed: int = 0) -> Allocation:
    """Search for a minimum-cost allocation with an ant colony.

    Args:
        problem: The allocation problem.
        seed: The seed of the ants' random choices.

    Returns:
        The cheapest feasible allocation found.

    Raises:
        ImpossibleError: No feasible allocation was found. The message is recorded as the decision's fallback reason.
    """
    if not np.isfinite(problem.bound):
        raise ImpossibleError("no placement fits the free resources, the links and the acceptable time")
    usable = np.flatnonzero(problem.is_usable)
    slot_count, option_count = int(problem.count.sum()), len(usable)
    reduced_cost = problem.reduced_cost[usable]
    option, resource = problem.usage[usable].nonzero()
    instance = _Instance(
        requirement=np.repeat(np.arange(len(problem.count)), problem.count),
        option_offsets=np.searchsorted(usable, problem.option_offsets),
        service=problem.service.astype(np.int64),
        min_time_s=problem.min_time_s.astype(float),
        slack_s=problem.slack_s,
        capacity=problem.capacity * (1 + RELATIVE_TOLERANCE),
        cost=problem.cost[usable].astype(float),
        time_s=problem.time_s[usable].astype(float),
        heuristic_weight=(1 + reduced_cost / (reduced_cost.mean() / 4 or 1.0)) ** -HEURISTIC_EXPONENT,
        usage_offsets=np.searchsorted(option, np.arange(option_count + 1)),
        usage_resource=resource.copy(),
        usage_amount=problem.usage[usable[option], resource].astype(float),
    )
    best = np.full(slot_count, NONE)
    ant = _Ant(
        np.arange(slot_count),
        *map(np.copy, (best, instance.capacity, instance.slack_s, instance.min_time_s, instance.cost)),
    )
    evaluations_per_iteration = problem.count @ np.diff(instance.option_offsets)
    iteration_count = int(np.clip(EVALUATION_BUDGET // evaluations_per_iteration, MIN_ITERATIONS, MAX_ITERATIONS))
    _run_iterations(
        instance, ant, np.ones(option_count), best, problem.bound * (1 + RELATIVE_TOLERANCE), iteration_count, seed
    )
    if best[0] == NONE:
        raise ImpossibleError("the free resources, the links and the acceptable times cannot hold all that is needed")
    return np.bincount(usable[best], minlength=len(problem.cost))


@jit_entry_point
def _run_iterations(
    instance: _Instance, ant: _Ant, pheromone: Floats, best: Ints, bound: float, iteration_count: int, seed: int
) -> None:
    """Write the best assignment to `best`. Stop early if its cost reaches `bound` or the search stalls."""
    best_cost, best_iteration = np.inf, 0
    for iteration in range(iteration_count):
        for ant_index in range(iteration * ANT_COUNT, (iteration + 1) * ANT_COUNT):
            is_feasible = _construct_solution(instance, ant, pheromone, seed, ant_index)
            cost = _improve_solution(instance, ant) if is_feasible else np.inf
            if bound < cost < np.inf:
                _try_exchanges(instance, ant, seed + ant_index + 1)
                cost = _improve_solution(instance, ant)
            if cost < best_cost:
                best_cost, best_iteration = cost, iteration
                _copy_array(ant.assignment, best)
            if best_cost <= bound:
                return
        if best_cost < np.inf:
            if iteration - best_iteration >= MAX_STALLED_ITERATIONS:
                return
            for option in range(len(pheromone)):
                pheromone[option] = max(MIN_PHEROMONE, pheromone[option] * (1 - EVAPORATION_RATE))
            for option in best:
                pheromone[option] = min(1.0, pheromone[option] + EVAPORATION_RATE)


@jit_kernel
def _construct_solution(instance: _Instance, ant: _Ant, pheromone: Floats, seed: int, ant_index: int) -> bool:
    """Assign the slots in random order, and return whether all fit. The first ant of each iteration is greedy."""
    slot_count = len(ant.slot_order)
    _copy_array(instance.capacity, ant.residual)
    _copy_array(instance.slack_s, ant.slack_s)
    _copy_array(instance.min_time_s, ant.max_time_s)
    for index in range(slot_count):
        draw_index = 2 * (ant_index * slot_count + index)
        swap_index = index + int(draw_uniform(seed, draw_index) * (slot_count - index))
        ant.slot_order[index], ant.slot_order[swap_index] = ant.slot_order[swap_index], ant.slot_order[index]
        requirement = instance.requirement[ant.slot_order[index]]
        option = (
            _sample_option(instance, ant, requirement, pheromone, draw_uniform(seed, draw_index + 1))
            if ant_index % ANT_COUNT
            else _find_cheapest_option(instance, ant, requirement)
        )
        if option == NONE:
            return False
        _assign_option(instance, ant, ant.slot_order[index], option)
    return True


@jit_kernel
def _improve_solution(instance: _Instance, ant: _Ant) -> float:
    """Move each slot to its cheapest feasible option until the total cost stops decreasing, and return that cost."""
    cost, previous_cost = 0.0, np.inf
    while True:
        for slot in ant.slot_order:
            previous_option = ant.assignment[slot]
            _clear_slot(instance, ant, slot)
            option = _find_cheapest_option(instance, ant, instance.requirement[slot])
            _assign_option(instance, ant, slot, previous_option if option == NONE else option)
            cost += instance.cost[ant.assignment[slot]]
        if cost >= previous_cost:
            return cost
        cost, previous_cost = 0.0, cost


@jit_kernel
def _try_exchanges(instance: _Instance, ant: _Ant, seed: int) -> None:
    """Clear random pairs of slots and reassign them greedily. Revert a pair if its total cost increases."""
    slot_count = len(ant.assignment)
    for exchange in range(EXCHANGES_PER_SLOT * slot_count):
        slot_a, slot_b = exchange % slot_count, int(draw_uniform(seed, exchange) * slot_count)
        old_a, old_b = ant.assignment[slot_a], ant.assignment[slot_b]
        if old_a == old_b:
            continue
        _clear_slot(instance, ant, slot_a)
        _clear_slot(instance, ant, slot_b)
        new_a = _find_cheapest_option(instance, ant, instance.requirement[slot_a])
        _assign_option(instance, ant, slot_a, old_a if new_a == NONE else new_a)
        new_b = _find_cheapest_option(instance, ant, instance.requirement[slot_b])
        if (
            new_b == NONE
            or instance.cost[ant.assignment[slot_a]] + instance.cost[new_b]
            > instance.cost[old_a] + instance.cost[old_b]
        ):
            _clear_slot(instance, ant, slot_a)
            _assign_option(instance, ant, slot_a, old_a)
            new_b = old_b
        _assign_option(instance, ant, slot_b, new_b)


@jit_kernel
def _sample_option(instance: _Instance, ant: _Ant, requirement: int, pheromone: Floats, quantile: float) -> int:
    """Select a feasible option by roulette wheel at `quantile`, in [0, 1). Return NONE if none is feasible."""
    total_weight = 0.0
    for option in range(instance.option_offsets[requirement], instance.option_offsets[requirement + 1]):
        if _is_feasible(instance, ant, requirement, option):
            total_weight += pheromone[option] * instance.heuristic_weight[option]
        ant.cumulative_weight[option] = total_weight
    for option in range(instance.option_offsets[requirement], instance.option_offsets[requirement + 1]):
        if ant.cumulative_weight[option] > quantile * total_weight:
            return option
    return NONE


@jit_kernel
def _find_cheapest_option(instance: _Instance, ant: _Ant, requirement: int) -> int:
    best = NONE
    for option in range(instance.option_offsets[requirement], instance.option_offsets[requirement + 1]):
        if (best == NONE or instance.cost[option] < instance.cost[best]) and _is_feasible(
            instance, ant, requirement, option
        ):
            best = option
    return best


@jit_kernel
def _is_feasible(instance: _Instance, ant: _Ant, requirement: int, option: int) -> bool:
    is_feasible = instance.time_s[option] - ant.max_time_s[requirement] <= ant.slack_s[instance.service[requirement]]
    for index in range(instance.usage_offsets[option], instance.usage_offsets[option + 1]):
        is_feasible &= instance.usage_amount[index] <= ant.residual[instance.usage_resource[index]]
    return is_feasible


@jit_kernel
def _assign_option(instance: _Instance, ant: _Ant, slot: int, option: int) -> None:
    requirement = instance.requirement[slot]
    ant.assignment[slot] = option
    _set_max_time(instance, ant, requirement, max(ant.max_time_s[requirement], instance.time_s[option]))
    for index in range(instance.usage_offsets[option], instance.usage_offsets[option + 1]):
        ant.residual[instance.usage_resource[index]] -= instance.usage_amount[index]


@jit_kernel
def _clear_slot(instance: _Instance, ant: _Ant, slot: int) -> None:
    requirement, option = instance.requirement[slot], ant.assignment[slot]
    for index in range(instance.usage_offsets[option], instance.usage_offsets[option + 1]):
        ant.residual[instance.usage_resource[index]] += instance.usage_amount[index]
    ant.assignment[slot], max_time_s = NONE, instance.min_time_s[requirement]
    if max_time_s < instance.time_s[option] == ant.max_time_s[requirement]:
        for other_slot in range(len(ant.assignment)):
            if instance.requirement[other_slot] == requirement and ant.assignment[other_slot] != NONE:
                max_time_s = max(max_time_s, instance.time_s[ant.assignment[other_slot]])
        _set_max_time(instance, ant, requirement, max_time_s)


@jit_kernel
def _set_max_time(instance: _Instance, ant: _Ant, requirement: int, max_time_s: float) -> None:
    ant.slack_s[instance.service[requirement]] -= max_time_s - ant.max_time_s[requirement]
    ant.max_time_s[requirement] = max_time_s


@jit_kernel
def _copy_array(source: np.ndarray, target: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = source[index]
