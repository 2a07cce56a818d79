"""GPU recording, against a fake NVML that averages like the driver: from the given timestamp until now."""

from types import SimpleNamespace

import pandas as pd
import pynvml
import pytest

from flows.recording import nvml
from flows.recording.files import RecordingWriter
from flows.recording.meters import NvmlMeter, find_meters
from flows.recording.processes import ProcessSample, Snapshot
from flows.recording.recorder import Recorder, RecordSettings, Timestamp, record_machine

RETENTION_S = 14


class FakeNvml:
    """Two GPUs at 100 W and 300 W. Each of `activity` is (handle, PID, start_s, end_s, percent)."""

    def __init__(self):
        self.now_s, self.activity, self.errors, self.shutdown_count = 0.0, [], {}, 0

    def get_utilization(self, handle, since_us):
        if handle in self.errors:
            raise pynvml.NVMLError(self.errors[handle])
        since_s = max(since_us / 1e6, self.now_s - RETENTION_S)
        samples = [
            SimpleNamespace(pid=pid, smUtil=round(percent * overlap_s / (self.now_s - since_s)))
            for device, pid, start_s, end_s, percent in self.activity
            if device == handle and (overlap_s := min(end_s, self.now_s) - max(start_s, since_s)) > 0
        ]
        if not samples:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return samples

    def get_energy_mj(self, handle):
        return 1000 * (100, 300)[handle] * self.now_s

    def shut_down(self):
        self.shutdown_count += 1


@pytest.fixture
def driver(monkeypatch):
    fake = FakeNvml()
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": fake.shut_down,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetProcessUtilization": fake.get_utilization,
        "nvmlDeviceGetTotalEnergyConsumption": fake.get_energy_mj,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(nvml, "time", SimpleNamespace(time_ns=lambda: int(fake.now_s * 1e9)))
    return fake


def test_long_interval_retains_gpu_time_beyond_driver_buffer(driver):
    driver.activity = [(0, 7, 0, 10, 50), (1, 7, 0, 10, 100), (1, 8, 50, 60, 20)]
    sampler = nvml.GpuSampler([0, 1], 0)
    for driver.now_s in range(1, 60):
        sampler.poll_if_due(driver.now_s)
    driver.now_s = 60
    assert sampler.collect_gpu_times_s(60) == pytest.approx({7: 15, 8: 2})


def test_recorder_writes_gpu_time_and_power(driver, tmp_path):
    """PID 7 ends in the second interval, PID 9 is in no snapshot, and NVML fails in the third interval."""
    driver.activity = [(0, 7, 0, 3, 80), (1, 9, 2, 4, 25)]
    snapshots = [Snapshot({7: ProcessSample(7, "train", 0)}, 0)] * 2 + [Snapshot({}, 0)] * 2
    with RecordingWriter(tmp_path, True, True) as writer:
        sampler = nvml.GpuSampler([0, 1], 0)
        recorder = Recorder(writer, [NvmlMeter([0, 1])], 2.0, Timestamp(0, 0), snapshots[0], sampler)
        for driver.now_s, snapshot in zip((2, 4, 6), snapshots[1:], strict=True):
            driver.errors = {1: pynvml.NVML_ERROR_GPU_IS_LOST} if driver.now_s == 6 else {}
            recorder.record_sample(Timestamp(driver.now_s, driver.now_s), snapshot)
        summary = recorder.finish_recording()
    gpu_rows = pd.read_csv(tmp_path / "gpu.csv").to_numpy().tolist()
    assert gpu_rows == [[0, "7", 1.6, 2], [2, "7", 0.8, 2], [2, "unseen", 0.5, 2]]
    assert pd.read_csv(tmp_path / "meter.csv").to_numpy().tolist() == [[0, 400, 2], [2, 400, 2]]
    assert summary.gap_count == 1
    assert "GPU is lost" in summary.failures[0]


def test_auto_meter_counts_gpu_power_once(driver, tmp_path, monkeypatch):
    (executable := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 400\n")
    executable.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [meter.name for meter in find_meters("auto", None, tmp_path, [0, 1])[0]] == ["NVML"]
    assert [meter.name for meter in find_meters("auto", None, tmp_path, [])[0]] == ["nvidia-smi"]


def test_unsupported_gpu_is_reported(driver, tmp_path):
    driver.errors, messages = {1: pynvml.NVML_ERROR_NOT_SUPPORTED}, []
    record_machine(RecordSettings(out=tmp_path, meter="none", duration=0.05), messages.append)
    assert "GPU 1 reports no utilization by process" in messages[0]
    assert (tmp_path / "gpu.csv").exists()
    assert driver.shutdown_count == 1


def test_absent_driver_writes_no_gpu_file(tmp_path, monkeypatch):
    def raise_library_not_found():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", raise_library_not_found)
    messages = []
    summary = record_machine(RecordSettings(out=tmp_path, meter="none", duration=0.05), messages.append)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cpu.csv", "processes.csv"]
    assert (len(messages), summary.failures) == (1, [])
