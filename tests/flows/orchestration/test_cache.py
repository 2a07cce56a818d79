"""The cache returns what a run would compute, and nothing once an input has changed."""

import base64
import json
import os
import pickle
from unittest.mock import Mock

import pandas as pd
import psutil
import pytest
import whole_site
from hypothesis import given, settings
from hypothesis import strategies as st
from prefect import get_client

from flows import plan_site
from flows.analyses.attribution.analysis import AttributionAnalysis
from flows.orchestration import cache_keys
from flows.orchestration.cache import call_cached, deserialize_record, evict_entries, serialize_record
from flows.orchestration.connection import connect_to_server
from flows.records import Frame, Record
from flows.run_config import configure_site_run
from flows.runner import execute_run

NO_SECTIONS = dict.fromkeys(["power", "attribution", "services", "ddc", "workflows", "batch"])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JOULERY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "results"


def write_partial_site(directory, **sections):
    return whole_site.write_site(
        directory, **NO_SECTIONS | {name: whole_site.TABLES[name] | keys for name, keys in sections.items()}
    )


def plan_cached(site, out="out", seed=0):
    return execute_run(configure_site_run(site, site.parent / out, seed, use_cache=True), call_cached)


def list_cached_sections(run):
    return {name for name, summary in run.summary.items() if isinstance(summary, dict) and summary.get("cached")}


def read_tables(run):
    return {path.relative_to(run.folder): path.read_bytes() for path in run.folder.rglob("*.csv")}


