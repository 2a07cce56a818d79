"""A site with every section, on small synthetic inputs."""

import tomllib

import numpy as np
import pandas as pd
import pytest

import flows
from flows.run_config import configure_site_run
from flows.runner import execute_run

SITE = """
[services]
demand = "demand.csv"
fat_tree_k = 4
model = "moving-average"
policies = []

[ddc]
demand = "demand.csv"
model = "moving-average"
policies = []

[workflows]
workflow = "tasks.csv"
cap = "cap.csv"
vm_watts = 100
method = "heft"

[batch]
jobs = "jobs.csv"
nodes = 4
busy_w = 100
idle_w = 10
cap_w = 250
policy = "easy"
compare = false
shed = false

[attribution]
meter = "meter.csv"
processes = "processes.csv"
"""
FILES = {
    "tasks.csv": "task,runtime_s,parents\na,10,\nb,20,a\nc,20,a\n",
    "cap.csv": "time,watts\n0,100\n15,200\n",
    "jobs.csv": "job,submit_s,runtime_s,limit_s,nodes\n1,0,30,60,2\n2,5,30,60,2\n",
    "meter.csv": "time,watts\n" + "".join(f"{second},{50 + 20 * (10 <= second < 30)}\n" for second in range(40)),
    "processes.csv": "process,program,start,end\n1,make,10,30\n",
}


@pytest.fixture
def directory(tmp_path):
    counts = np.random.default_rng(0).poisson(20, 400)
    pd.DataFrame({"time": range(400), "count": counts}).to_csv(tmp_path / "demand.csv", index=False)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def plan_test_site(directory, site):
    (directory / "site.toml").write_text(site)
    return execute_run(configure_site_run(directory / "site.toml", directory / "out", 0))


def test_each_section_has_directory_report_and_power_column(directory):
    run = plan_test_site(directory, SITE)
    assert {path.name for path in run.folder.iterdir() if path.is_dir()} == {*tomllib.loads(SITE), "exports"}
    assert (run.folder / "report.html").read_text().count('<section id="section-') == 5 + 1
    power = run.table("power.csv").set_index("time_s")
    assert power["total_w"].tolist() == pytest.approx(power.drop(columns=["cap_w", "total_w"]).sum(axis=1).tolist())
    ddc_energy_j = np.diff(power.index) @ power["ddc_w"].iloc[:-1]
    assert ddc_energy_j == pytest.approx(run.summary["ddc"]["policies"]["plan"]["energy_j"], rel=1e-3)
    assert run.table("attribution/processes.csv")["energy_j"].tolist() == pytest.approx([400], rel=0.01)


def test_unshared_cap_is_sum_of_workload_caps(directory):
    power = plan_test_site(directory, SITE[SITE.index("[workflows]") :]).table("power.csv").set_index("time_s")
    # One VM until the cap rises, then two. Only one job fits under 250 W: two busy nodes and two idle.
    assert power.loc[[0, 15], ["cap_w", "workflows_w", "batch_w"]].to_numpy().tolist() == [
        [350, 100, 220],
        [450, 200, 220],
    ]


@pytest.mark.parametrize("name", [name for name, module in flows._MODULES.items() if module.endswith("section_flows")])
def test_section_flow_has_typed_parameters(name):
    flow = getattr(flows, name)
    assert list(flow.parameters.properties) == ["settings", "out", "seed"]
    assert "$ref" in flow.parameters.properties["settings"]


def test_batch_and_workflows_read_attribution_catalogue(directory):
    flows.run_stage(
        "attribution", directory / "who", meter=directory / "meter.csv", processes=directory / "processes.csv"
    )
    (directory / "jobs.csv").write_text(
        "job,name,submit_s,runtime_s,limit_s,nodes\n1,make,0,30,60,2\n2,other,5,30,60,2\n"
    )
    site = SITE[SITE.index("[workflows]") : SITE.index("[attribution]")].replace("vm_watts = 100", "")
    run = plan_test_site(directory, site.replace("]\n", ']\ncatalogue = "who/catalogue.csv"\n'))
    assert run.table("batch/jobs.csv")["power_w"].tolist() == pytest.approx([10 + 20, 100], rel=0.01)
    assert run.table("workflows/tasks.csv")["power_w"].tolist() == pytest.approx([20] * 3, rel=0.01)
