"""Cores, GPUs and utilization of job logs, and the shares of nodes and energy."""

import json

import numpy as np
import pytest

from flows.ingest.formats.job_log import LogFormat, read_job_log
from flows.ingest.slurm.shared_nodes import compute_full_node_w

HEADER = "job,submit_s,start_s,runtime_s,nodes,node_list,AllocCPUS,ConsumedEnergyRaw"
SUBMIT = "2027-01-13T10:00:00"


@pytest.fixture
def read_log(tmp_path):
    def read_lines(lines, name="jobs.txt", **options):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return read_job_log(tmp_path / name, LogFormat(**options))

    return read_lines


def test_four_jobs_split_one_node(shared):
    (path,) = (shared / "cases" / "files" / "sacct-shared-node").iterdir()
    log = read_job_log(path)
    columns = ["runtime_s", "cores", "gpus", "node_share", "energy_j", "node_w"]
    np.testing.assert_allclose(log.jobs[columns], [[3600, 8, 1, 0.25, 9e5, 1000]] * 4)
    assert any("32 for cores_per_node" in note and "4 for gpus_per_node" in note for note in log.notes)


def test_node_energy_counts_once_when_power_varies(read_log):
    # n1 idles at 100 W, and each half-node job adds 100 W.
    lines = [HEADER, "1,0,0,2000,1,n1,8,500000", "2,0,1000,1000,1,n1,8,300000", "3,0,0,1000,1,n2,8,200000"]
    jobs = read_log(lines).jobs
    np.testing.assert_allclose(jobs["energy_j"], [350_000, 150_000, 200_000], rtol=1e-5)
    np.testing.assert_allclose(jobs[["node_share", "attributed_share"]], [[0.5, 0.75], [0.5, 0.5], [0.5, 1]])
    np.testing.assert_allclose(compute_full_node_w(jobs, 100), 300, rtol=1e-5)


def test_overlap_between_different_node_lists(read_log):
    jobs = read_log([HEADER, "1,0,0,1000,2,n[1-2],24,700000", "2,0,0,1000,1,n2,2,400000"], cores_per_node=16).jobs
    assert jobs["node_share"].tolist() == [0.75, 0.125]
    np.testing.assert_allclose(jobs["energy_j"], [700_000 - 400_000 / 7, 400_000 / 7], rtol=1e-5)


def test_random_shared_log_conserves_energy(read_log):
    rng, lines, total_j = np.random.default_rng(0), [HEADER], 0.0
    for node in range(5):
        intervals = [pair for _ in range(4) for pair in np.sort(rng.choice(100, 8, replace=False)).reshape(4, 2)]
        dynamic_w = np.zeros(100)
        for start, end in intervals:
            dynamic_w[start:end] += rng.integers(20, 80)
        power_w = np.where(dynamic_w > 0, 100 + dynamic_w, 0)
        total_j += 600 * power_w.sum()
        for start, end in intervals:
            energy_j = 600 * power_w[start:end].sum()
            lines.append(f"{len(lines)},0,{600 * start},{600 * (end - start)},1,n{node},4,{energy_j:.0f}")
    jobs = read_log(lines).jobs
    assert len(jobs) == 80
    assert jobs["energy_j"].sum() == pytest.approx(total_j, rel=0.01)


def test_whole_node_log_is_unchanged(read_log):
    lines = [HEADER, "1,0,0,1000,1,n1,4,1000", "2,0,970,1000,1,n1,64,2000", "3,0,0,1000,1,n2,64,3000"]
    log = read_log(lines)
    assert log.jobs[["node_share", "attributed_share"]].eq(1).all(axis=None)
    assert (log.jobs["node_w"].tolist(), log.jobs["start_s"].tolist()) == ([1, 2, 3], [0, 970, 0])
    assert not any("shared" in note for note in log.notes)
    assert read_log(lines, shared_nodes=True).jobs["node_share"].tolist() == [1 / 16, 1, 1]