def edit_preserving_stat(path, old, new):
    """Edit a file without changing its size or modification time."""
    before, text = path.stat(), path.read_text()
    assert old in text and len(old) == len(new)
    path.write_text(text.replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def read_last_task_states():
    with connect_to_server(), get_client(sync_client=True) as client:
        (flow_run,) = client.read_flow_runs(sort="START_TIME_DESC", limit=1)
        task_runs = client.read_task_runs(sort="EXPECTED_START_TIME_DESC")
    return {run.name: run.state_name for run in task_runs if run.flow_run_id == flow_run.id}


def test_changing_only_cap_rereads_no_trace_and_reruns_no_forecast(tmp_path, record_history):
    site, names = whole_site.write_site(tmp_path), set(NO_SECTIONS) - {"power"}
    first = plan_site(site, tmp_path / "out")
    # Progress is also logged from worker threads, which must use the flow's server and start no other.
    assert not [child for child in psutil.Process().children() if "uvicorn" in child.cmdline()]
    again = plan_site(site, tmp_path / "again")
    assert (list_cached_sections(first), list_cached_sections(again)) == (set(), names)
    assert read_tables(again) == read_tables(first)
    assert not list_cached_sections(plan_site(site, tmp_path / "uncached", cache=False))

    edit_preserving_stat(tmp_path / "cap.csv", "14000", "15000")
    assert list_cached_sections(plan_site(site, tmp_path / "out")) == {"attribution", "services", "ddc"}
    states = read_last_task_states()
    assert {states[f"ingest {name}"] for name in names} == {"Cached"}
    assert {states[f"forecast {name}"] for name in names - {"attribution"}} == {"Cached"}
    assert {name for name in states if name.startswith("optimize")} == {"optimize workflows", "optimize batch"}


def test_direct_and_recorded_runs_share_cache(tmp_path):
    site = write_partial_site(tmp_path, attribution={})
    assert not list_cached_sections(plan_site(site, tmp_path / "direct"))
    assert list_cached_sections(plan_site(site, tmp_path / "recorded", return_state=True).result())
    assert not list_cached_sections(plan_site(site, tmp_path / "recorded", seed=1, return_state=True).result())
    assert list_cached_sections(plan_site(site, tmp_path / "direct", seed=1))
    assert not list_cached_sections(plan_site(site, tmp_path / "direct", cache=False))


def test_battery_setpoints_are_cached_until_an_input_changes(tmp_path, monkeypatch):
    def write_battery_site(name, peak_price=0.4, peak_load_w=900, efficiency=0.9):
        (directory := tmp_path / name).mkdir()
        times = pd.date_range("2027-01-04", periods=30, freq="h", tz="UTC")
        is_peak = times.hour > 16
        pd.DataFrame({"time": times, "watts": 500 + is_peak * peak_load_w}).to_csv(directory / "load.csv", index=False)
        times = pd.date_range(times[0], periods=96, freq="h")
        prices = 0.1 + (times.hour > 16) * peak_price
        pd.DataFrame({"time": times, "price": prices}).to_csv(directory / "price.csv", index=False)
        battery = f"battery = {{ capacity_kwh = 2, power_w = 500, efficiency = {efficiency} }}"
        (directory / "site.toml").write_text(f'[power]\nload = "load.csv"\nprice = "price.csv"\n{battery}')
        return directory / "site.toml"

    first = plan_cached(write_battery_site("first"))
    monkeypatch.setattr("optim.site.rolling.operate_battery", Mock(side_effect=RuntimeError("a cache miss")))
    assert read_tables(plan_cached(write_battery_site("copy"))) == read_tables(first)
    for change in ({"peak_price": 0.5}, {"peak_load_w": 901}, {"efficiency": 0.8}):
        with pytest.raises(RuntimeError, match="a cache miss"):
            plan_cached(write_battery_site(*change, **change))


def test_file_changed_during_read_is_not_cached(tmp_path, cache, monkeypatch):
    site, read_traces = write_partial_site(tmp_path, attribution={}), AttributionAnalysis().read_traces

    def edit_and_read_traces(_, config):
        edit_preserving_stat(tmp_path / "meter.csv", ",500", ",900")
        return read_traces(config)

    monkeypatch.setattr(AttributionAnalysis, "read_traces", edit_and_read_traces)
    plan_cached(site)
    assert list(cache.iterdir()) == []


def test_pickle_record_is_not_loaded(tmp_path, cache):
    plan_cached(site := write_partial_site(tmp_path, attribution={}))
    for path in cache.iterdir():
        metadata = json.loads(path.read_text())["metadata"] | {"serializer": {"type": "pickle"}}
        path.write_text(json.dumps({"metadata": metadata, "result": base64.b64encode(pickle.dumps(0)).decode()}))
    assert not list_cached_sections(plan_cached(site))


def test_changed_input_setting_or_code_misses_cache(tmp_path, monkeypatch):
    site = write_partial_site(tmp_path, attribution={})
    before = plan_cached(site).table("attribution/processes.csv")["energy_j"]
    assert list_cached_sections(plan_cached(site)) and not list_cached_sections(plan_cached(site, seed=1))

    edit_preserving_stat(tmp_path / "meter.csv", ",500", ",900")
    after = plan_cached(site).table("attribution/processes.csv")["energy_j"]
    assert (after / before).tolist() == pytest.approx([1, 2, 1, 2], rel=0.05)  # 800 W over static, for 400

    edit_preserving_stat(site, "static_watts = 100", "static_watts = 101")
    assert not list_cached_sections(plan_cached(site))
    monkeypatch.setattr(cache_keys, "compute_code_version", lambda: "another")
    assert not list_cached_sections(plan_cached(site))


def test_code_version_covers_source_and_profiles(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_keys, "_get_root", lambda package: tmp_path / package)
    versions = set()
    for name, text in [("optim/a.py", "1"), ("optim/a.py", "2"), ("joulery_data/profiles/a.toml", "1")]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        versions.add(cache_keys.compute_code_version.__wrapped__())
    assert len(versions) == 3


def test_changed_profile_misses_cache(tmp_path):
    (tmp_path / "mine.toml").write_text('base = "edge-torus"\nstart_s = 10\n')
    site = write_partial_site(tmp_path, ddc={"profile": "mine.toml"})
    first = plan_cached(site)
    assert list_cached_sections(plan_cached(site, "again"))
    edit_preserving_stat(tmp_path / "mine.toml", "10", "40")
    edited = plan_cached(site, "edited")
    assert not list_cached_sections(edited) and read_tables(edited) != read_tables(first)


def test_user_policy_is_never_cached(tmp_path):
    (tmp_path / "servers.txt").write_text("0 1")
    servers = f"[*map(int, open({str(tmp_path / 'servers.txt')!r}).read().split())]"
    (tmp_path / "policy.py").write_text(f"SERVERS = {servers}\nplace = lambda job, site: SERVERS[::+1]\n")
    site = write_partial_site(
        tmp_path, services={"user_policies": {"mine": "policy.py:place"}, "validate_last": "1min"}
    )

    def get_energy_j():
        run = plan_cached(site)
        assert not list_cached_sections(run)
        return run.table("services/policies.csv").set_index("policy")["energy_j"]["mine"]

    near = get_energy_j()
    edit_preserving_stat(tmp_path / "servers.txt", "0 1", "0 9")
    far = get_energy_j()
    edit_preserving_stat(tmp_path / "policy.py", "SERVERS[::+1]", "[0, 1][::+1] ")
    assert get_energy_j() == near != far


@pytest.mark.parametrize(
    "damage",
    [
        lambda entries: [b"" for _ in entries],
        lambda entries: [entry[: len(entry) // 2] for entry in entries],
        lambda entries: [entry[:-9] + bytes([entry[-9] ^ 1]) + entry[-8:] for entry in entries],
        lambda entries: entries[1:] + entries[:1],
    ],
    ids=["emptied", "cut short", "one bit", "swapped"],
)
def test_damaged_entry_is_recomputed(tmp_path, cache, damage):
    site = write_partial_site(tmp_path, attribution={})
    first, paths = plan_cached(site), sorted(cache.iterdir())
    for path, content in zip(paths, damage([path.read_bytes() for path in paths]), strict=True):
        path.write_bytes(content)
    again = plan_cached(site, "again")
    assert not list_cached_sections(again) and read_tables(again) == read_tables(first)
    assert list_cached_sections(plan_cached(site, "mended"))


def test_unsafe_cache_directory_is_ignored(tmp_path, cache, monkeypatch):
    plan_cached(site := write_partial_site(tmp_path, attribution={}))
    cache.chmod(0o777)
    assert not list_cached_sections(plan_cached(site))
    monkeypatch.setenv("JOULERY_CACHE", str(site))
    assert not list_cached_sections(plan_cached(site))


def test_eviction_drops_least_recently_used_and_oversized_entries(tmp_path):
    for number, size_bytes in enumerate([1000] * 7 + [1300]):
        (tmp_path / str(number)).write_bytes(bytes(size_bytes))
        os.utime(tmp_path / str(number), (number, number))
    evict_entries(tmp_path, max_bytes=5000)
    assert sorted(path.name for path in tmp_path.iterdir()) == list("23456")


def test_cache_hit_marks_entry_as_used(tmp_path, cache):
    plan_cached(site := write_partial_site(tmp_path, attribution={}))
    for path in cache.iterdir():
        os.utime(path, (0, 0))
    plan_cached(site)
    assert min(path.stat().st_mtime for path in cache.iterdir()) > 0


class ExampleRecord(Record):
    frame: Frame
    by_name: dict[str, tuple[int, float]]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text(), st.floats(), st.integers(-(2**63), 2**63 - 1), st.booleans()), max_size=5))
def test_record_round_trip_is_exact(rows):
    frame = pd.DataFrame(rows, columns=["name", "value", "count", "flag"])
    by_name = {name: (count, value) for name, value, count, _ in rows} | {"__class__": (0, 0.0)}
    loaded = deserialize_record(serialize_record(ExampleRecord(frame=frame, by_name=by_name)))
    pd.testing.assert_frame_equal(loaded.frame, frame, check_exact=True, check_column_type=False)
    assert repr(loaded.by_name) == repr(by_name)
