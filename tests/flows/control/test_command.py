"""`joulery control` with a fake Slurm and a fake clock."""

import errno
import json
import os
import resource
import signal
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from flows.control import command, loop, output
from flows.control.command import ControlOptions, remove_control, run_controller, write_setup
from flows.control.lock import acquire_cluster_lock
from flows.control.slurm.commands import CommandResult, SlurmError
from flows.control.slurm.state import ClusterState, SlurmJob, SlurmReservation
from flows.control.systemd import render_unit
from flows.errors import InputError

NOW_S = 1_800_000_000
SITE = "[batch]\nnodes = 8\nbusy_w = 500\nidle_w = 100\ncap_w = 3000\n"


@dataclass
class FakeSlurm:
    """Records commands without applying them, and is also the clock."""

    directory: Path
    now_s: float = NOW_S
    stop_s: float = NOW_S
    outage_count: int = 0
    license_total_w: int | None = 3200
    exit_status: int = 0
    reservations: list[SlurmReservation] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    cycle_times_s: list[float] = field(default_factory=list)

    @property
    def configuration(self):
        return {"ClusterName": "test", "StateSaveLocation": str(self.directory)}

    def __call__(self, arguments, environment=None):
        self.commands.append(" ".join(arguments))
        return CommandResult(self.exit_status, stderr="Access/permission denied" if self.exit_status else "")

    def read_state(self, run):
        self.cycle_times_s.append(self.now_s - NOW_S)
        if len(self.cycle_times_s) <= self.outage_count:
            raise SlurmError("squeue failed.")
        job = SlurmJob("1", "running", node_count=2, elapsed_s=10, time_limit_s=600, license_w=800)
        nodes = {f"n{index}": True for index in range(8)}
        return ClusterState(self.now_s, [job], nodes, self.reservations, self.license_total_w)

    def time(self):
        return self.now_s

    monotonic = time

    def sleep(self, duration_s):
        self.now_s += duration_s
        if self.now_s >= self.stop_s:
            signal.raise_signal(signal.SIGTERM)

    def run_command(self, *assignments, function=run_controller, **options):
        options = {"should_apply": True, "is_single_cycle": True, "output_directory": self.directory / "out"} | options
        self.commands.clear()
        return function(
            ControlOptions(self.directory / "site.toml", assignments, **options), self.messages.append, self
        )

    def read_log(self):
        return [json.loads(line) for line in (self.directory / "out/actions.jsonl").read_text().splitlines()]

    def read_metric(self, name):
        lines = (self.directory / "out/joulery-control.prom").read_text().splitlines()
        return float(next(line for line in lines if line.startswith(f"joulery_control_{name}{{")).split()[-1])


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    (tmp_path / "site.toml").write_text(SITE)
    fake = FakeSlurm(tmp_path)
    for module in (command, loop):
        monkeypatch.setattr(module, "read_cluster_state", fake.read_state)
        monkeypatch.setattr(module, "time", fake)
    monkeypatch.setattr(command, "read_configuration", lambda run: fake.configuration)
    return fake


def test_dry_run_prints_and_changes_nothing(slurm):
    slurm.license_total_w = None
    assert slurm.run_command(should_apply=False)
    assert any("Licenses=watts:1000 " in line for line in slurm.messages)  # 8 x 500 W - 3000 W
    assert (slurm.commands, [path.name for path in slurm.directory.iterdir()]) == ([], ["site.toml"])
    assert not slurm.run_command()
    assert "--setup" in slurm.messages[-1] and slurm.commands == []


def test_actions_are_logged_with_reasons_and_failures(slurm):
    assert slurm.run_command()
    (record,) = slurm.read_log()
    assert [record["command"]] == slurm.commands and record["reason"] and record["error"] is None
    assert [slurm.read_metric(name) for name in ("model_watts", "budget_watts")] == [1600, 2200]
    slurm.exit_status = 1
    assert not slurm.run_command()
    assert "denied" in slurm.read_log()[-1]["error"] and slurm.read_metric("failed_actions") == 1


def test_meter_excess_survives_a_restart_with_a_failed_sensor(slurm):
    for power_w in (1900, 0):
        (slurm.directory / "meter.csv").write_text(f"time,watts\n{NOW_S - 10},{power_w}\n{NOW_S},{power_w}\n")
        assert slurm.run_command("batch.control.meter=meter.csv")
        assert "Licenses=watts:1300 " in slurm.commands[0]
    assert [record["source"] for record in slurm.read_log() if record["event"] == "fault"] == ["meter"]


