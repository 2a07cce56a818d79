"""The exact continuous-time MILP. Power is a resource flow from nodes that have ended to nodes that start.

A node is a task, indexed by its name, or a step of the effective cap, indexed by its number. An increase of the cap is
a source at its time, and a decrease is a sink.

    start_s[i]   s_i                                  on[i, h]      x_ih, 1 if task i is on host h
    makespan_s   C                                    before[a, b]  y_ab, 1 if node a ends before node b starts
    local[e]     l_e, 1 if edge e stays on one VM     flow[a, b]    f_ab, the power that flows from a to b

A host is a VM, or a whole VM type if no transfer and no count distinguishes its VMs.
"""

import math
from itertools import combinations, permutations
from typing import Any

import numpy as np
import pyomo.environ as pyo

from optim.result import SolverOutput
from optim.solver import Solver
from optim.workflow.placing import create_partial_schedule, place_in_order
from optim.workflow.problem import Problem, Schedule
from simcore.arrays import Floats, Ints

_RELATIVE_GAP = 1e-7
_HORIZON_FACTOR = 1 + 1e-7  # keeps a schedule that ends at the horizon feasible within the solver's tolerances
_ROUNDING_FACTOR = 1 + 1e-13


class ScheduleModel:
    """The MILP of all schedules that end by `horizon_s`. Its methods number nodes from 0: tasks first, then cap steps.

    Args:
        problem: The workflow, VM types and cap.
        bound_s: A known lower bound on the makespan, in seconds.
        horizon_s: The maximum makespan, in seconds.
        normalize_time: Whether the model's times are fractions of the horizon instead of seconds.
    """

    def __init__(self, problem: Problem, bound_s: float, horizon_s: float, normalize_time: bool = True) -> None:
        self.problem, self.unit_w = problem, problem.watts.max()
        limit_s = horizon_s * _HORIZON_FACTOR
        self.unit_s = limit_s if normalize_time else 1.0
        self.horizon = limit_s / self.unit_s
        self.tasks, self.hosts_are_vms = range(len(problem.workflow)), problem.distinguishes_vms
        self.host_type = problem.vm_type_indices if self.hosts_are_vms else np.arange(len(problem.vm_counts))
        self.type_names = [vm_type.name for vm_type in problem.vm_types]
        self.host_names = problem.list_vm_names() if self.hosts_are_vms else self.type_names
        self.length = problem.duration_s[:, self.host_type] / self.unit_s
        self.hosts = [np.flatnonzero(row <= self.horizon).tolist() for row in self.length]
        self.nonzero_tasks = np.flatnonzero(self.length.min(axis=1) > 0).tolist()
        self.precedes = _compute_transitive_closure(problem)
        in_horizon = problem.effective_cap.times_s < limit_s
        self.step_time = dict(enumerate(problem.effective_cap.times_s[in_horizon] / self.unit_s, len(self.tasks)))
        self.step_change = dict(
            enumerate(np.diff(np.r_[0, problem.effective_cap.watts[in_horizon]]) / self.unit_w, len(self.tasks))
        )
        self.model = pyo.ConcreteModel("workflow")
        self._add_variables(bound_s)
        self._add_tasks()
        self._add_edges()
        self._add_order()
        self._add_power()
        if self.hosts_are_vms:
            self._add_vms()

    def solve(self, warm_start: Schedule | None, time_limit_s: float, seed: int) -> SolverOutput[Schedule]:
        """Solve the model from `warm_start` within `time_limit_s` seconds. The returned bound is in seconds."""
        if warm_start is not None:
            self.assign_schedule(warm_start)
        solution, bound, termination_reason = Solver(self.model).solve(
            self._read_compacted_schedule, time_limit_s, _RELATIVE_GAP, seed
        )
        return SolverOutput(solution, None if bound is None else bound * self.unit_s, termination_reason)

    def add_expressions(self) -> None:
        """Add the named expressions for users' constraints and objectives. Times must be in seconds."""
        model, watts = self.model, self.problem.watts[self.host_type]
        model.vm_types = pyo.Set(initialize=self.type_names)
        model.end_s = pyo.Expression(model.tasks)
        model.on_type = pyo.Expression(model.tasks, model.vm_types)
        for i, name in enumerate(self.problem.workflow.names):
            model.end_s[name] = self._build_end(i)
            for type_index, type_name in enumerate(self.type_names):
                model.on_type[name, type_name] = sum(
                    self.on[i, host] for host in self.hosts[i] if self.host_type[host] == type_index
                )
        model.energy_j = pyo.Expression(
            expr=pyo.quicksum(float(watts[host] * self.length[i, host]) * on for (i, host), on in self.on.items())
        )

    def assign_schedule(self, schedule: Schedule) -> None:
        """Set the values of the variables, except the flows and the local edges, to those in `schedule`."""
        hosts = schedule.vm if self.hosts_are_vms else self.problem.vm_type_indices[schedule.vm]
        for (task, host), variable in self.on.items():
            variable.value = int(hosts[task] == host)
        start_s, end_s = (
            np.r_[times_s, self.problem.effective_cap.times_s] for times_s in (schedule.start_s, schedule.end_s)
        )
        for (a, b), variable in self.before.items():
            variable.value = int(end_s[a] <= start_s[b])
        for variable, time_s in zip(
            [*self.start, self.model.makespan_s], [*schedule.start_s.tolist(), schedule.makespan_s], strict=True
        ):
            variable.set_value(time_s / self.unit_s, skip_validation=True)

    def read_schedule(self) -> Schedule:
        """Return the solver's schedule, with each start moved only as far as its tolerances made the start invalid."""
        problem, task_count = self.problem, len(self.tasks)
        hosts, order = self._read_hosts(), self._read_order()
        duration_s = problem.duration_s[self.tasks, self.host_type[hosts]]
        is_remote = hosts[problem.workflow.parent] != hosts[problem.workflow.child]
        successors = problem.workflow.build_adjacency(problem.transfer_s * is_remote)
        earliest_s, deadline_s = np.zeros(task_count), np.full(task_count, np.inf)
        for a, b in (pair for pair, variable in self.before.items() if variable.value > 0.5):
            if a in self.step_time:
                earliest_s[b] = max(earliest_s[b], problem.effective_cap.times_s[a - task_count])
            elif b in self.step_time:
                deadline_s[a] = min(deadline_s[a], problem.effective_cap.times_s[b - task_count])
            else:
                successors[a].append((b, 0.0))
        start_s = np.array([variable.value for variable in self.start]) * self.unit_s
        for i in order[::-1]:
            end_s = min([deadline_s[i], *(_subtract_rounding_down(start_s[j], gap_s) for j, gap_s in successors[i])])
            start_s[i] = min(start_s[i], _subtract_rounding_down(end_s, duration_s[i]))
        for i in order:
            start_s[i] = max(earliest_s[i], start_s[i])
            for j, gap_s in successors[i]:
                earliest_s[j] = max(earliest_s[j], start_s[i] + duration_s[i] + gap_s)
        # Tasks that exactly fill the time until a fall of the cap can exceed it by the rounding error of their sum.
        ends_s = start_s + duration_s
        ends_s = np.where(ends_s <= deadline_s * _ROUNDING_FACTOR, np.minimum(ends_s, deadline_s), ends_s)
        if self.hosts_are_vms:
            return Schedule(hosts, start_s, ends_s)
        return problem.assign_free_vms(hosts, start_s, ends_s)

    def _add_variables(self, bound_s: float) -> None:
        """Add the variables by name to the model, and by node and host number to this object."""
        model, names = self.model, self.problem.workflow.names
        rises, falls = ([step for step, change in self.step_change.items() if sign * change > 0] for sign in (1, -1))
        undecided_pairs = [
            *((i, j) for i, j in permutations(self.nonzero_tasks, 2) if not self.precedes[i, j] | self.precedes[j, i]),
            *((rise, i) for rise in rises for i in self.nonzero_tasks),
            *((i, fall) for fall in falls for i in self.nonzero_tasks),
        ]
        flow_pairs = [
            *undecided_pairs,
            *((i, j) for i, j in permutations(self.nonzero_tasks, 2) if self.precedes[i, j]),
            *((rise, fall) for rise in rises for fall in falls if rise < fall),
        ]
        assignments = [(i, host) for i in self.tasks for host in self.hosts[i]]
        nodes = [*names, *range(len(self.step_time))]
        model.tasks, model.hosts = pyo.Set(initialize=names), pyo.Set(initialize=self.host_names)
        model.start_s = pyo.Var(model.tasks, bounds=(0, self.horizon))
        model.makespan_s = pyo.Var(bounds=(min(bound_s / self.unit_s, self.horizon), self.horizon))
        model.on = pyo.Var([(names[i], self.host_names[host]) for i, host in assignments], domain=pyo.Binary)
        model.before = pyo.Var([(nodes[a], nodes[b]) for a, b in undecided_pairs], domain=pyo.Binary)
        model.flow = pyo.Var([(nodes[a], nodes[b]) for a, b in flow_pairs], domain=pyo.NonNegativeReals)
        model.local = pyo.Var(np.flatnonzero(self.problem.transfer_s).tolist(), bounds=(0, 1))
        model.objective = pyo.Objective(expr=model.makespan_s)
        self.start = list(model.start_s.values())
        self.on = dict(zip(assignments, model.on.values(), strict=True))
        self.before = dict(zip(undecided_pairs, model.before.values(), strict=True))
        self.flow = dict(zip(flow_pairs, model.flow.values(), strict=True))

    def _add_tasks(self) -> None:
        """sum_h x_ih = 1, and C >= e_i, where e_i = s_i + sum_h d_ih x_ih."""
        self.model.completion = completion = pyo.ConstraintList()
        for i in self.tasks:
            completion.add(sum(self.on[i, host] for host in self.hosts[i]) == 1)
            completion.add(self.model.makespan_s >= self._build_end(i))

    def _add_edges(self) -> None:
        """s_j >= e_i + c_e (1 - l_e), and l_e <= 1 - x_ih + x_jh on every host."""
        local, workflow = self.model.local, self.problem.workflow
        self.model.precedence = precedence = pyo.ConstraintList()
        for edge, (i, j) in enumerate(zip(workflow.parent.tolist(), workflow.child.tolist(), strict=True)):
            transfer = min(self.problem.transfer_s[edge] / self.unit_s, 2 * self.horizon)
            precedence.add(self.start[j] >= self._build_end(i) + (transfer * (1 - local[edge]) if transfer else 0))
            for host in self.hosts[i] if transfer else ():
                precedence.add(local[edge] <= 1 - self.on[i, host] + self.on.get((j, host), 0))

    def _add_order(self) -> None:
        """e_a <= s_b + horizon (1 - y_ab), and y_ab + y_ba <= 1."""
        self.model.ordering = ordering = pyo.ConstraintList()
        for (a, b), before in self.before.items():
            ordering.add(self._build_end(a) <= self._get_start(b) + self.horizon - self.horizon * before)
            if a < b and (b, a) in self.before:
                ordering.add(before + self.before[b, a] <= 1)

    def _add_power(self) -> None:
        """f_ab <= w y_ab. A node's inflow covers its demand, and its outflow is at most its power."""
        watts = self.problem.watts[self.host_type] / self.unit_w
        self.model.power_cap = power_cap = pyo.ConstraintList()
        for (a, b), before in self.before.items():
            power_cap.add(self.flow[a, b] <= watts[self.hosts[min(a, b)]].max() * before)
        task_power = {i: sum(watts[host] * self.on[i, host] for host in self.hosts[i]) for i in self.nonzero_tasks}
        outflows: dict[int, list[Any]] = {}
        inflows: dict[int, list[Any]] = {}
        for (a, b), flow in self.flow.items():
            outflows.setdefault(a, []).append(flow)
            inflows.setdefault(b, []).append(flow)
        for node, flows in outflows.items():
            power_cap.add(sum(flows) <= (task_power[node] if node in task_power else self.step_change[node]))
        for node, flows in inflows.items():
            power_cap.add(sum(flows) >= (task_power[node] if node in task_power else -self.step_change[node]))

    def _add_vms(self) -> None:
        """y_ij + y_ji >= x_ih + x_jh - 1, and C >= sum_i d_ih x_ih."""
        self.model.vm_limits = vm_limits = pyo.ConstraintList()
        for i, j in combinations(self.nonzero_tasks, 2):
            for host in self.hosts[i] if (i, j) in self.before else ():
                vm_limits.add(self.before[i, j] + self.before[j, i] >= self.on[i, host] + self.on.get((j, host), 0) - 1)
        for host in range(len(self.host_type)):
            load = sum(self.length[i, host] * self.on[i, host] for i in self.nonzero_tasks if (i, host) in self.on)
            vm_limits.add(self.model.makespan_s >= load)

    def _get_start(self, node: int) -> Any:
        return self.step_time[node] if node in self.step_time else self.start[node]

    def _build_end(self, node: int) -> Any:
        hosts = () if node in self.step_time else self.hosts[node]
        return self._get_start(node) + sum(self.length[node, host] * self.on[node, host] for host in hosts)

    def _read_hosts(self) -> Ints:
        return np.array([max(self.hosts[i], key=lambda host: self.on[i, host].value) for i in self.tasks])

    def _read_order(self) -> Ints:
        """Return the tasks in a topological order, by ascending start in the solver's solution."""
        starts: Floats = np.array([variable.value for variable in self.start])
        for task in self.problem.workflow.order:
            starts[task] = starts[self.precedes[:, task]].max(initial=starts[task])
        return self.problem.sort_tasks(starts)

    def _read_compacted_schedule(self) -> Schedule:
        """Place each task as early as possible, in the solver's order and on its host.

        This can move a task by any amount, so it is valid only for a model without a user's constraints.
        """
        hosts = self._read_hosts()
        pins = hosts + len(self.problem.vm_counts) if self.hosts_are_vms else hosts
        partials = create_partial_schedule(self.problem, pooled=not self.hosts_are_vms)
        return place_in_order(self.problem, partials, self._read_order(), pins)


def _subtract_rounding_down(limit_s: float, length_s: float) -> float:
    """Return `limit_s - length_s`, rounded so that adding `length_s` again does not exceed `limit_s`."""
    difference_s = limit_s - length_s
    return difference_s - math.ulp(limit_s) if difference_s + length_s > limit_s else difference_s


def _compute_transitive_closure(problem: Problem) -> Any:
    """Return a boolean matrix whose entry [i, j] says whether task i is an ancestor of task j."""
    workflow = problem.workflow
    precedes = np.zeros((len(workflow), len(workflow)), bool)
    precedes[workflow.parent, workflow.child] = True
    for task in workflow.order[::-1]:
        precedes[task] |= precedes[precedes[task]].any(axis=0)
    return precedes
