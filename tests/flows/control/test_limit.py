"""The limit on the wall clock, and its behaviour when a file is faulty."""

import os

import pytest

from flows.control.limit import LimitSource
from flows.control.site import read_controlled_site
from flows.control.state import ControlState
from flows.errors import InputError

NOW_S = 1_800_000_000  # 2027-01-15T08:00:00Z
BATCH = "[batch]\nnodes = 8\nbusy_w = 500\nidle_w = 100\n"
DIP = [(-100, 4000), (100, 2000), (200, 4000)]


def write_cap(directory, rows, modified_s=-50):
    path = directory / "cap.csv"
    path.write_text("time,watts\n" + "".join(f"{NOW_S + time_s},{watts}\n" for time_s, watts in rows))
    os.utime(path, (NOW_S + modified_s,) * 2)
    return path


def create_source(directory, text=f'{BATCH}cap = "cap.csv"\n', state=None):
    (directory / "site.toml").write_text(text)
    return LimitSource(read_controlled_site(directory / "site.toml"), state or ControlState())


def sample_limit(source, now_s, times_s=(0, 150, 250)):
    limit = source.read_limit(NOW_S + now_s)
    return limit.power.sample_watts([max(time_s - now_s, 0) for time_s in times_s]).tolist(), list(limit.faults)


def test_cap_is_reread_and_an_increase_waits_for_a_complete_file(tmp_path):
    write_cap(tmp_path, DIP)
    source = create_source(tmp_path)
    assert sample_limit(source, 0) == ([4000, 2000, 4000], [])
    write_cap(tmp_path, [(-100, 3000), (100, 5000)], modified_s=10)
    assert sample_limit(source, 10.5) == ([3000, 2000, 4000], [])
    assert sample_limit(source, 12) == ([3000, 5000, 5000], [])


@pytest.mark.parametrize("content", [None, "", "time,watts\n", "\0\0\0", f"time,watts\n{NOW_S - 100},4000\n"])
def test_faulty_cap_never_rises_across_a_restart(tmp_path, content):
    path, state = write_cap(tmp_path, DIP), ControlState()
    source = create_source(tmp_path, state=state)
    source.read_limit(NOW_S)
    path.unlink() if content is None else path.write_text(content)
    assert sample_limit(source, 10) == ([4000, 2000, 2000], ["batch.cap"])
    restarted = create_source(tmp_path, state=ControlState.model_validate_json(state.model_dump_json()))
    assert sample_limit(restarted, 300, [300]) == ([2000], ["batch.cap"])
    write_cap(tmp_path, DIP, modified_s=305)
    assert sample_limit(restarted, 310, [310]) == ([4000], [])


def test_emergency_cap_survives_its_immediate_deletion(tmp_path):
    write_cap(tmp_path, DIP)
    source = create_source(tmp_path)
    source.read_limit(NOW_S)
    path = write_cap(tmp_path, [(0, 1000)], modified_s=10)
    source.read_limit(NOW_S + 10)
    path.unlink()
    assert sample_limit(source, 20) == ([1000, 1000, 1000], ["batch.cap"])


def test_stale_cap_stays_at_its_dip(tmp_path):
    write_cap(tmp_path, DIP)
    source = create_source(tmp_path, f'{BATCH}cap = "cap.csv"\ncontrol.cap_max_age = "60s"\n')
    assert sample_limit(source, 0) == ([4000, 2000, 4000], [])
    assert sample_limit(source, 300, [300]) == ([2000], ["batch.cap"])


def test_stale_cap_that_replaces_a_lower_one_does_not_raise_the_limit(tmp_path):
    write_cap(tmp_path, [(-10, 1000)])
    source = create_source(tmp_path, f'{BATCH}cap = "cap.csv"\ncontrol.cap_max_age = "60s"\n')
    assert sample_limit(source, 0) == ([1000, 1000, 1000], [])
    write_cap(tmp_path, [(-9000, 4000), (200, 500)], modified_s=-9000)  # a backup with its modification time
    for now_s in (5, 6):
        assert sample_limit(source, now_s) == ([1000, 1000, 500], ["batch.cap"])
    write_cap(tmp_path, DIP, modified_s=10)
    assert sample_limit(source, 20) == ([4000, 2000, 4000], [])


def test_old_cap_follows_its_rows_without_cap_max_age(tmp_path):
    write_cap(tmp_path, [(-100, 2000), (100, 3000)], modified_s=-1e7)
    assert sample_limit(create_source(tmp_path), 0, (0, 150, 1e7)) == ([2000, 3000, 3000], [])


@pytest.mark.parametrize(
    ("rows", "message"),
    [("0,4000\n60,2000\n", "elapsed"), ("2027-01-15T08:00:00,4000\n", "no zone"), (None, "No such file")],
)
def test_cap_without_wall_clock_times_is_rejected(tmp_path, rows, message):
    if rows:
        (tmp_path / "cap.csv").write_text(f"time,watts\n{rows}")
    with pytest.raises(InputError, match=message):
        create_source(tmp_path).read_limit(NOW_S)


def test_site_cap_is_divided_by_pue_and_combined_with_batch_cap(tmp_path):
    write_cap(tmp_path, DIP)
    source = create_source(tmp_path, f'[power]\ncap = "cap.csv"\npue = 1.25\n{BATCH}cap_w = 3000\n')
    assert sample_limit(source, 0) == ([3000, 1600, 3000], [])


def test_other_workloads_are_subtracted(tmp_path):
    site = f'[power]\ncap_w = 4000\n[services]\nfat_tree_k = 4\ndemand = "demand.csv"\n{BATCH}'
    assert sample_limit(create_source(tmp_path, site), 0) == ([0, 0, 0], ["plan"])
    source = create_source(tmp_path, f'{site}control = {{ plan = "plan", other_w = 800 }}\n')
    assert sample_limit(source, 0) == ([3200, 3200, 3200], ["plan"])
    (tmp_path / "plan/power").mkdir(parents=True)
    (tmp_path / "plan/power/plan.csv").write_text(
        "start,end,services_w,batch_w\n2027-01-15T08:00:00+00:00,2027-01-15T08:02:00+00:00,1000,1\n"
        "2027-01-15T08:02:00+00:00,2027-01-15T08:04:00+00:00,500,1\n"
    )
    assert sample_limit(source, 0) == ([3000, 3500, 3000], [])
    assert sample_limit(source, 300, [300]) == ([3000], ["plan"])