@pytest.mark.parametrize(
    ("column", "options", "expected"),
    [("AllocCPUS", {}, 0.125), ("AllocCPUS", {"shared_nodes": False}, 1), ("ReqCPUS", {}, 1)],
)
def test_sharing_without_node_lists(read_log, column, options, expected):
    lines = [f"job,submit_s,runtime_s,nodes,{column},ConsumedEnergyRaw", "1,0,100,1,4,8000", "2,0,100,1,32,8000"]
    jobs = read_log(lines, **options).jobs
    assert jobs[["node_share", "energy_j", "node_w"]].to_numpy().tolist() == [
        [expected, 8000 * expected, 80],
        [1, 8000, 80],
    ]


def test_overlap_without_cores_keeps_runtimes(read_log):
    lines = ["job,submit_s,start_s,runtime_s,nodes,node_list,energy_j", "1,0,0,1000,1,n1,1000"]
    jobs = read_log([*lines, "2,600,600,1000,1,n1,1000", "3,1600,1600,500,1,n1,500"]).jobs
    expected = [[1000, 0.5, 800], [1000, 0.5, 800], [500, 1, 500]]
    np.testing.assert_allclose(jobs[["runtime_s", "node_share", "energy_j"]], expected)


def test_tres_and_total_cpu(read_log):
    lines = ["JobID|State|Submit|ElapsedRaw|TotalCPU|AllocTRES|ReqTRES"]
    lines += [f"1|COMPLETED|{SUBMIT}|600|20:00.000|cpu=4,gres/gpu:a100=2,gres/gpumem=9G,node=1|"]
    lines += [f"2|COMPLETED|{SUBMIT}|600|00:00:00|cpu=32,node=1|", f"3|PENDING|{SUBMIT}|0|00:00:00||cpu=8,node=1"]
    log = read_log(lines, gpus_per_node=4)
    expected = [[4, 2, 0.5, 0.5], [32, 0, np.nan, 1]]
    np.testing.assert_equal(log.jobs[["cores", "gpus", "utilization", "node_share"]].to_numpy(), expected)
    assert log.queue[["cores", "node_share"]].to_numpy().tolist() == [[8, 0.25]]


def test_sacct_json_resources(read_log):
    tres = [{"type": "cpu", "count": 8}, {"type": "node", "count": 1}, {"type": "gres", "name": "gpu", "count": 2}]
    times = {"submission": 1_800_000_000, "start": 1_800_000_060, "elapsed": 100, "total": {"seconds": 200}}
    job = {"job_id": 1, "state": {"current": "COMPLETED"}, "time": times, "tres": {"allocated": tres}}
    jobs = read_log([json.dumps({"jobs": [job]})], "jobs.json").jobs
    assert jobs[["start_s", "cores", "gpus", "utilization"]].to_numpy().tolist() == [[60, 8, 2, 0.25]]


def test_percent_utilization_and_invalid_cells(read_log):
    jobs = read_log(["job,submit_s,runtime_s,nodes,gpus,cpu_util", "1,0,9,1,some,50", "2,0,9,1,gpu:2,1"]).jobs
    np.testing.assert_equal(jobs[["gpus", "utilization"]].to_numpy(), [[np.nan, 0.5], [2, 0.01]])


def test_resources_in_spreadsheet_number_formats(read_log):
    jobs = read_log(["job;submit_s;runtime_s;nodes;cores;cpu_util", "1;0;9;11;1 408;0,25", "2;0;9;1;128;5,0E-01"]).jobs
    assert jobs[["cores", "utilization"]].to_numpy().tolist() == [[1408, 0.25], [128, 0.5]]


@pytest.mark.parametrize(("wait_s", "expected"), [(0, 0.25), (100, 1)])
def test_swf_shares_only_if_whole_nodes_do_not_fit(read_log, wait_s, expected):
    rows = [f"{job + 1} 0 {job * wait_s} 100 1 80 -1 1 200 -1 1 1 1 1 1 1 -1 -1" for job in range(6)]
    jobs = read_log(["; MaxNodes: 2", "; MaxProcs: 8", *rows], "jobs.swf").jobs
    assert jobs[["cores", "utilization", "node_share"]].to_numpy().tolist() == [[1, 0.8, expected]] * 6
