"""Reduces a workflow plan and its simulations to tables and metrics."""

import numpy as np
import pandas as pd

from flows.workloads.base import LoadForecast, build_power_table
from flows.workloads.workflows.gantt import build_task_groups, build_timeline
from flows.workloads.workflows.inputs import Inputs
from flows.workloads.workflows.planning import Plan, Simulations
from flows.workloads.workflows.result import MethodMetrics, WorkflowsMetrics, WorkflowsResult
from optim.workflow import Problem
from optim.workflow.replay import measure_schedule
from simcore.workflow.setup import Runs

OUTPUT_FILES = ("tasks.csv", "killed.csv", "power.csv", "methods.csv", "replays.csv", "plan.csv")
_NO_SIGNAL_NOTE = "max_delay deferred nothing: it needs a site file with a price or carbon_price in [power]."


def build_result(inputs: Inputs, forecast: LoadForecast, plan: Plan, simulations: Simulations) -> WorkflowsResult:
    """Build the tables, the metrics and the data of the charts. plan.csv exists only with a budget."""
    settings, problem, result, solution = inputs.settings, plan.problem, plan.result, plan.result.solution
    methods, power = _build_method_table(problem, simulations), problem.compute_power(solution.attempts)
    task_workflows = np.repeat(list(inputs.task_counts), list(inputs.task_counts.values()))
    tasks = _build_run_table(problem, solution.runs).assign(workflow=task_workflows, cores=problem.workflow.cores)
    metrics = WorkflowsMetrics(
        makespan_s=result.objective,
        lower_bound_s=result.bound,
        gap=result.gap,
        method=settings.method,
        found_by=result.method,
        fallback=result.fallback,
        solve_s=result.time_s,
        tasks=len(tasks),
        vms=tasks["vm"].nunique(),
        energy_j=float(power.integrate_energy_j(result.objective)),
        peak_w=power.watts.max(),
        finish_s_by_workflow=tasks.groupby("workflow", sort=False)["end_s"].max().to_dict(),
        methods=methods.to_dict("records"),
        policies=methods.set_index("method").to_dict("index"),
        deferral=plan.deferral,
    )
    tables = {
        "tasks.csv": tasks.iloc[problem.sort_tasks(solution.start_s)],
        "killed.csv": _build_run_table(problem, solution.killed),
        "power.csv": build_power_table(power, problem.cap, result.objective),
        "methods.csv": methods,
        "replays.csv": simulations.replays,
    }
    if plan.budget:
        start_order = plan.horizon_problem.sort_tasks(plan.horizon_schedule.start_s)
        tables["plan.csv"] = _build_run_table(plan.horizon_problem, plan.horizon_schedule.runs).iloc[start_order]
    return WorkflowsResult(
        metrics=metrics,
        tables=tables,
        notes=[*plan.inputs.notes, *([_NO_SIGNAL_NOTE] if settings.max_delay and not plan.deferral else [])],
        power=power,
        cap=problem.cap,
        deferral=plan.deferral,
        reservation=simulations.reservation,
        timelines={
            method: build_timeline(problem, schedule)
            for method, schedule in simulations.schedules.items()
            if method in (settings.method, "fcfs", *inputs.user_policies)
        },
        task_groups=build_task_groups(problem.workflow, task_workflows),
        noise=settings.noise,
        victim=settings.victim,
        transfer_bytes_per_s=problem.bytes_per_s if problem.transfer_s.any() else None,
        makespans=simulations.makespans,
    )


def _build_run_table(problem: Problem, runs: Runs) -> pd.DataFrame:
    watts = problem.watts[problem.vm_type_indices[runs.vm]]
    task, vm = np.array(problem.workflow.names, object)[runs.task], np.array(problem.list_vm_names(), object)[runs.vm]
    table = pd.DataFrame({"task": task, "vm": vm, "start_s": runs.start_s, "end_s": runs.end_s})
    power_w = np.where(runs.end_s > runs.start_s, watts, 0)
    return table.assign(power_w=power_w, energy_j=watts * (runs.end_s - runs.start_s))


def _build_method_table(problem: Problem, simulations: Simulations) -> pd.DataFrame:
    rows, replays = [], simulations.replays
    for method, schedule in simulations.schedules.items():
        makespan_s, killed_count, energy_j, _ = measure_schedule(problem, schedule)
        replayed_s = replays.loc[replays["method"] == method, "makespan_s"].to_numpy(float)
        quantiles_s = np.quantile(replayed_s, [0.1, 0.5, 0.9], method="nearest") if len(replayed_s) else [np.nan] * 3
        rows.append((method, makespan_s, energy_j, killed_count, *quantiles_s))
    return pd.DataFrame(rows, columns=list(MethodMetrics.model_fields))
