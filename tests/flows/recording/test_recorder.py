import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pandas as pd
import pytest

from flows.recording import meters
from flows.recording.files import RecordingWriter
from flows.recording.meters import CommandMeter, MeterError, RaplMeter
from flows.recording.processes import ProcessSample, ProcessTracker, Snapshot, parse_program_name, take_snapshot
from flows.recording.recorder import Recorder, RecordSettings, Timestamp, record_machine


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def write_rapl_zones(directory, energies_uj):
    for zone, name in {"0": "package-0", "0:0": "core", "0:1": "dram", "1": "psys"}.items():
        (path := directory / f"intel-rapl:{zone}").mkdir(exist_ok=True)
        for file, text in {"name": name, "max_energy_range_uj": 100_000_000, "energy_uj": energies_uj[name]}.items():
            (path / file).write_text(f"{text}\n")


def test_rapl_handles_wraparound_and_skips_nested_zones(tmp_path):
    write_rapl_zones(tmp_path, {"package-0": 90_000_000, "core": 0, "dram": 0, "psys": 0})
    rapl = RaplMeter(tmp_path)
    assert rapl.read_w(0) is None
    write_rapl_zones(tmp_path, {"package-0": 30_000_000, "core": 25_000_000, "dram": 6_000_000, "psys": 80_000_000})
    assert rapl.read_w(2) == 23


@pytest.mark.parametrize(
    ("stdout", "watts"),
    [
        ("231.5", 231.5),
        ("PSU 2 reading: 220 Watts\nMinimum: 90 Watts", 220),
        ("1.5 kW", 1500),
        ("0, 231 W", 231),
        ("12:00:15 231 W", 231),
        ("PSU1 231 W", 231),
        ("GPU 0 231W", 231),
        ("1\n231 W", 231),
    ],
)
def test_command_meter_parses_watts(stdout, watts):
    meter = CommandMeter(["echo", stdout])
    assert [meter.read_w(0), meter.read_w(1)] == [None, watts]


@pytest.mark.parametrize(
    "body",
    [
        "echo 1 2",
        "echo -5 W, max 9 W",
        "echo 1,234 W, max 9 W",
        "echo 1 231 W",
        "echo now:1\u202f231.5 W",
        "echo 1\\'231 W",
        "echo 1e999",
        "echo 5; exit 1",
        "sleep 60",
    ],
)
def test_command_meter_rejects_invalid_output(tmp_path, monkeypatch, body):
    monkeypatch.setattr(meters, "TIMEOUT_S", 0.3 if "sleep" in body else 30)
    with pytest.raises(MeterError):
        CommandMeter([str(write_script(tmp_path / "meter", body))]).read_w(0)


def test_nvidia_smi_sums_gpus(tmp_path, monkeypatch):
    write_script(tmp_path / "nvidia-smi", "printf '60.50\\n[N/A]\\n200.00\\n'")
    monkeypatch.setenv("PATH", str(tmp_path))
    (meter,), skip_reasons = meters.find_meters("auto", None, tmp_path, [])
    assert meter.read_w(1) == 260.5
    assert "rapl" in skip_reasons[0]


def test_missing_meter_exits_with_message(joulery, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = joulery("record", "--powercap", tmp_path, "--out", tmp_path / "out")
    assert result.status == 2
    assert "No meter is available" in result.err
    assert not (tmp_path / "out").exists()


def test_recording_does_not_overwrite_files(joulery, tmp_path):
    (tmp_path / "cpu.csv").write_text("mine")
    assert joulery("record", "--meter", "none", "--duration", "0.1", "--out", tmp_path).status == 2
    assert (tmp_path / "cpu.csv").read_text() == "mine"


def test_pid_reuse_and_exec_create_new_lifetimes():
    tracker = ProcessTracker(Snapshot({"first": ProcessSample(7, "old", 50.0)}, 100.0), 0)
    cpu_times_s, ended = tracker.apply_snapshot(Snapshot({"second": ProcessSample(7, "sh", 0.25)}, 101.0), 1)
    assert cpu_times_s == {"7#2": 0.25, "unseen": 0.75}
    assert [(lifetime.id, lifetime.end_s) for lifetime in ended] == [("7", 1)]
    cpu_times_s, _ = tracker.apply_snapshot(Snapshot({"second": ProcessSample(7, "gcc", 0.75)}, 101.5), 2)
    assert cpu_times_s == {"7#3": 0.5}


def test_program_name_excludes_arguments():
    assert parse_program_name("node server.js --token=secret") == "node"


def test_suspension_creates_gap_and_files_stay_valid(tmp_path):
    snapshot = Snapshot({1: ProcessSample(1, "a,b", 0.0)}, 0.0)
    with RecordingWriter(tmp_path, True) as writer:
        recorder = Recorder(writer, [CommandMeter(["echo", "5"])], 1.0, Timestamp(0, 0), snapshot)
        for timestamp in [Timestamp(1, 1), Timestamp(12, 2), Timestamp(13, 3)]:
            recorder.record_sample(timestamp, snapshot)
        assert pd.read_csv(tmp_path / "meter.csv").to_numpy().tolist() == [[0, 5, 1], [12, 5, 1]]
        assert pd.read_csv(tmp_path / "processes.csv")["program"].tolist() == ["(unseen)", "a,b"]
        assert recorder.finish_recording().gap_count == 1
    assert pd.read_csv(tmp_path / "processes.csv")["end"].tolist() == [13, 13]


@pytest.mark.skipif(sys.platform != "linux", reason="names a process by its file")
def test_recording_until_sigint_is_valid_attribution_input(joulery, tmp_path, monkeypatch):
    """The simulated meter reads 50 W, and 40 W more for sample core that the busy loop uses."""
    busy_loop = shutil.copy(shutil.which("sh"), tmp_path / "busy_loop")
    out, children = tmp_path / "recorded", []

    class SimulatedMeter:
        name, previous = "simulated", (0.0, 0.0)

        def read_w(self, now_s):
            cpu_s = max(
                [
                    self.previous[1],
                    *(sample.cpu_s for sample in take_snapshot().processes.values() if sample.pid in children),
                ]
            )
            (previous_s, previous_cpu_s), self.previous = self.previous, (now_s, cpu_s)
            return 50 + 40 * (cpu_s - previous_cpu_s) / (now_s - previous_s)

    def wait_for_rows(row_count):
        while not (out / "meter.csv").exists() or len((out / "meter.csv").read_text().splitlines()) < row_count:
            time.sleep(0.02)

    def run_load():
        wait_for_rows(5)
        with subprocess.Popen([busy_loop, "-c", "while :; do :; done", "secret-argument"]) as child:
            children.append(child.pid)
            wait_for_rows(14)
            child.kill()
        wait_for_rows(20)
        os.kill(os.getpid(), signal.SIGINT)

    meter = SimulatedMeter()
    monkeypatch.setattr("flows.recording.recorder.find_meters", lambda *_: ([meter], []))
    threading.Thread(target=run_load, daemon=True).start()
    assert record_machine(RecordSettings(out=out, interval=0.15), lambda _: None).reading_count >= 19
    assert not any("secret" in file.read_text() for file in out.iterdir())
    recorded = [out / "meter.csv", out / "processes.csv", "--cpu", out / "cpu.csv"]
    assert joulery("attribute", *recorded, "--out", tmp_path / "out").status == 0
    row = pd.read_csv(tmp_path / "out/processes.csv", index_col="process").loc[str(children[0])]
    assert row["program"] == "busy_loop"
    assert row["energy_j"] == pytest.approx(40 * meter.previous[1], rel=0.25)
