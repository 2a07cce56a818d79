"""The reduced Frontier LP, in Pyomo.

For process p in segment k, `held` h is the power of p after the segment, which it keeps across the next start or end
of a process, or releases there if that is its own end. `gain` g is the sum of its increases, at the boundary before
the segment or with the meter's increases within it, and its loss l = h[k-1] + g - h is the sum of its decreases. A
process that starts in k has a free h[k-1]. With the segment's first reading F and the sum R of the meter's increases:

    minimize   sum of g + l                                  the poster's objective
    such that  sum over p of h[k-1] + g  =  F + R            all power is attributed
               sum over p of g  >=  R                        the gains cover the meter's increases
               sum over p of h  <=  last reading             the losses cover the meter's decreases
               g, l, h >= 0

Ties are broken toward the target: h = target + over - under, with a small cost on `over` and `under`. The constraints
form a network matrix, so a suboptimal vertex costs at least 1 more for each watt moved, and tie-breaking costs that
sum to less than 1 cannot change the optimum.
"""

from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import LinearExpression

from optim.attribution.segments import Segments
from optim.result import SolverOutput
from optim.solver import Solver
from simcore.arrays import Floats, Ints
from simcore.jit import NONE

VARIABLES_PER_SLOT = 3


class SlotSolution(NamedTuple):
    """A solution of the reduced LP, in watts."""

    start_w: Floats  # of each slot, in the first reading of its segment
    end_w: Floats  # of each slot, in the last reading of its segment
    objective_w: float  # without the tie-breaking costs


class FrontierModel:
    """The LP of one window.

    Args:
        segments: The window's segments and slots.
        start_target_w: Each slot's target power in the first reading of its segment, in watts.
        end_target_w: Each slot's target power in the last reading of its segment, in watts.
    """

    def __init__(self, segments: Segments, start_target_w: Floats, end_target_w: Floats) -> None:
        self._segments = segments
        slot_count, initial_slots = len(segments.segment), np.flatnonzero(segments.previous_slot == NONE)
        # The initial power of each process is an additional h, indexed after those of the slots.
        self._previous = segments.previous_slot.copy()
        self._previous[initial_slots] = slot_count + np.arange(len(initial_slots))
        self._target_w = np.r_[end_target_w, start_target_w[initial_slots]]
        self._model = model = pyo.ConcreteModel()
        max_under_w = self._target_w.tolist()
        model.gain = pyo.Var(range(slot_count), domain=pyo.NonNegativeReals)
        model.over = pyo.Var(range(len(max_under_w)), domain=pyo.NonNegativeReals)
        model.under = pyo.Var(range(len(max_under_w)), bounds=lambda _, index: (0, max_under_w[index]))
        self._gain, self._over, self._under = (
            list(variable.values()) for variable in (model.gain, model.over, model.under)
        )
        self._minus_under = [-under for under in self._under]
        nonempty_segments = np.flatnonzero(np.diff(segments.slot_offsets)).tolist()
        model.total_gain, model.total_deviation = pyo.Var(nonempty_segments), pyo.Var(nonempty_segments)
        model.constraints = pyo.ConstraintList()
        self._add_loss_constraints()
        self._add_meter_constraints()
        self._add_objective()

    def solve_lp(self, time_limit_s: float, seed: int) -> SolverOutput[SlotSolution]:
        """Solve the LP to optimality, with a timeout of `time_limit_s` seconds."""
        return Solver(self._model).solve(self._read_solution, time_limit_s, 0.0, seed)

    def _add_loss_constraints(self) -> None:
        """Add h[k-1] + g - h >= 0 for each slot."""
        over, under = self._over, self._under
        lower_bounds_w = (self._target_w[: len(self._previous)] - self._target_w[self._previous]).tolist()
        for slot, previous in enumerate(self._previous.tolist()):
            terms = [self._gain[slot], over[previous], under[slot], self._minus_under[previous], -over[slot]]
            self._model.constraints.add((lower_bounds_w[slot], LinearExpression(terms), None))

    def _add_meter_constraints(self) -> None:
        """Add the three constraints of each segment.

        The sums of g and of h - target are variables, because Pyomo's time is proportional to the number of terms.
        """
        model, segments = self._model, self._segments
        has_next_slot = np.isin(np.arange(len(self._previous)), self._previous)
        carried_terms: list[Any] = []  # the sum of h[k-1] - target over the processes that continue into segment k
        for segment in model.total_gain:
            slots = np.arange(segments.slot_offsets[segment], segments.slot_offsets[segment + 1])
            previous, gain, deviation = self._previous[slots], model.total_gain[segment], model.total_deviation[segment]
            gain.setlb(float(segments.increase_w[segment]))
            deviation.setub(float(segments.last_w[segment] - self._target_w[slots].sum()))
            model.constraints.add((LinearExpression([*self._gain[slots[0] : slots[-1] + 1], -gain]), 0))
            model.constraints.add((LinearExpression([*self._list_deviation_terms(slots), -deviation]), 0))
            required_w = segments.first_w[segment] + segments.increase_w[segment] - self._target_w[previous].sum()
            initial_terms = self._list_deviation_terms(previous[previous >= len(self._previous)])
            model.constraints.add((LinearExpression([*carried_terms, *initial_terms, gain]), float(required_w)))
            ending_terms = self._list_deviation_terms(slots[~has_next_slot[slots]])
            carried_terms = [deviation, *(-term for term in ending_terms)] if has_next_slot[slots].any() else []

    def _list_deviation_terms(self, indexes: Ints) -> list[Any]:
        """List the terms of the sum of h - target over `indexes`."""
        return [terms[index] for terms in (self._over, self._minus_under) for index in indexes.tolist()]

    def _add_objective(self) -> None:
        """Add the objective, using that the sum of g + l over a lifetime is that of 2 g, + initial h - final h."""
        held_count, slot_count = len(self._target_w), len(self._previous)
        coefficients = np.bincount(self._previous, minlength=held_count) - (np.arange(held_count) < slot_count)
        scale = 2.0 * held_count  # so that each tie-breaking cost is 1
        terms = [2 * scale * gain for gain in self._model.total_gain.values()] + self._over + self._under
        for index in np.flatnonzero(coefficients).tolist():
            terms += [
                float(scale * coefficients[index]) * term for term in (self._over[index], self._minus_under[index])
            ]
        self._model.cost = pyo.Objective(expr=LinearExpression(terms))

    def _read_solution(self) -> SlotSolution:
        segments, segment = self._segments, self._segments.segment
        gain_w, over_w, under_w = (
            np.array([variable.value for variable in variables]).clip(0)
            for variables in (self._gain, self._over, self._under)
        )
        held_w = np.maximum(self._target_w + over_w - under_w, 0)
        previous_w, held_w = held_w[self._previous], held_w[: len(segment)]
        loss_w = np.maximum(previous_w + gain_w - held_w, 0)

        def compute_boundary_change_w(change_w: Floats, meter_change_w: Floats) -> Floats:
            """Compute the part of each slot's gain or loss that exceeds the meter's change within its segment."""
            total_w = np.bincount(segment, change_w, len(meter_change_w))
            return change_w * np.maximum(1 - meter_change_w / np.maximum(total_w, 1e-100), 0)[segment]

        return SlotSolution(
            previous_w + compute_boundary_change_w(gain_w, segments.increase_w),
            held_w + compute_boundary_change_w(loss_w, segments.decrease_w),
            float(gain_w.sum() + loss_w.sum()),
        )
