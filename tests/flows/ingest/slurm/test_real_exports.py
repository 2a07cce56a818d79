import random
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from flows.errors import InputError
from flows.ingest.formats.job_log import LogFormat, read_job_log
from flows.input_file import FileOptions, attach_options
from flows.inspection import inspect_file

SUBMIT = "2027-01-13T10:00:00"


@pytest.fixture
def read_log(tmp_path):
    def read_lines(lines, name="jobs.txt", **options):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return read_job_log(attach_options(tmp_path / name, FileOptions(**options)))

    return read_lines


def format_fixed_width(widths, rows):
    """Format as sacct does: pad by bytes, truncate strings with a +, and let durations overflow."""

    def format_cell(name, value):
        text, width = str(value), widths[name]
        if name in ("JobID", "JobIDRaw", "JobName", "AllocTRES") and len(text) > width:
            text = text[: width - 1] + "+"
        padding = " " * (width - len(text.encode()))
        return text + padding if name.startswith("JobID") else padding + text

    lines = [list(widths), ["-" * width for width in widths.values()], *rows]
    return [" ".join(map(format_cell, widths, line[: len(widths)], strict=True)) + " " for line in lines]


def format_elapsed(seconds):
    days, seconds = divmod(seconds, 86400)
    return f"{f'{days}-' if days else ''}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("sacct-dst", {"submit_s": [0, 4800, 33600]}),
        ("sacct-fixed-overflow", {"nodes": [128, 1, 4]}),
        ("sacct-fixed-long", {"runtime_s": [867600, 3600], "limit_s": [172800, 7200]}),
        ("sacct-fixed-steps", {"job": ["12345678_100", "12345679_10"]}),
        ("sacct-pipe", {"nodes": [4, 2]}),
        ("sacct-suspended", {"runtime_s": [3600]}),
        ("sacct-tres-energy", {"node_w": [500, 500]}),
        ("sacct-energy-p", {"node_w": [500, np.nan]}),
        ("job-columns", {"runtime_s": [600] * 4, "nodes": [2] * 4, "partition": [""] * 4}),
    ],
)
def test_case_has_expected_jobs(shared, case, expected):
    (path,) = (shared / "cases" / "files" / case).iterdir()
    jobs = read_job_log(path, LogFormat(time_zone="Europe/Berlin")).jobs
    np.testing.assert_equal({name: jobs[name].tolist() for name in expected}, expected)
    assert inspect_file(path).format == "jobs"


@pytest.mark.parametrize("seed", range(24))
def test_random_layout_and_zone_round_trip(read_log, seed):
    rng = random.Random(seed)
    zone, transition = rng.choice([("Europe/Berlin", (2026, 10, 25, 1)), ("America/New_York", (2026, 11, 1, 6))])
    origin_s = datetime(*transition, tzinfo=UTC).timestamp() - 7200
    widths = {"JobID": 12, "JobName": 10, "State": 10, "Submit": 19, "Start": 19, "End": 19, "Elapsed": 10}
    widths |= {"CPUTime": 10, "NNodes": 8, "ConsumedEnergyRaw": 17, "Partition": 10, "Comment": 14}
    widths = dict(rng.sample(list(widths.items()), len(widths)))
    rows, expected = [], []
    for index in range(20):
        runtime_s, nodes, partition = rng.choice([60, 1800, 3000, 1_000_000]), rng.randint(1, 200), "ab"[index % 2]
        offsets_s = {"Submit": 0, "Start": (wait_s := rng.randrange(3000)), "End": wait_s + runtime_s}
        row = {
            name: f"{datetime.fromtimestamp(origin_s + 700 * index + offset_s, ZoneInfo(zone)):%Y-%m-%dT%H:%M:%S}"
            for name, offset_s in offsets_s.items()
        }
        row |= {"JobID": index + 1, "State": "COMPLETED", "NNodes": nodes, "Partition": partition}
        row |= {"Elapsed": format_elapsed(runtime_s), "CPUTime": format_elapsed(runtime_s * nodes)}
        row |= {"ConsumedEnergyRaw": 300 * runtime_s * nodes, "JobName": "é x", "Comment": ""}
        if index > 1:
            row[rng.choice(["JobName", "Comment"])] = rng.choice(["x | y", "x||", "ü"])
        rows.append([row[name] for name in widths])
        expected.append([700 * index, runtime_s, nodes, 300, partition])
    lines = format_fixed_width(widths, rows) if seed % 2 else ["|".join(map(str, row)) for row in [widths, *rows]]
    log = read_log(lines, time_zone=zone)
    assert log.origin_s == origin_s
    assert log.jobs[["submit_s", "runtime_s", "nodes", "node_w", "partition"]].to_numpy().tolist() == expected


def test_elapsed_resolves_repeated_hour(read_log):
    lines = [
        "JobID|Submit|Start|End|ElapsedRaw|NNodes",
        "1|2026-10-25T01:00:00|2026-10-25T01:00:00|2026-10-25T02:10:00|7800|1",
    ]
    assert read_log(lines, time_zone="Europe/Berlin").end_s == 7800
    assert "Set time_zone" in read_log(lines).warnings[0]
    lines.append("2|2026-10-25T02:30:00|2026-10-25T02:30:00|2026-10-25T02:40:00|600|1")
    assert "1 job had a time in the repeated hour" in read_log(lines, time_zone="Europe/Berlin").warnings[0]


