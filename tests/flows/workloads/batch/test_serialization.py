"""Traces and results survive the JSON round trip of the result cache."""

import pandas as pd
import pytest

from flows.workloads.base import BudgetPair, LoadForecast, PowerBudget, SiteContext
from flows.workloads.batch.config import BatchSettings
from flows.workloads.batch.workload import BatchWorkload
from flows.workloads.exports import ExportContext
from simcore.steps import StepPower

JOBS = """JobIDRaw|JobName|Partition|Submit|ElapsedRaw|TimelimitRaw|NNodes
1|solver|gpu|2027-01-01T16:00:00|1800|40|2
2|md|gpu|2027-01-01T16:00:00|1800||1
3|huge|gpu|2027-01-01T16:10:00|100|40|99
4|empty|cpu|2027-01-01T16:20:00|0|40|1
5|other|cpu|2027-01-01T16:50:00|1800|40|1
"""
SWF = "".join(f"{job} {60 * job} -1 100 2 -1 -1 2 200 -1 1 1 1 1 1 1 -1 -1\n" for job in range(1, 4))
SWEEP = "application,cap_w,power_w,runtime_s\nsolver,100,100,15\nsolver,200,200,10\nmd,100,90,30\nmd,200,150,20\n"
EXPORT_KEYS = {"sweep": "sweep.csv", "device": "gpu", "node_names": "n[1-4]", "time_zone": "UTC", "sleep_after": "1h"}
BUDGET = PowerBudget(SiteContext(7200, 3600), BudgetPair(StepPower.constant(2000), StepPower([0, 3600], [2000, 500])))


@pytest.mark.parametrize(
    ("keys", "budget"),
    [
        ({"jobs": "jobs.txt", **EXPORT_KEYS}, BUDGET),
        ({"jobs": "jobs.txt", "shed_from": "16:35", "shed_for": "5min", "compare": False}, None),
        ({"jobs": "jobs.swf", "shed": False, "compare": False}, None),
    ],
    ids=["exports", "empty-shed-curve", "swf"],
)
def test_json_round_trip_preserves_outputs(tmp_path, monkeypatch, keys, budget):
    monkeypatch.chdir(tmp_path)
    for name, text in [("jobs.txt", JOBS), ("jobs.swf", SWF), ("sweep.csv", SWEEP)]:
        (tmp_path / name).write_text(text)
    workload, config = BatchWorkload(), BatchSettings(nodes=4, policy="easy", solves=0, **keys)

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

    assert restored.metrics.model_dump() == expected.metrics.model_dump()
    assert ("controls" in restored.metrics.model_dump()) == ("device" in keys)
    assert restored.tables.keys() == expected.tables.keys()
    for name, table in expected.tables.items():
        assert restored.tables[name].to_csv(index=False) == table.to_csv(index=False)
    assert workload.build_section(restored) == workload.build_section(expected)
    context = ExportContext(0, 0, pd.Timestamp("2027-01-01T17:00Z").timestamp(), BUDGET.site.horizon_s)
    assert workload.build_exports(restored, context) == workload.build_exports(expected, context)
    if budget:
        assert workload.build_advice(restored) == workload.build_advice(expected)