def test_single_cycles_release_the_excess(slurm):
    offsets_w = []
    for power_w in (1900, 1500, 1501, 1502, 1503):
        slurm.now_s += 10
        (slurm.directory / "meter.csv").write_text(f"time,watts\n{slurm.now_s - 10},1000\n{slurm.now_s},{power_w}\n")
        slurm.run_command("batch.control.meter=meter.csv")
        offsets_w.append(slurm.read_metric("feedback_watts"))
    assert offsets_w == [300, 300, 300, 270, 240]


def test_failed_cycles_are_retried_and_sigterm_removes_nothing(slurm):
    slurm.outage_count, slurm.stop_s, handler = 2, NOW_S + 3.5, signal.getsignal(signal.SIGTERM)
    assert slurm.run_command("batch.control.interval=1s", is_single_cycle=False)
    assert slurm.cycle_times_s == pytest.approx([0, 1, 2, 3], abs=0.01)
    assert [record["event"] for record in slurm.read_log()] == ["fault", "recovered", "action", "action"]
    assert slurm.read_metric("heartbeat_timestamp_seconds") == pytest.approx(NOW_S + 3, abs=0.01)
    assert not any("delete" in line for line in slurm.commands) and signal.getsignal(signal.SIGTERM) is handler


def test_unwritable_output_does_not_prevent_actions(slurm):
    (slurm.directory / "out/actions.jsonl").mkdir(parents=True)
    assert slurm.run_command()
    assert slurm.commands and slurm.messages[-1].startswith("Fault: output")


def test_full_standard_output_does_not_stop_cycles(slurm):
    def print_to_full_disk(text):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    slurm.stop_s = NOW_S + 25
    options = ControlOptions(slurm.directory / "site.toml", should_apply=True, output_directory=slurm.directory / "out")
    assert run_controller(options, print_to_full_disk, slurm)
    assert slurm.cycle_times_s == pytest.approx([0, 10, 20])
    assert [record["command"] for record in slurm.read_log()] == slurm.commands != []


@contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_failed_setup_keeps_previous_files(slurm):
    options, directory = ControlOptions(slurm.directory / "site.toml"), slurm.directory / "setup"
    write_setup(options, directory, slurm.messages.append)
    expected = {path: path.read_bytes() for path in directory.iterdir()}
    with pytest.raises(InputError, match="too large"), limit_file_size(10):
        write_setup(options, directory, slurm.messages.append)
    assert {path: path.read_bytes() for path in directory.iterdir()} == expected


def test_partial_write_leaves_no_partial_record(slurm):
    writer = output.ControlOutput(slurm.directory / "out")
    writer.append_records(NOW_S, [{"event": "first"}])
    with pytest.raises(OSError, match="too large"), limit_file_size(100):
        writer.append_records(NOW_S, [{"event": "x" * 100}])
    writer.append_records(NOW_S, [{"event": "last"}])
    assert [record["event"] for record in slurm.read_log()] == ["first", "last"]


@pytest.mark.parametrize("function", [run_controller, remove_control])
def test_lock_is_independent_of_the_output_directory(slurm, function):
    with acquire_cluster_lock(slurm.configuration), pytest.raises(InputError, match="another"):
        slurm.run_command(function=function, output_directory=slurm.directory / "other")
    assert slurm.commands == []


def test_remove_deletes_only_own_reservations(slurm):
    slurm.reservations = [SlurmReservation(name, 0, 2 * NOW_S, 100) for name in ("joulery_0", "maintenance")]
    assert slurm.run_command(function=remove_control, should_apply=False) and slurm.commands == []
    assert slurm.run_command(function=remove_control)
    assert [line for line in slurm.commands if "delete" in line] == ["scontrol delete ReservationName=joulery_0"]


def test_log_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "MAX_LOG_BYTES", 1000)
    files = output.ControlOutput(tmp_path)
    for index in range(200):
        files.append_records(NOW_S, [{"index": index}])
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2200
    assert json.loads((tmp_path / output.LOG_FILE).read_text().splitlines()[-1])["index"] == 199


def test_setup_writes_executable_hooks_and_a_unit(slurm):
    directory = slurm.directory / "setup"
    write_setup(ControlOptions(slurm.directory / "site.toml", ["batch.cap_w=2000"]), directory, slurm.messages.append)
    assert sorted(path.name for path in directory.iterdir() if os.access(path, os.X_OK)) == ["epilog", "prolog"]
    assert "watts:3200" in (directory / "slurm.conf").read_text()
    assert "site.toml --apply --set batch.cap_w=2000\n" in (directory / "joulery-control.service").read_text()


def test_unit_passes_arguments_literally():
    assert 'ExecStart=/bin/j "a $$HOME %%n \\x22\\x0a"\n' in render_unit(["/bin/j", 'a $HOME %n "\n'])
