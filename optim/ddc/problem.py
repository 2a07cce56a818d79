"""One allocation decision: Eqs. 15 to 19, over candidate placements.

A requirement is a number of workers for one step, a new route for one worker, or one queue. Each of its options is a
complete placement, so the latencies that make the paper's problem nonlinear are constants here.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from joulery_values.arguments import convert_fields
from joulery_values.display import format_record
from simcore.arrays import Floats, Ints

Allocation = Ints  # the number of times that each option is selected

RELATIVE_TOLERANCE = 1e-9  # so that rounding does not violate a constraint that holds with equality


@dataclass(frozen=True)
class Problem:
    """Select `count` options for each requirement at minimum cost, within the capacities and time budgets.

    Attributes:
        count: The number of placements, by requirement.
        service: The service index, by requirement.
        current_time_s: The run time of the step's slowest existing worker, by requirement.
        budget_s: The limit on the sum of the maximum times of its requirements, by service. Infinite for no limit.
        requirement: The requirement index, by option, in ascending order.
        cost: The cost, by option.
        time_s: The run time, by option.
        usage: The pool resources and link traffic that an option consumes, as [option, resource].
        capacity: The available amount, by resource.

    Raises:
        ValueError: The shapes are inconsistent, or a value is out of range.
    """

    count: Ints
    service: Ints
    current_time_s: Floats
    budget_s: Floats
    requirement: Ints
    cost: Floats
    time_s: Floats
    usage: Floats
    capacity: Floats

    __repr__ = format_record

    def __post_init__(self) -> None:
        convert_fields(self)
        requirement_shape, option_shape = self.count.shape, self.requirement.shape
        shapes = self.service.shape, self.current_time_s.shape, self.cost.shape, self.time_s.shape, self.usage.shape
        if shapes != (
            requirement_shape,
            requirement_shape,
            option_shape,
            option_shape,
            option_shape + self.capacity.shape,
        ):
            raise ValueError(
                f"service and current_time_s must have the shape of count {requirement_shape}, cost and time_s that of "
                f"requirement {option_shape}, and usage the shape {option_shape + self.capacity.shape}; got {shapes}"
            )
        if (np.diff(self.requirement) < 0).any() or not np.array_equal(
            np.unique(self.requirement), np.arange(len(self.count))
        ):
            raise ValueError(
                f"requirement must be sorted and contain each of 0 to {len(self.count) - 1}, got {self.requirement}"
            )
        if self.count.min() < 1 or self.service.min() < 0 or self.service.max() >= len(self.budget_s):
            raise ValueError(
                f"count must be at least 1, and service must be in [0, {len(self.budget_s)}) to index budget_s; "
                f"got count={self.count} and service={self.service}"
            )
        amounts = np.concatenate([self.cost, self.time_s, self.current_time_s, self.capacity, self.usage.ravel()])
        if not (np.isfinite(amounts).all() and amounts.min() >= 0) or np.isnan(self.budget_s).any():
            raise ValueError(
                "cost, time_s, current_time_s, capacity and usage must be finite and non-negative, and budget_s must "
                f"not be NaN; got values from {amounts.min():g} to {amounts.max():g} and budget_s={self.budget_s}"
            )

    @cached_property
    def option_offsets(self) -> Ints:
        """The index of each requirement's first option, followed by the option count."""
        return np.searchsorted(self.requirement, np.arange(len(self.count) + 1))

    @cached_property
    def min_time_s(self) -> Floats:
        """The step's maximum run time if only the fastest option is selected, by requirement."""
        return np.maximum(self.current_time_s, np.minimum.reduceat(self.time_s, self.option_offsets[:-1]))

    @cached_property
    def slack_s(self) -> Floats:
        """The time budget that remains with every requirement at `min_time_s`, by service."""
        return self.budget_s * (1 + RELATIVE_TOLERANCE) - np.bincount(self.service, self.min_time_s, len(self.budget_s))

    @cached_property
    def is_usable(self) -> NDArray[np.bool_]:
        """A mask of the options that are individually feasible and not dominated."""
        within_budget = (
            np.maximum(self.time_s - self.min_time_s[self.requirement], 0)
            <= self.slack_s[self.service[self.requirement]]
        )
        return (
            within_budget
            & (self.usage <= self.capacity * (1 + RELATIVE_TOLERANCE)).all(axis=1)
            & self._find_non_dominated()
        )

    def _find_non_dominated(self) -> NDArray[np.bool_]:
        """Mask the options that are faster than every cheaper one with the same requirement and usage."""
        non_dominated = np.zeros(len(self.cost), bool)
        min_times_s: dict[tuple[int, bytes], float] = {}
        requirements, times_s = self.requirement.tolist(), self.time_s.tolist()
        for option in np.lexsort((self.time_s, self.cost)).tolist():
            key = requirements[option], self.usage[option].tobytes()
            if times_s[option] < min_times_s.get(key, np.inf):
                non_dominated[option], min_times_s[key] = True, times_s[option]
        return non_dominated

    @cached_property
    def min_cost(self) -> Floats:
        """The cost of the cheapest usable option, by requirement. Infinite if there is none."""
        return np.minimum.reduceat(np.where(self.is_usable, self.cost, np.inf), self.option_offsets[:-1])

    @property
    def reduced_cost(self) -> Floats:
        """The cost of each option above the `min_cost` of its requirement."""
        return self.cost - self.min_cost[self.requirement]

    @property
    def bound(self) -> float:
        """A lower bound on the cost, which ignores contention between requirements."""
        return float(self.min_cost @ self.count)