def test_nonexistent_time_is_rejected(read_log):
    lines = ["JobID|Submit|ElapsedRaw|NNodes", "1|2026-03-29T02:30:00|60|1"]
    with pytest.raises(InputError, match=r"line 2.*nonexistent"):
        read_log(lines, time_zone="Europe/Berlin")
    assert read_log(lines, time_zone="UTC").origin_s == datetime(2026, 3, 29, 2, 30, tzinfo=UTC).timestamp()


def test_truncated_ids_are_classified(read_log):
    widths = {"JobID": 12, "JobName": 10, "Submit": 19, "ElapsedRaw": 10, "NNodes": 8, "ConsumedEnergyRaw": 17}
    steps = [("", "a", 0), (".batch", "batch", 50), (".0", "x", 40), (".1", "x", 30)]
    rows = [
        [f"12345678_{task}{suffix}", name, SUBMIT, 60, 1, energy_j, "" if suffix else "01:00:00"]
        for task in (10000, 10001)
        for suffix, name, energy_j in steps
    ]
    with pytest.raises(InputError, match="could be a job or a step"):
        read_log(format_fixed_width(widths, rows))
    assert read_log(format_fixed_width(widths | {"Timelimit": 10}, rows)).jobs["energy_j"].tolist() == [70, 70]
    assert read_log(format_fixed_width(widths | {"JobID": 40}, rows)).jobs["energy_j"].tolist() == [70, 70]


def test_separator_between_untyped_fields_is_resolved_or_rejected(read_log):
    header, suffix = "JobID|JobName|User|SubmitLine|Submit|ElapsedRaw|NNodes", f"{SUBMIT}|60|1"
    lines = [header, f"1|a|b|ann|run|{suffix}", f"2|a|ann|cat | run|{suffix}"]
    with pytest.raises(InputError, match=r"line 2.*JobName or SubmitLine"):
        read_log(lines)
    jobs = read_log([*lines, f"3|a|ann|run|{suffix}"]).jobs
    assert (jobs["name"].tolist(), set(jobs["user"])) == (["a|b", "a", "a"], {"ann"})


def test_where_selects_steps_with_their_job(read_log):
    rows = [("1", "cpu", 0), ("1.0", "", 10), ("2", "gpu", 0), ("2.0", "", 20)]
    lines = ["JobID|Partition|ConsumedEnergyRaw|Submit|ElapsedRaw|NNodes"]
    lines += [f"{job}|{partition}|{energy_j}|{SUBMIT}|60|1" for job, partition, energy_j in rows]
    log = read_log(lines, where={"Partition": "gpu"})
    assert (log.jobs[["job", "energy_j"]].to_numpy().tolist(), log.row_count) == ([["2", 20]], 2)
    with pytest.raises(InputError, match="line 5"):
        read_log([*lines[:-1], lines[-1].replace("|60|", "|x|")], where={"Partition": "gpu"})


def test_swf_applies_where_and_columns(read_log):
    lines = [f"{job} 0 -1 9 4 -1 -1 3 60 -1 1 1 1 -1 {job} -1 -1 -1" for job in (1, 2)]
    assert read_log(lines, where={"queue": "2"}).jobs[["job", "nodes"]].to_numpy().tolist() == [[2, 4]]
    assert read_log(lines, columns={"nodes": "requested processors"}).jobs["nodes"].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("lines", "column", "expected"),
    [
        (["JobID|Submit|ElapsedRaw|Hosts", f"1|{SUBMIT}|60|3"], "nodes", 3),
        (["job,submit_s,length,nodes", "1,0,60,3"], "runtime_s", 60),
        (["job,submit_s,runtime_s,nodes,energy", "1,0,60,3,900"], "energy_j", 900),
        (["job,submit_s,runtime_s,nodes,time_limit", "1,0,600,3,20"], "limit_s", 1200),
    ],
)
def test_fix_resolves_error(read_log, lines, column, expected):
    with pytest.raises(InputError) as error:
        read_log(lines)
    assert read_log(lines, **error.value.fix).jobs[column].tolist() == [expected]


def test_units_come_from_option_and_recorded_times(read_log):
    jobs = read_log(["job,submit_s,start_s,end_s,duration,nodes,energy", "1,0,0,60,60000,1,2"], unit="Wh").jobs
    assert jobs[["runtime_s", "energy_j"]].to_numpy().tolist() == [[60, 7200]]


def test_tres_suffixes_and_truncation(read_log):
    lines = ["JobID|Submit|ElapsedRaw|AllocTRES", f"1|{SUBMIT}|60|cpu=8,energy=1.50M,node=2K"]
    assert read_log(lines).jobs[["nodes", "energy_j"]].to_numpy().tolist() == [[2048, 1.5e6]]
    with pytest.raises(InputError, match="is truncated"):
        read_log([lines[0], f"1|{SUBMIT}|60|cpu=8,node=1+"])
