"""Damaged files and wild arguments get a clear error before they reach compiled code."""

import gzip
import random
import re

import numpy as np
import pytest
from stage_inputs import write_inputs

from flows import InputError, run_stage
from flows.ingest.formats.job_log import read_job_log
from flows.ingest.formats.workflow import read_workflow
from flows.run_config import configure_section_run
from flows.runner import ingest_inputs
from flows.site.site_file import read_site
from simcore.arrivals import Workload

SACCT = "JobID|Submit|Elapsed|TimelimitRaw|NNodes|ConsumedEnergy\n1|2027-01-01T00:00:00|1-00:10:00|2880|2|5.5M\n"
SAMPLES = {
    "jobs.swf": "; MaxProcs: 8\n; UnixStartTime: 9\n" + "1 0 5 60 2 -1 -1 2 100 -1 1 3 1 4 1 1 -1 -1\n" * 2,
    "jobs.txt": SACCT + "1.0|2027-01-01T00:00:00|10:00||2|1M\n",
    "flow.xml": '<adag><job id="a" runtime="5"><uses file="f" link="output" size="9"/></job>\n'
    '<job id="b" runtime="2" cores="2"/>\n<child ref="b"><parent ref="a"/></child></adag>',
    "flow.json": '{"workflow": {"tasks": [{"name": "a", "runtime": 5, "files": [{"name": "f", "size": 9}]},\n'
    '{"name": "b", "runtime": 2, "cores": 2, "parents": ["a"]}]}}',
}
INVALID_VALUES = [
    "",
    "-1",
    "0",
    "1e308",
    "1e-320",
    "nan",
    "9" * 400,
    "null",
    "[]",
    "{}",
    "\0",
    '"',
    "|",
    "\n",
    "\\ud800",
    "<a>",
]


def read_input(path, text):
    path.write_text(text)
    return read_job_log(path) if path.stem == "jobs" else read_workflow(path)[0]


@pytest.mark.parametrize("name", SAMPLES)
def test_corrupt_file_is_rejected_or_gives_valid_numbers(tmp_path, name):
    rng, text, messages = random.Random(0), SAMPLES[name], []
    for _ in range(60):
        word = rng.choice(list(re.finditer(r"[\w.]+", text)))
        try:
            result = read_input(tmp_path / name, text[: word.start()] + rng.choice(INVALID_VALUES) + text[word.end() :])
        except InputError as error:
            messages.append(str(error))
        else:
            numbers = result.jobs[["submit_s", "runtime_s", "limit_s"]] if "jobs" in name else result.runtime_s
            assert np.all((numbers >= 0) & (numbers <= 1e10))
    assert 0 < len(messages) < 60 and all(name in message for message in messages)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("jobs.txt", SACCT.replace("1-00", "9" * 400 + "-00"), "line 2, column 'Elapsed'"),
        ("flow.json", SAMPLES["flow.json"].replace('"a"', '"\\ud800"'), "not valid text"),
        ("flow.json", '{"workflow":' + "[" * 100_000, "nests"),
        ("flow.xml", "<adag>" + "<a>" * 101, "nest over 100"),
        ("flow.xml", '<!DOCTYPE adag [<!ENTITY e "a">]><adag><job id="&e;" runtime="1"/></adag>', "entities"),
    ],
    ids=lambda value: value[:20],
)
def test_error_message_names_cause(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read_input(tmp_path / name, text)


def test_sacct_header_may_contain_spaces(tmp_path):
    words = SACCT.replace("TimelimitRaw", "Timelimit Raw").replace("ConsumedEnergy", "Consumed Energy")
    job = read_input(tmp_path / "jobs.txt", words).jobs.iloc[0]
    assert (job["limit_s"], job["energy_j"]) == (2 * 86400, 5.5e6)


def test_compressed_file_over_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("flows.ingest.formats.workflow._MAX_BYTES", 1 << 20)
    (path := tmp_path / "flow.xml.gz").write_bytes(gzip.compress(bytes(2 << 20)))
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read_workflow(path)


@pytest.mark.parametrize("part", ["a.", '"a b".', "'a b' . "])
def test_deeply_nested_site_key_is_rejected(tmp_path, part):
    (path := tmp_path / "site.toml").write_text(part * 101 + "a = 1")
    with pytest.raises(InputError, match="nests over 100"):
        read_site(path)


def test_oversized_file_is_rejected_before_hashing(tmp_path, monkeypatch):
    with (path := tmp_path / "jobs.swf").open("wb") as file:
        file.truncate(3 << 30)  # sparse
    monkeypatch.setattr("flows.sources.hash_file", pytest.fail)
    with pytest.raises(InputError, match="limit of 2,048 MiB"):
        run_stage("batch", tmp_path / "run", jobs=path, nodes=1)


def test_too_many_shed_windows_are_rejected(tmp_path):
    slow = {"sleep_after": 0, "boot": 1e9, "shed_from": 100, "shed_for": 100, "shed_every": 600, "policy": "easy"}
    with pytest.raises(InputError, match="repeats more than"):
        run_stage("batch", tmp_path / "run", **write_inputs(tmp_path)["batch"], **slow, compare=False)


def test_topology_with_too_many_routes_is_rejected(tmp_path, monkeypatch):
    config = configure_section_run("services", write_inputs(tmp_path)["services"], tmp_path / "run", 0)
    monkeypatch.setattr("simcore.cluster.MAX_EXITS", 10)  # only now, as importing the engine sizes it by this
    with pytest.raises(InputError, match="table of routes"):
        ingest_inputs(config)


@pytest.mark.parametrize(
    "change",
    [
        {"counts": np.array([[1, -1]])},
        {"counts": np.array([[1.5, 1]])},
        {"step_s": np.nan},
        {"warm_up": -1},
        {"times_s": [np.array([0.5, 1e6])]},
        {"times_s": [np.array([0.5, np.nan])]},
        {"times_s": [np.array([1.5, 0.5])]},
        {"times_s": [np.array([0.5])]},
    ],
)
def test_workload_validates_arguments(change):
    valid = {"counts": np.array([[1, 1]]), "step_s": 1.0, "times_s": [np.array([0.5, 1.5])]}
    assert Workload(**valid).end_s == 2
    with pytest.raises(ValueError, match=next(iter(change))):
        Workload(**valid | change)
