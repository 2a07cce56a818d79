import gzip
import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from flows import InputError, inspect_file
from flows.ingest.formats.job_log import QUEUE_COLUMNS, JobLog, LogFormat, read_job_log
from flows.ingest.slurm import arrays
from flows.records import Record

DAY_S = 86400
MIDNIGHT_S = int(datetime(2027, 3, 1, tzinfo=UTC).timestamp())
SACCT_HEADER = "JobID|JobName|State|Submit|Eligible|Start|End|ElapsedRaw|TimelimitRaw|NNodes|ConsumedEnergyRaw\n"
SQUEUE_HEADER = "JOBID|NAME|STATE|SUBMIT_TIME|START_TIME|END_TIME|TIME|TIME_LIMIT|NODES|REASON\n"
DEFAULT_HEADER = "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)\n"


def format_time(time_s):
    return "Unknown" if time_s is None else f"{datetime.fromtimestamp(MIDNIGHT_S + time_s, UTC):%Y-%m-%dT%H:%M:%S}"


def format_sacct_row(job, state, submit, start=None, end=None, elapsed=0, limit=60, eligible="submit", energy=0):
    times = "|".join(map(format_time, (submit, submit if eligible == "submit" else eligible, start, end)))
    return f"{job}|app|{state}|{times}|{elapsed}|{limit}|2|{energy}\n"


def format_squeue_row(job, state, submit, start=None, elapsed="0:00", limit="1:00:00", reason="None"):
    times = "|".join(map(format_time, (submit, start, None if start is None else start + 3600)))
    return f"{job}|app|{state}|{times.replace('Unknown', 'N/A')}|{elapsed}|{limit}|2|{reason}\n"


def format_default_row(job, state, elapsed="0:00", reason="n[1-2]", name="app"):
    return f"{job:>18}      main {name:>8}      ann {state:>2} {elapsed:>10}      2 {reason}\n"


def format_json(command, is_recent):
    """Format job 1 (finished), array task 7_0 (running), the pending tasks 7_[1-2] and job 9 (held, unlimited)."""

    def wrap_number(value):
        if is_recent:
            return {
                "set": value not in (None, np.inf),
                "infinite": value == np.inf,
                "number": 0 if value in (None, np.inf) else value,
            }
        return None if value == np.inf else value

    def format_job(job, state, submit, eligible, start, end, elapsed, limit, array=0, task=None, tasks=""):
        submit, eligible, start, end = (
            0 if time is None else MIDNIGHT_S + time for time in (submit, eligible, start, end)
        )
        state = [state] if is_recent else state
        if command == "squeue":
            numbers = {"submit_time": submit, "eligible_time": eligible, "time_limit": limit, "node_count": 2}
            numbers |= {"start_time": start or MIDNIGHT_S + 9000, "end_time": end or MIDNIGHT_S + 12600}
            numbers |= {"array_job_id": array, "array_task_id": task}
            fields = {key: wrap_number(value) for key, value in numbers.items()}
            return {"job_id": job, "name": "app", "job_state": state, "array_task_string": tasks, **fields}
        times = {"submission": submit, "eligible": eligible, "start": start, "end": end, "elapsed": elapsed}
        return {
            "job_id": job,
            "name": "app",
            "state": {"current": state},
            "array": {"job_id": array, "task_id": wrap_number(task), "task": "0x6" if tasks else None},
            "allocation_nodes": 2 if start else 0,
            "time": {**times, "limit": wrap_number(limit)},
            "tres": {
                "allocated": [{"type": "energy", "count": elapsed * 600}],
                "requested": [{"type": "node", "count": 2}],
            },
        }

    jobs = [
        format_job(1, "COMPLETED", 0, 0, 100, 400, 300, 90),
        format_job(8, "RUNNING", 500, 500, 600, None, 400, 60, array=7, task=0),
        format_job(7, "PENDING", 500, 500, None, None, 0, 60, array=7, tasks="1-2%1"),
        format_job(9, "PENDING", 1000, None, None, None, 0, np.inf),
    ]
    return json.dumps({"jobs": jobs, "errors": []}, indent=2)


