"""The sequence of solves for one problem: the soft constraints in order, the LP, then the direction of each flow."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from optim.parametric_solver import Optimum, ParametricSolver, SolverStoppedError
from optim.result import SolverOutput
from optim.site.model import (
    SOFT_CONSTRAINTS,
    Structure,
    compute_constant_cost,
    compute_costs,
    compute_marginal_prices,
    compute_parameters,
)
from optim.site.problem import Problem, Solution
from optim.site.solution import build_solution, compute_power_scale_w
from simcore.arrays import Bools

# Each mode variable, with the flow that it allows at 1 and the flow that it allows at 0.
_MODES = {"is_charging": ("charge", "discharge"), "is_importing": ("imported", "exported")}
_FLOW_TOLERANCE = 1e-7
_OBJECTIVE_TOLERANCE = 1e-6
_VIOLATION_TOLERANCE = 1e-9
_MILP_TIME_FRACTION = 0.8  # the rest is for the dive from its incumbent


@dataclass
class Search:
    """Solves `problem` with a compiled model of its structure, until `time.perf_counter()` reaches `deadline_s`."""

    problem: Problem
    solver: ParametricSolver
    deadline_s: float
    relative_gap: float
    seed: int

    def find_solution(self) -> SolverOutput[Solution]:
        """Return the best solution, and a lower bound on the cost at the least violation of the soft constraints.

        Raises:
            SolverStoppedError: If the time limit is reached before there is a solution.
        """
        problem, scale_w = self.problem, compute_power_scale_w(self.problem)
        costs, cost_unit = compute_costs(problem, scale_w)
        relaxation, _ = self.solve_relaxation(compute_parameters(problem, scale_w), costs)
        best, bound, termination_reason = self._resolve_modes(relaxation)

        values = best.values
        battery_w = (values["charge"] - values["discharge"]) * scale_w if "charge" in values else 0 * problem.step_s
        flexible_w = values.get("flexible", np.empty(0)).reshape(problem.min_budget_w.shape) * scale_w
        solution = build_solution(
            problem,
            np.clip(battery_w, -problem.battery.power_w, problem.battery.power_w),
            np.clip(values["solar"] * scale_w, 0, problem.solar_w),
            np.clip(problem.min_budget_w + flexible_w, problem.min_budget_w, problem.max_budget_w),
            compute_marginal_prices(problem, best.duals, values.get("is_importing"), cost_unit / scale_w),
        )
        return SolverOutput(solution, float(bound * cost_unit + compute_constant_cost(problem)), termination_reason)

    def solve_relaxation(self, parameters: dict[str, Any], costs: dict[str, Any]) -> tuple[Optimum, dict[str, float]]:
        """Return the LP's optimum at the least violation of the soft constraints, and the parameters that limit it."""
        self.solver.set_parameters(parameters | costs)
        self.solver.set_parameters({f"{name}_{kind}": 0 for name in SOFT_CONSTRAINTS for kind in ("limit", "weight")})
        self._free_modes()
        if (relaxation := self.solver.solve(self._get_remaining_s())) is not None:
            return relaxation, {}
        self.solver.set_parameters(dict.fromkeys(costs, 0.0))
        limits = self._minimize_violations()
        self.solver.set_parameters(costs)
        return self._solve_feasible(), limits

    def _get_remaining_s(self) -> float:
        return self.deadline_s - time.perf_counter()

    def _solve_feasible(self, integers: dict[str, Bools] | None = None) -> Optimum:
        time_limit_s = self._get_remaining_s() * (_MILP_TIME_FRACTION if integers else 1)
        optimum = self.solver.solve(time_limit_s, integers, self.relative_gap / 2, self.seed)
        if optimum is None:
            raise SolverStoppedError("the solver reported a feasible model as infeasible")
        return optimum

    def _free_modes(self) -> None:
        self.solver.set_parameters({f"{mode}_min": 0 for mode in _MODES} | {f"{mode}_max": 1 for mode in _MODES})

    def _minimize_violations(self) -> dict[str, float]:
        """Minimize each soft constraint's violation in turn, and keep that minimum as its limit. Return the limits."""
        structure = Structure.from_problem(self.problem)
        presence = structure.has_cap, structure.flexible_count, structure.has_reserve
        names = [name for name, is_present in zip(SOFT_CONSTRAINTS, presence, strict=True) if is_present]
        limits = {f"{name}_limit": math.inf for name in names}
        self.solver.set_parameters(limits)
        for name in names:
            self.solver.set_parameters({f"{name}_weight": 1})
            total = max(self._solve_feasible().objective, 0.0)
            limits[f"{name}_limit"] = total + _VIOLATION_TOLERANCE * (1 + total) if total else 0.0
            self.solver.set_parameters({f"{name}_weight": 0} | limits)
        return limits

    def _resolve_modes(self, relaxation: Optimum) -> tuple[Optimum, float, str | None]:
        """Return the best solution without opposite flows, a lower bound, and the reason for any early termination.

        A dive usually closes the gap. Otherwise the modes that it fixed become binary, until a MILP's solution has no
        opposite flows in any other step.
        """
        modes = [mode for mode in _MODES if mode in relaxation.values]
        fixed = {mode: np.zeros(len(self.problem.step_s), bool) for mode in modes}
        best, bound, integer_count = self._run_diving_heuristic(relaxation, fixed), relaxation.bound, 0
        while best.objective - bound > self.relative_gap * abs(best.objective) + _OBJECTIVE_TOLERANCE:
            if (fixed_count := sum(int(mask.sum()) for mask in fixed.values())) == integer_count:
                return best, bound, "the MILP stopped before it reached the relative gap"
            integer_count = fixed_count
            self._free_modes()
            try:
                incumbent = self._solve_feasible(fixed)
                bound = max(bound, incumbent.bound)
                best = min(best, self._run_diving_heuristic(incumbent, fixed), key=lambda optimum: optimum.objective)
            except SolverStoppedError as error:
                return best, bound, str(error)
        return best, bound, None

    def _run_diving_heuristic(self, optimum: Optimum, fixed: dict[str, Bools]) -> Optimum:
        """Fix the modes in `fixed`, and of steps with opposite flows, to the net direction, until no such step remains.

        The masks in `fixed` are extended in place.
        """
        is_stale = any(mask.any() for mask in fixed.values())  # a MILP's solution has no duals
        while True:
            for mode, mask in fixed.items():
                forward, backward = (optimum.values[flow] for flow in _MODES[mode])
                conflicts = (np.minimum(forward, backward) > _FLOW_TOLERANCE) & ~mask
                is_stale |= bool(conflicts.any())
                mask |= conflicts
                is_forward = np.where(
                    abs(forward - backward) > _FLOW_TOLERANCE, forward > backward, optimum.values[mode] > 0.5
                )
                self.solver.set_parameters({f"{mode}_min": mask & is_forward, f"{mode}_max": ~mask | is_forward})
            if not is_stale:
                return optimum
            optimum, is_stale = self._solve_feasible(), False
