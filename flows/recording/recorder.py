"""The recording loop."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from flows.errors import wrap_input_errors
from flows.recording.files import CPU_FILE, GPU_FILE, RecordingWriter, check_files_absent
from flows.recording.meters import LiveMeter, MeterError, find_meters
from flows.recording.nvml import GpuSampler, NvmlError, open_devices
from flows.recording.processes import ProcessTracker, Snapshot, take_snapshot
from flows.settings import PositiveDuration, parse_duration
from flows.stop_signals import defer_stop_signals
from simcore.frozen import Frozen

_MAX_SUSPENDED_S = 0.5  # an interval with a longer suspension is a gap
_MAX_DELAY_S = 30.0  # beyond the interval; after a longer delay an energy counter may have wrapped twice
_SIGNAL_POLL_INTERVAL_S = 0.1
_MAX_REPORTED_FAILURES = 5


class RecordSettings(Frozen):
    """The options of `joulery record`. `interval` and `duration` are in seconds."""

    out: Path
    meter: Literal["auto", "rapl", "nvml", "nvidia-smi", "none"] = "auto"
    meter_command: str | None = None
    interval: Annotated[float, BeforeValidator(parse_duration), Field(ge=0.05, le=60)] = 1.0
    duration: PositiveDuration | None = None
    powercap: Path = Path("/sys/class/powercap")

    @model_validator(mode="after")
    def _check_single_meter(self) -> Self:
        if self.meter_command is not None and self.meter != "auto":
            raise ValueError(f"--meter is '{self.meter}', which conflicts with --meter-command. Set only one of them.")
        return self


class Timestamp(NamedTuple):
    """A reading of two clocks.

    Attributes:
        time_s: Seconds since 1970, rounded to milliseconds.
        monotonic_s: A clock that does not advance while the machine is suspended.
    """

    time_s: float
    monotonic_s: float


def create_clock() -> Callable[[], Timestamp]:
    """Create a clock that reads the wall clock only once, so that adjustments of the wall clock do not affect it."""
    clock_id = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
    origin_s = time.time() - time.clock_gettime(clock_id)
    return lambda: Timestamp(round(origin_s + time.clock_gettime(clock_id), 3), time.monotonic())


@dataclass
class RecordingSummary:
    """The totals of a recording. `failures` holds the first distinct errors of the meters and of NVML."""

    has_meter: bool
    duration_s: float = 0.0
    reading_count: int = 0
    process_count: int = 0
    gap_count: int = 0
    gpu_time_s: float = 0.0
    failures: list[str] = field(default_factory=list)


class Recorder:
    """Writes the power, CPU time, GPU time and process lifetimes of each interval between two samples."""

    def __init__(
        self,
        writer: RecordingWriter,
        meters: Sequence[LiveMeter],
        interval_s: float,
        now: Timestamp,
        snapshot: Snapshot,
        gpu_sampler: GpuSampler | None = None,
    ) -> None:
        self._gpu_sampler = gpu_sampler
        self._writer, self._meters, self._interval_s, self._previous = writer, meters, interval_s, now
        self._tracker = ProcessTracker(snapshot, now.time_s)
        self._written_ids: set[str] = set()
        self._summary = RecordingSummary(bool(meters))
        self._read_total_w(now)

    def record_sample(self, now: Timestamp, snapshot: Snapshot) -> None:
        """Read the meters, and write the interval that ends at `now`."""
        start_s, elapsed_s = self._previous.time_s, now.time_s - self._previous.time_s
        if elapsed_s < 0.01:
            return
        power_w = self._read_total_w(now)
        gpu_times_s = self._read_gpu_times_s(now)
        cpu_times_s, ended = self._tracker.apply_snapshot(snapshot, now.time_s)
        if (running_ids := {lifetime.id for lifetime in self._tracker.running}) != self._written_ids:
            self._writer.write_lifetimes(ended, self._tracker.running)
            self._summary.process_count += len(running_ids - self._written_ids)
            self._written_ids = running_ids
        suspended_s = elapsed_s - (now.monotonic_s - self._previous.monotonic_s)
        self._previous = now
        if suspended_s > _MAX_SUSPENDED_S or elapsed_s > self._interval_s + _MAX_DELAY_S:
            self._summary.gap_count += 1
            return
        self._writer.append_usage(CPU_FILE, start_s, elapsed_s, cpu_times_s)
        if gpu_times_s:
            self._writer.append_usage(GPU_FILE, start_s, elapsed_s, self._tracker.resolve_pids(gpu_times_s, ended))
            self._summary.gpu_time_s += sum(gpu_times_s.values())
        self._summary.duration_s += elapsed_s
        if power_w is not None and gpu_times_s is not None:  # unknown GPU time would be misread as zero
            self._writer.append_power(start_s, elapsed_s, power_w)
            self._summary.reading_count += 1
        elif self._meters or gpu_times_s is None:
            self._summary.gap_count += 1

    def finish_recording(self) -> RecordingSummary:
        """End every running lifetime at the latest sample, and return the totals."""
        end_s = self._previous.time_s
        self._writer.write_lifetimes([replace(lifetime, end_s=end_s) for lifetime in self._tracker.running], [])
        return self._summary

    def _read_total_w(self, now: Timestamp) -> float | None:
        """Return the sum of the meters, or None unless all of them have a reading."""
        readings_w = []
        for meter in self._meters:
            try:
                readings_w.append(meter.read_w(now.time_s))
            except MeterError as error:
                readings_w.append(None)
                self._record_failure(f"{meter.name}: {error}")
        return None if not readings_w or None in readings_w else sum(filter(None, readings_w))

    def _read_gpu_times_s(self, now: Timestamp) -> dict[int, float] | None:
        """Return the GPU seconds of each PID since the previous sample, or None if NVML failed."""
        try:
            return self._gpu_sampler.collect_gpu_times_s(now.time_s) if self._gpu_sampler else {}
        except NvmlError as error:
            self._record_failure(f"NVML: {error}")
            return None

    def _record_failure(self, message: str) -> None:
        self._summary.failures = list(dict.fromkeys([*self._summary.failures, message]))[:_MAX_REPORTED_FAILURES]


def record_machine(settings: RecordSettings, print_message: Callable[[str], None] = print) -> RecordingSummary:
    """Record until `settings.duration` has elapsed, or until SIGINT, SIGTERM or SIGHUP.

    Raises:
        InputError: If no meter is available, or an output file exists or cannot be written.
    """
    check_files_absent(settings.out)
    with open_devices() as gpu_handles:
        return _run_recording(settings, gpu_handles, print_message)


def _run_recording(
    settings: RecordSettings, gpu_handles: list[object], print_message: Callable[[str], None]
) -> RecordingSummary:
    meters, skip_reasons = find_meters(settings.meter, settings.meter_command, settings.powercap, gpu_handles)
    clock = create_clock()
    gpu_sampler = GpuSampler(gpu_handles, clock().time_s)
    with (
        defer_stop_signals(signal.SIGHUP) as stop_signals,
        wrap_input_errors(settings.out, OSError, problem="the recording could not be written"),
        RecordingWriter(settings.out, bool(meters), bool(gpu_sampler.handles)) as writer,
    ):
        recorder = Recorder(writer, meters, settings.interval, clock(), take_snapshot(), gpu_sampler)
        for reason in (*skip_reasons, *gpu_sampler.skip_reasons):
            print_message(f"Not measured: {reason}.")
        meter_names = " + ".join(meter.name for meter in meters) or "no meter"
        print_message(f"Recording the processes and {meter_names} in {settings.out}. Stop with Ctrl-C.")
        next_sample_s = time.monotonic()
        deadline_s = next_sample_s + (settings.duration or float("inf"))
        while not stop_signals and next_sample_s < deadline_s:
            next_sample_s = min(max(next_sample_s + settings.interval, time.monotonic()), deadline_s)
            while not stop_signals and (remaining_s := next_sample_s - time.monotonic()) > 0:
                time.sleep(min(remaining_s, _SIGNAL_POLL_INTERVAL_S))
                gpu_sampler.poll_if_due(clock().time_s)
            recorder.record_sample(clock(), take_snapshot())
        return recorder.finish_recording()