FINISHED = SACCT_HEADER + format_sacct_row(1, "COMPLETED", 0, 100, 1000, 900, limit=120)


@pytest.fixture
def read_log(tmp_path):
    def write_file(name, text):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return tmp_path / name

    def read_files(text, queue=None, name="jobs.txt", **options):
        return read_job_log(write_file(name, text), LogFormat(**options), None, queue and write_file("queue.gz", queue))

    return read_files


def list_queue(log, *columns):
    rows = log.queue[list(columns or ("job", "submit_s", "start_s", "limit_s"))].astype(object)
    return rows.where(rows.notna(), None).to_numpy().tolist()


def test_sacct_lists_running_and_pending_jobs(read_log):
    log = read_log(
        FINISHED
        + format_sacct_row(2, "RUNNING", 50, 700, 4300, elapsed=500, eligible=600, energy=300_000)
        + format_sacct_row(3, "PENDING", 60, eligible=5000)
        + format_sacct_row(4, "PENDING", 70, eligible=None)
        + format_sacct_row(5, "CANCELLED by 0", 80, None, 90, eligible=9000)
    )
    assert log.end_s == 1200
    assert log.jobs[["job", "submit_s", "runtime_s"]].to_numpy().tolist() == [["1", 0, 900], ["2", 600, 500]]
    assert list_queue(log) == [["2", 600, 700, 3600], ["3", 5000, None, 3600], ["4", np.inf, None, 3600]]
    assert log.queue["node_w"][0] == 300
    assert (log.dropped_rows["job"].tolist(), log.row_count) == (["5"], 5)


@pytest.mark.parametrize(
    ("text", "end_s"),
    [
        (FINISHED, 1000),
        (FINISHED + format_sacct_row(2, "CANCELLED", 10, None, 2000), 2000),
        (FINISHED + format_sacct_row(2, "PENDING", 3000), 3000),
        ("job,submit_s,runtime_s,nodes\na,10,100,1\nb,20,5,1\n", 100),
        ("job,submit_s,start,runtime_s,nodes\na,10,50,100,1\n", 140),
        ("1 10 40 100 1 -1 -1 1 200 -1 1 1 1 1 1 1 -1 -1\n2 20 -1 5 1 -1 -1 1 200 -1 1 1 1 1 1 1 -1 -1\n", 140),
    ],
)
def test_now_is_latest_recorded_time(read_log, text, end_s):
    assert read_log(text).end_s == end_s


def test_squeue_estimates_do_not_advance_now(read_log):
    log = read_log(
        SQUEUE_HEADER
        + format_squeue_row(1, "RUNNING", 0, 100, "5:00")
        + format_squeue_row(2, "PENDING", 10, 9000, reason="Resources")
        + format_squeue_row(3, "PENDING", 20, 8000, reason="BeginTime")
        + format_squeue_row(4, "PENDING", 30, reason="Dependency")
        + format_squeue_row(5, "PD", 40, reason="JobHeldUser")
    )
    assert log.end_s == 400
    assert list_queue(log, "submit_s", "start_s") == [
        [0, 100],
        [10, None],
        [8000, None],
        [np.inf, None],
        [np.inf, None],
    ]


@pytest.mark.parametrize("state", ["R", "S", "CF", "CG", "ST", "SUSPENDE", "COMPLETI", "CONFIGURING", "STOPPED"])
def test_state_holds_nodes(read_log, state):
    log = read_log(DEFAULT_HEADER.replace(" ST ", " STATE ") + format_default_row(1, state, "1:40"))
    assert (log.end_s, list_queue(log, "start_s", "nodes")) == (100, [[0, 2]])


