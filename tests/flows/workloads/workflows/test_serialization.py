"""Traces and results survive the JSON round trip of the result cache."""

import pytest

from flows.workloads.base import BudgetPair, LoadForecast, PowerBudget, SiteContext
from flows.workloads.workflows.config import WorkflowSettings
from flows.workloads.workflows.workload import WorkflowsWorkload
from simcore.steps import StepPower

TASKS = "task,runtime_s,parents,output_bytes\nsplit,2,,1.25e8\nlong,10,split,\nshort,3,split,\njoin,1,long short,\n"
BUDGET = PowerBudget(SiteContext(3600, 60), BudgetPair(StepPower([0, 4, 8], [200, 100, 200]), StepPower.constant(100)))


@pytest.mark.parametrize(("file_count", "replay_count", "budget"), [(1, 3, BUDGET), (2, 0, None)])
def test_json_round_trip_preserves_outputs(tmp_path, file_count, replay_count, budget):
    (path := tmp_path / "tasks.csv").write_text(TASKS)
    workload = WorkflowsWorkload()
    config = WorkflowSettings(workflow=[path] * file_count, vm_watts=100, method="heft", replays=replay_count)

    def compute_result(traces):
        inputs = workload.load_inputs(config, traces)
        plan = workload.optimize_plan(inputs, LoadForecast(), budget, 0)
        return workload.build_result(inputs, LoadForecast(), plan, workload.simulate_policies(inputs, plan, 0))

    traces = workload.read_traces(config)
    traces_json = traces.model_dump_json()
    expected = compute_result(traces)
    assert traces.model_dump_json() == traces_json
    restored_traces = type(traces).model_validate_json(traces_json)
    restored = type(expected).model_validate_json(compute_result(restored_traces).model_dump_json())

    assert restored.metrics.model_dump_json(exclude={"solve_s"}) == expected.metrics.model_dump_json(
        exclude={"solve_s"}
    )
    assert restored.tables.keys() == expected.tables.keys()
    for name, table in expected.tables.items():
        assert restored.tables[name].to_csv(index=False) == table.to_csv(index=False)
    assert workload.build_section(restored) == workload.build_section(expected)
    if budget:
        assert workload.build_advice(restored) == workload.build_advice(expected)
