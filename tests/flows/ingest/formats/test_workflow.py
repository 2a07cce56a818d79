import gzip
import json

import numpy as np
import pytest

from flows.errors import InputError
from flows.ingest.formats.workflow import read_workflow, read_workflows
from optim.workflow import Problem, StepPower, VmType, schedule

DAX = """<adag xmlns="http://pegasus.isi.edu/schema/DAX">
  <job id="a" runtime="2"><uses file="f" link="output" size="70"/><uses file="g" link="output" size="5"/></job>
  <job id="b" runtime="-1"><uses file="f" link="output" size="9"/></job>
  <job id="c" cores="4"><profile namespace="pegasus" key="runtime">3</profile><uses name="f" link="input"/></job>
  <child ref="c"><parent ref="a"/><parent ref="b"/><parent ref="a"/></child>
</adag>"""
LEGACY_TASKS = [
    {"name": "a", "id": "1", "runtime": 2, "children": ["c"], "files": [{"link": "output", "name": "f", "size": 70}]},
    {"name": "b", "id": "2", "runtime": -1, "files": [{"link": "output", "name": "f", "sizeInBytes": 9}]},
    {"name": "c", "runtimeInSeconds": 3, "cores": 4, "parents": ["2"], "files": [{"link": "input", "name": "f"}]},
]
SPECIFICATION_WORKFLOW = {
    "specification": {
        "tasks": [
            {"name": "same", "id": "a", "outputFiles": ["f"]},
            {"name": "same", "id": "b", "outputFiles": ["g"]},
            {"name": "last", "id": "c", "parents": ["a", "b"], "inputFiles": ["f", "g"]},
        ],
        "files": [{"id": "f", "sizeInBytes": 70}, {"id": "g", "sizeInBytes": 9}],
    },
    "execution": {
        "tasks": [
            {"id": "c", "runtimeInSeconds": 3, "coreCount": 4},
            {"id": "a", "runtimeInSeconds": 2},
            {"id": "b", "runtimeInSeconds": -1},
        ]
    },
}
EQUIVALENT_FILES = {
    "w.xml": DAX,
    "bare.dax.gz": DAX.replace(' xmlns="http://pegasus.isi.edu/schema/DAX"', ""),
    "no-extension": DAX,
    "old.json": json.dumps({"workflow": {"jobs": LEGACY_TASKS}}),
    "new.json": json.dumps({"workflow": SPECIFICATION_WORKFLOW}),
    "w.csv": "task,runtime_s,parents,cores,output_bytes\na,2,,,70\nb,-1,,,9\nc,3,a b,4,\n",
    "sheet.csv": "ID;Duration (ms);Depends on;Cores;Bytes\r\na;2000;-;1;70\r\nb;-1000;;1;9\r\nc;3000;a, b;4;0\r\n",
    "total.csv": "task,runtime,parents,cores,bytes\na,2,,,70\nb,-1,,,9\nc,3,a|b,4,\nTotal,4,,4,79\n",
    "lists.csv": "task,runtime,parents,cores,bytes\na,2,[],1,70\nb,-1,[],1,9\nc,3,\"['a', 'b']\",4,0\n",
}


def write_file(directory, name, text):
    (directory / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return directory / name


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_formats_give_equal_workflows(tmp_path, name):
    workflow, notes = read_workflow(write_file(tmp_path, name, EQUIVALENT_FILES[name]))
    assert (workflow.names, workflow.runtime_s.tolist(), workflow.cores.tolist()) == (
        ("a", "b", "c"),
        [2, 0, 3],
        [1, 1, 4],
    )
    assert np.c_[workflow.parent, workflow.child, workflow.size_bytes].tolist() == [[0, 2, 70], [1, 2, 9]]
    assert f"{name}: 1 negative runtime counted as zero, first that of 'b'." in notes


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("w.csv", "task,runtime,parents\nz,1,c\na,1,c\nb,1,a\nc,1,b\n", "cycle: a -> b -> c -> a. Remove"),
        ("w.csv", "task,runtime,parents\na,1,a\n", "cycle: a -> a"),
        ("w.csv", "task,runtime,parents\na,1,\nb,1,x\n", "line 3, column 'parents'.*'x', which is not a task"),
        ("w.csv", "task,runtime,parents\na,1,\na,2,\n", "line 3.*is duplicated"),
        ("w.csv", "task,runtime,parents\na,1e30,\n", "'a' has the runtime 1e\\+30"),
        ("w.csv", "task,runtime\na,1\n", "no column 'parents'"),
        ("w.xml", "<adag/>", "no tasks"),
        ("w.xml", "<html/>", "not a DAX"),
        ("w.xml", DAX[:-20], "not well-formed.*line 5"),
        ("w.xml", '<adag><job id="a"/></adag>', "runtime of 'a' is missing"),
        ("w.xml", '<adag><job id="a" runtime="nan"/></adag>', "not a number"),
        ("w.xml", '<adag><dax id="inner"/></adag>', "sub-workflow"),
        ("w.xml", DAX.replace('id="b"', 'id="a"').replace('ref="b"', 'ref="a"'), "two tasks are named 'a'"),
        ("w.xml", DAX.replace('child ref="c"', 'child ref="x"'), "'x', a child of 'a', is not a task"),
        ("w.xml", '<!DOCTYPE adag [<!ENTITY a "b">]><adag>&a;</adag>', "entities are not supported"),
        ("w.json", "{", "not valid JSON.*line 1"),
        ("w.json", "[]", "no 'workflow'"),
        ("w.json", '{"workflow": {"tasks": [3]}}', "'tasks' is not a list of objects"),
        ("w.json", json.dumps({"workflow": SPECIFICATION_WORKFLOW | {"execution": {}}}), "runtime of 'a' is missing"),
    ],
)
def test_invalid_workflow_error_names_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_workflow(write_file(tmp_path, name, text))


def test_repeated_file_and_spaced_task_names_are_read(tmp_path):
    path = write_file(tmp_path, "w.csv", 'task,runtime,parents\nget data,1,\nfit,1,get data\nplot,1,"get data;fit"\n')
    workflows, _ = read_workflows([path, path])
    assert list(workflows) == ["w", "w#2"] and workflows["w"].parent.tolist() == [0, 0, 1]


def test_public_workflows_load(shared):
    results = {path.name: read_workflow(path) for path in (shared / "data/workflows").glob("*/*")}
    assert len(results) >= 26 and all(len(workflow.parent) for workflow, _ in results.values())
    assert "57 negative runtimes" in results["Epigenomics_997.xml"][1][0]


def test_wfformat_versions_give_equal_schedules(shared):
    paths, schedules = list((shared / "data/workflows").glob("*/montage*-005d*")), set()
    for path in paths:
        workflow, _ = read_workflow(path)
        plan = schedule(Problem(workflow, [VmType(watts=1)], StepPower([0, 10, 30], [6, 2, 6]), 1e7), "heft").solution
        schedules.add(tuple(zip(workflow.names, plan.vm, plan.start_s, strict=True)))
    assert (len(paths), len(schedules)) == (5, 1)