def test_suspension_extends_time_limit(read_log):
    log = read_log(FINISHED + format_sacct_row(2, "SUSPENDED", 0, 100, elapsed=200))
    assert list_queue(log) == [["2", 0, 100, 3600 + 700]]
    job = {"job_id": 2, "node_count": 1, "time_limit": 60, "pre_sus_time": 200, "suspend_time": MIDNIGHT_S + 800}
    job |= {"submit_time": MIDNIGHT_S, "start_time": MIDNIGHT_S + 100}
    for state, runtime_s, limit_s in [("SUSPENDED", 200, 3600 + 700), ("RUNNING", 400, 3600 + 500)]:
        later_job = job | {"job_id": 3, "job_state": "PENDING", "submit_time": MIDNIGHT_S + 1000}
        log = read_log(json.dumps({"jobs": [job | {"job_state": state}, later_job]}))
        assert (log.jobs["runtime_s"][0], log.queue["limit_s"][0]) == (runtime_s, limit_s)


@pytest.mark.parametrize("is_recent", [False, True])
@pytest.mark.parametrize("command", ["sacct", "squeue"])
def test_json_schemas_give_same_jobs(read_log, command, is_recent):
    log = read_log(format_json(command, is_recent), name="jobs.json.gz", time_zone="Asia/Tokyo")
    assert (log.origin_s, log.end_s, log.clock.offset_s, log.row_count) == (MIDNIGHT_S, 1000, 9 * 3600, 4)
    assert log.jobs[["job", "runtime_s", "nodes"]].to_numpy().tolist() == [["1", 300, 2], ["7_0", 400, 2]]
    assert list_queue(log) == [
        ["7_0", 500, 600, 3600],
        ["7_1", 500, None, 3600],
        ["7_2", 500, None, 3600],
        ["9", np.inf, None, 5400],
    ]
    np.testing.assert_array_equal(log.jobs["node_w"], 300 if command == "sacct" else np.nan)


def test_completing_flag_overrides_final_state(read_log):
    job = {"job_id": 2, "job_state": ["CANCELLED", "COMPLETING"], "node_count": 1, "submit_time": MIDNIGHT_S}
    assert list_queue(read_log(json.dumps({"jobs": [job | {"start_time": MIDNIGHT_S + 5}]})), "start_s") == [[5]]


@pytest.mark.parametrize(
    ("job", "tasks", "is_truncated"),
    [
        ("34_[1-3]", [1, 2, 3], False),
        ("34_[1-9:2%4]", [1, 3, 5, 7, 9], False),
        ("34_[0,4-5,9]", [0, 4, 5, 9], False),
        ("34_[1-2%1", [1, 2], False),
        ("34_[1,3,5,1", [1, 3, 5], True),
        ("34_[1,3,...]", [1, 3], True),
    ],
)
def test_pending_array_expands_to_tasks(read_log, job, tasks, is_truncated):
    log = read_log(DEFAULT_HEADER + format_default_row(job, "PD", reason="(Resources)"))
    assert log.queue["job"].tolist() == [f"34_{task}" for task in tasks]
    assert (log.row_count, any("truncates" in text for text in log.warnings)) == (1, is_truncated)


