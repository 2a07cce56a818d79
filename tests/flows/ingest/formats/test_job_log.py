import gzip

import numpy as np
import pytest

from flows.errors import InputError
from flows.ingest.formats.job_log import LogFormat, read_job_log

SACCT = """JobID|JobName|State|Submit|Elapsed|Timelimit|NNodes|ConsumedEnergy
1|a|b|COMPLETED|2027-01-01T00:00:10|1-00:00:01|2-00:00:00|1K|0
1.batch|batch|COMPLETED|2027-01-01T00:00:10|1-00:00:01||1|5K
1.0|step|COMPLETED|2027-01-01T00:00:10|10:00||1K|1.5M
1.1|step|COMPLETED|2027-01-01T00:10:10|10:00||1K|0.5M
2|"x|CANCELLED by 7|2027-01-01T00:00:00|01:30.500|UNLIMITED|2|18100
3|c|CANCELLED by 7|2027-01-01T00:00:20|00:00:00|Partition_Limit|1|0
4|d|RUNNING|2027-01-01T00:00:30|00:05:00|01:00:00|1|0
JobID|JobName|State|Submit|Elapsed|Timelimit|NNodes|ConsumedEnergy
2|"x|CANCELLED by 7|2027-01-01T00:00:00|01:30.500|UNLIMITED|2|18100
5|e|REQUEUED|2027-01-01T00:01:00|00:00:10|30:00|1|0
5|e|COMPLETED|2027-01-01T00:02:00|00:00:20|30:00|1|0
6|f|COMPLETED|Unknown|00:00:20|30:00|1|0
"""
FIXED = """       JobID              Submit ElapsedRaw TimelimitRaw  AllocTRES
------------ ------------------- ---------- ------------ ----------
7            2027-01-01T00:00:00        100            5     node=3
7.batch      2027-01-01T00:00:00        100                  node=1
"""


def format_swf_row(job, submit, run, allocated, requested, limit, status=1):
    return f" {job} {submit} -1 {run} {allocated} -1 -1 {requested} {limit} -1 {status} 1 1 -1 -1 -1 -1 -1\n"


@pytest.fixture
def read_log(tmp_path):
    def read_content(text, name="jobs.txt", nodes=None, **options):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return read_job_log(tmp_path / name, LogFormat(**options), nodes)

    return read_content


@pytest.mark.parametrize("ending", ["\n", "\r\n", "|\n"])
def test_raw_sacct_export_accounts_for_every_row(read_log, ending):
    log = read_log(SACCT.replace("\n", ending))
    assert log.jobs[["job", "name", "submit_s", "runtime_s", "limit_s", "nodes"]].to_numpy().tolist() == [
        ["2", '"x', 0, 90.5, 3600, 2],
        ["1", "a|b", 10, 86401, 172800, 1024],
        ["4", "d", 30, 300, 3600, 1],
        ["5", "e", 60, 10, 1800, 1],
        ["5", "e", 120, 20, 1800, 1],
    ]
    np.testing.assert_array_equal(log.jobs["energy_j"], [18100, 2e6, np.nan, np.nan, np.nan])
    assert log.dropped_rows["reason"].value_counts().to_dict() == {
        "it is a step of a job": 3,
        "it has no runtime": 1,
        "it repeats the header": 1,
        "it repeats an earlier row": 1,
        "it has no submission time": 1,
    }


def test_fixed_width_layout_is_parsed(read_log):
    assert read_log(FIXED).jobs[["runtime_s", "limit_s", "nodes"]].to_numpy().tolist() == [[100, 300, 3]]


def test_steps_and_running_jobs_are_recognized_without_slurm_headers(read_log):
    rows = ["job_id,submit,end,elapsed,nodes", "7,0,9,9,1", "7.batch,0,9,9,1", "7.0,0,9,9,1", "8,0,Unknown,5,1"]
    log = read_log("\n".join(rows), "jobs.csv")
    assert (log.jobs["job"].tolist(), log.queue["job"].tolist()) == (["7", "8"], ["8"])


def test_generic_table_converts_units(read_log):
    log = read_log("job;submit_s;runtime (h);limit (h);nodes\n1.a;5;0,5;2;3\n", "jobs.csv")
    assert log.jobs[["job", "runtime_s", "limit_s", "nodes"]].to_numpy().tolist() == [["1.a", 1800, 7200, 3]]


@pytest.mark.parametrize(("nodes", "sizes"), [(4, [1, 2, 1]), (32, [8, 9, 1])])
def test_swf_converts_processors_and_fills_limits(read_log, nodes, sizes):
    rows = [(1, 50, 10, 8, 4, 60), (2, 60, 7300, -1, 9, -1), (2, 60, 5, 9, -1, -1, 2), (3, 70, -1, 1, 1, 9)]
    text = (
        "; MaxNodes: 4\n; MaxProcs: 32\n\n"
        + "".join(format_swf_row(*row) for row in [*rows, (4, 80, 5, 1, 1, -1)])
        + "5 90"
    )
    log = read_log(text, "log.swf.gz", nodes)
    assert log.jobs["nodes"].tolist() == sizes
    assert log.jobs["submit_s"].tolist() == [0, 10, 30]
    assert log.jobs["limit_s"].tolist() == [60, 10800, 10800]
    assert len(log.dropped_rows) == 3
    assert "longest runtime" in log.limits["stand_in"]
    assert read_log(text, "log.swf", default_limit="4h").jobs["limit_s"].tolist() == [60, 14400, 14400]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (";x\n" + format_swf_row(1, 0, 5, 1, 1, 9) + format_swf_row(2, 0, "ten", 1, 1, 9), "line 3, column 'run time'"),
        (format_swf_row(1, 0, 0, 1, 1, 9), "No row is a job that ran; most common reason: it has no runtime"),
        (SACCT.replace("00:05:00", "soon"), "line 8, column 'Elapsed': 'soon'"),
        (SACCT + "9|g|COMPL", "line 14: 3 values"),
        (SACCT.replace("NNodes", "NCPUS"), "no column 'NNodes'"),
        (FIXED.replace("  100 ", "1.800 "), "'1.800' is not a whole number"),
        (SACCT.splitlines()[0], "has no jobs"),
    ],
)
def test_invalid_log_error_names_cause(read_log, text, message):
    with pytest.raises(InputError, match=message):
        read_log(text)


@pytest.mark.parametrize(
    ("name", "rows", "jobs"),
    [
        ("NASA-iPSC-1993-3.1-cln.swf.gz", 18239, 18239 - 173),
        ("nrel_eagle_sample.csv", 1000, 959),
        ("sacct/slurm2sql_steps.csv", 5, 2),
        ("sacct/xdmod_phillips.log", 4285, 4024),
        ("sacct/archer2/CASTEP_DNA_energy.200GHz.202302071913", 4, 1),
    ],
)
def test_public_log_accounts_for_every_row(shared, name, rows, jobs):
    log = read_job_log(shared / "data" / "jobs" / name)
    assert (len(log.jobs), len(log.dropped_rows)) == (jobs, rows - jobs)