def test_array_task_limit_covers_all_arrays(read_log, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_ARRAY_TASKS", 5)
    text = DEFAULT_HEADER + format_default_row("1_[1-3]", "PD")
    assert len(read_log(text + format_default_row("2_[1-2]", "PD")).queue) == 5
    with pytest.raises(InputError, match=r"job 2_\[1-3\].*limit of 5 tasks"):
        read_log(text + format_default_row("2_[1-3]", "PD"))


@pytest.mark.parametrize("is_swapped", [False, True])
def test_job_in_both_files_takes_newer_state(read_log, is_swapped):
    older = SQUEUE_HEADER + format_squeue_row(1, "RUNNING", 0, 100, "5:00") + format_squeue_row(2, "PENDING", 10)
    older += format_squeue_row(3, "RUNNING", 20, 200, "3:20") + format_squeue_row(4, "RUNNING", 30, 300, "1:40")
    newer = FINISHED + format_sacct_row(2, "RUNNING", 10, 900, elapsed=100)
    newer += format_sacct_row(3, "RUNNING", 20, 200, elapsed=800, limit=90)
    newer += format_sacct_row(4, "REQUEUED", 30, 300, 500, 200) + format_sacct_row(4, "PENDING", 500)
    log = read_log(older, newer) if is_swapped else read_log(newer, older)
    assert list_queue(log) == [["3", 20, 200, 5400], ["2", 10, 900, 3600], ["4", 500, None, 3600]]
    assert log.jobs[["job", "runtime_s"]].to_numpy().tolist() == [["1", 900], ["2", 100], ["3", 800], ["4", 200]]
    assert (len(log.dropped_rows), log.row_count) == (4, 9)


def test_finished_job_in_both_files_counts_once(read_log):
    log = read_log(format_json("squeue", True), format_json("sacct", False))
    assert log.jobs[["job", "node_w"]].to_numpy().tolist() == [["1", 300], ["7_0", 300]]
    assert log.queue["job"].tolist() == ["7_0", "7_1", "7_2", "9"]


def test_concatenated_exports_count_job_once(read_log):
    log = read_log(SACCT_HEADER + format_sacct_row(1, "RUNNING", 0, 100, elapsed=50) + FINISHED)
    assert (log.jobs["runtime_s"].tolist(), len(log.queue)) == ([900], 0)


@pytest.mark.parametrize(
    "queue",
    [
        format_json("squeue", True),
        SQUEUE_HEADER + format_squeue_row("7_0", "R", 500, 600, "6:40") + format_squeue_row("7_[1-2]", "PD", 500),
        DEFAULT_HEADER + format_default_row("7_0", "R", "6:40") + format_default_row("7_[1-2]", "PD"),
    ],
)
def test_array_task_matches_its_raw_id(read_log, queue):
    text = FINISHED + format_sacct_row(8, "RUNNING", 500, 600, elapsed=400) + format_sacct_row(7, "PENDING", 500)
    log = read_log(text.replace("JobID", "JobIDRaw"), queue, time_zone="UTC")
    assert sorted(set(log.queue["job"]) - {"9"}) == ["7_0", "7_1", "7_2"]
    assert log.queue["job"].is_unique
    assert log.jobs["runtime_s"].tolist() == [900, 400]


def test_running_job_of_older_file_runs_until_its_limit(read_log):
    text = FINISHED + format_sacct_row(2, "RUNNING", 0, 900, elapsed=100, limit=600)
    text += format_sacct_row(3, "RUNNING", 0, 900, elapsed=100, limit=10)
    log = read_log(text, SQUEUE_HEADER + format_squeue_row(4, "PENDING", 5000))
    assert list_queue(log, "job", "limit_s") == [["2", 36000], ["4", 3600]]
    assert log.jobs["runtime_s"].tolist() == [900, 4100, 100]
    assert "omits 1 running job" in log.warnings[0]


def test_default_squeue_takes_now_from_log(read_log):
    queue = DEFAULT_HEADER + format_default_row(5, "R", "10:00", name="a 1 R")
    queue += format_default_row(6, "PD", reason="(ReqNodeNotAvail, Reserved for maintenance)")
    queue += format_default_row(1, "R", "14:00")
    log = read_log(FINISHED, queue)
    assert (log.end_s, log.clock.is_dated, log.queue["name"][0]) == (1000, True, "a 1 R")
    assert list_queue(log) == [["5", 400, 400, 600 + DAY_S], ["6", 1000, None, 7200]]
    assert list_queue(read_log(FINISHED, queue, default_limit="4h"), "limit_s") == [[600 + 14400], [14400]]


def test_default_squeue_completes_job_of_log(read_log):
    text = FINISHED + format_sacct_row(2, "RUNNING", 0, 900, elapsed=100, energy=60_000)
    log = read_log(text, DEFAULT_HEADER + format_default_row(2, "R", "5:00"))
    assert (log.end_s, list_queue(log), log.queue["node_w"][0]) == (1200, [["2", 0, 900, 3600]], 300)


def test_long_squeue_layout_has_limits(read_log):
    log = read_log(
        "Mon Mar 01 10:00:00 2027\n"
        "  JOBID PARTITION     NAME     USER    STATE       TIME TIME_LIMI  NODES NODELIST(REASON)\n"
        "      1      main      app      ann  RUNNING 1-00:00:00 2-00:00:00      2 n[1-2]\n"
        "      2      main      app      ann  RUNNING       0:00     30:00      2 n[3-4]\n"
    )
    assert list_queue(log) == [["1", 0, 0, 2 * DAY_S], ["2", DAY_S, DAY_S, 1800]]
    assert (log.jobs["job"].tolist(), len(log.dropped_rows)) == (["1"], 0)


@pytest.mark.parametrize(
    ("limit", "remaining_s", "is_assumed"),
    [("UNLIMITED", 3 * DAY_S, True), ("Partition_Limit", 3 * DAY_S, True), (60, 3 * DAY_S, True), (4320, 300, False)],
)
def test_running_job_never_ends_before_now(read_log, limit, remaining_s, is_assumed):
    log = read_log(FINISHED + format_sacct_row(2, "RUNNING", 0, 0, elapsed=3 * DAY_S, limit=limit))
    assert list_queue(log, "limit_s", "is_limit_assumed") == [[3 * DAY_S + remaining_s, is_assumed]]


def test_finished_steps_do_not_give_power_of_running_job(read_log):
    text = format_sacct_row(2, "RUNNING", 0, 0, elapsed=1000) + format_sacct_row(
        "2.0", "COMPLETED", 0, 0, 9, 9, energy=90
    )
    assert list_queue(read_log(SACCT_HEADER + text), "node_w") == [[None]]


def test_text_beside_json_requires_time_zone(read_log):
    with pytest.raises(InputError, match=r"no zone.*Set time_zone") as error:
        read_log(FINISHED, format_json("squeue", True))
    assert (error.value.file.name, error.value.setting) == ("jobs.txt", "time_zone")
    with pytest.raises(InputError, match="differs from the log's by 1 h"):
        read_log(FINISHED, format_json("squeue", True), time_zone="Europe/Berlin")
    local_text = FINISHED.replace("T00:", "T01:")
    assert read_log(local_text, format_json("squeue", True), time_zone="Europe/Berlin").origin_s == MIDNIGHT_S


def test_end_in_repeated_hour_is_accepted(read_log):
    rows = [
        "JobID|Submit|Start|End|ElapsedRaw|NNodes",
        "1|2026-10-25T01:00:00|2026-10-25T01:30:00|2026-10-25T02:30:00|7200|1",
    ]
    assert read_log("\n".join(rows), time_zone="Europe/Berlin").end_s == 9000


@pytest.mark.parametrize("queue", [DEFAULT_HEADER, SQUEUE_HEADER, '{"jobs": []}'])
def test_empty_queue_is_valid(read_log, queue):
    log = read_log(FINISHED, queue)
    assert (len(log.jobs), len(log.queue), log.end_s) == (1, 0, 1000)


class StoredLog(Record):
    log: JobLog


def test_frames_keep_dtypes_in_round_trip(read_log):
    full = read_log(format_json("sacct", True))
    pending = read_log(SACCT_HEADER + format_sacct_row(1, "PENDING", 0, eligible=None))
    assert (len(pending.jobs), pending.end_s, pending.origin_s) == (0, 0, MIDNIGHT_S)
    assert pending.jobs.dtypes.equals(full.jobs.dtypes)
    swf = "1 10 40 100 1 -1 -1 1 200 -1 1 1 1 1 1 1 -1 -1\n"
    for log in (full, pending, read_log(swf), read_log(swf, DEFAULT_HEADER + format_default_row(1, "R", "0:05"))):
        stored = StoredLog.model_validate_json(StoredLog(log=log).model_dump_json()).log
        pd.testing.assert_frame_equal(stored.queue, log.queue)
        assert stored.queue.dtypes.equals(full.queue.dtypes)
        assert tuple(stored.queue) == QUEUE_COLUMNS
    assert list_queue(log, "job", "start_s") == [["1", 135]]


@pytest.mark.parametrize("row", ["b,{0},{0},1", "b,0,{0},1", "b,1,1,{0}"])
def test_span_limit_is_30_years(read_log, row):
    text = "job,submit_s,start,runtime_s,nodes\n" + "a,0,0,1,1\n" * 2 + row + ",1\n"
    limit_s = 10_957.5 * DAY_S
    assert read_log(text.format(int(limit_s) - 1)).end_s == limit_s
    with pytest.raises(InputError, match="job a to the last time of job b; the limit is 30 years"):
        read_log(text.format(int(limit_s)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"jobs": [{"job_id"', "not valid JSON"),
        ('{"nodes": []}', "no list 'jobs'"),
        ('{"jobs": []}', "has no jobs"),
        ('{"jobs": [], "errors": [{"error": "Connection refused"}]}', "Connection refused"),
        ('{"jobs": [{"job_id": 1, "job_state": "PENDING", "submit_time": "x"}]}', r"jobs\[0\].submit_time"),
        ('{"jobs": [7]}', r"jobs\[0\]"),
        (DEFAULT_HEADER + format_default_row(1, "R") + "  2 main", "line 3: The row does not match"),
        (DEFAULT_HEADER + format_default_row("1_[5-2]", "PD"), "'5-2' is not a range"),
        (DEFAULT_HEADER + format_default_row("1_[1-9999999999]", "PD"), "limit of 1,000,000 tasks"),
    ],
)
def test_invalid_export_error_names_cause(read_log, text, message):
    with pytest.raises(InputError, match=message):
        read_log(text)


@pytest.mark.parametrize(
    ("name", "text", "counts", "now"),
    [
        ("a.json", format_json("sacct", True), (1, 3), "2027-03-01T00:16:40+00:00"),
        ("a.out", format_json("squeue", False), (1, 3), "2027-03-01T00:16:40+00:00"),
        ("a.txt", SQUEUE_HEADER + format_squeue_row("1_[1-2]", "PENDING", 60, 900), (0, 2), "2027-03-01T00:01:00"),
        ("a.txt", DEFAULT_HEADER + format_default_row(1, "R", "1:40"), (1, 0), 100),
    ],
    ids=["sacct-json", "squeue-json", "squeue-parsable", "squeue-default"],
)
def test_inspect_shows_queue_and_now(tmp_path, joulery, name, text, counts, now):
    (tmp_path / name).write_text(text)
    figures = inspect_file(tmp_path / name).figures
    assert ((figures["running_jobs"], figures["pending_jobs"]), figures["now"]) == (counts, now)
    assert str(now).replace("T", " ") in joulery("inspect", tmp_path / name).out.partition("Now")[2]


@pytest.mark.parametrize("queue_name", ["sacct.json", "squeue.txt", "squeue-parsable.txt", "squeue.json"])
def test_real_slurm_exports_agree(shared, queue_name):
    samples = shared / "slurm" / "samples"
    log = read_job_log(samples / "sacct.txt", LogFormat(time_zone="UTC"), None, samples / queue_name)
    assert log.clock.format_times([log.origin_s + log.end_s])[0] == "2027-01-06T06:15:38+00:00"
    assert sorted(list_queue(log, "job", "nodes")) == [["33", 2], ["34_1", 8], ["34_2", 8], ["34_3", 8]]
    assert (len(log.jobs), log.end_s - log.queue["start_s"][0], log.queue["limit_s"][0]) == (18, 3, 300)
