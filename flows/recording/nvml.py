"""Reads the GPU time of each process and the GPUs' energy through NVML. It imports no other module of the project."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import pynvml

_POLL_INTERVAL_S = 5.0  # the driver retains about 14 s of utilization samples


class NvmlError(Exception):
    """An NVML call failed."""


@contextmanager
def open_devices() -> Iterator[list[object]]:
    """Initialize NVML and yield the handle of each accessible GPU. Without a working driver, the list is empty."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield []
        return
    try:
        yield [*_iter_handles()]
    finally:
        pynvml.nvmlShutdown()


def _iter_handles() -> Iterator[object]:
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            yield pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError:  # for example, a cgroup denies access to it
            continue


def read_energy_j(handles: list[object]) -> float:
    """Return the total energy of the GPUs `handles` since the driver was loaded.

    Raises:
        NvmlError: If a GPU has no energy counter, as before the Volta architecture, or does not respond.
    """
    try:
        return sum(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) for handle in handles) / 1e3
    except pynvml.NVMLError as error:
        raise NvmlError(f"the energy counter cannot be read ({error})") from None


class GpuSampler:
    """Integrates the utilization of each process over time. One GPU second is one GPU at 100% for one second.

    Attributes:
        handles: The GPUs that report utilization by process.
        skip_reasons: Why each other GPU, such as one in MIG mode, is omitted.
    """

    def __init__(self, handles: list[object], now_s: float) -> None:
        self.handles: list[object] = []
        self.skip_reasons: list[str] = []
        self._previous_s, self._previous_us = now_s, time.time_ns() // 1000
        self._gpu_times_s: defaultdict[int, float] = defaultdict(float)
        self._failure = ""
        for index, handle in enumerate(handles):
            try:
                _query_utilization(handle, self._previous_us)
                self.handles.append(handle)
            except pynvml.NVMLError as error:
                self.skip_reasons.append(f"GPU {index} reports no utilization by process ({error})")

    def poll_if_due(self, now_s: float) -> None:
        """Accumulate the driver's samples before it discards them. Call it often during a long interval."""
        if now_s - self._previous_s >= _POLL_INTERVAL_S:
            self._poll_devices(now_s)

    def collect_gpu_times_s(self, now_s: float) -> dict[int, float]:
        """Return the GPU seconds of each PID since the previous call, summed over the GPUs.

        Raises:
            NvmlError: If a query has failed since the previous call.
        """
        self._poll_devices(now_s)
        gpu_times_s, self._gpu_times_s = self._gpu_times_s, defaultdict(float)
        failure, self._failure = self._failure, ""
        if failure:
            raise NvmlError(f"the utilization by process cannot be read ({failure})")
        return dict(gpu_times_s)

    def _poll_devices(self, now_s: float) -> None:
        # The driver averages from the given wall-clock time until now, so that time must be the previous query's. The
        # latest sample's timestamp would include idle time in the mean.
        elapsed_s, since_us = now_s - self._previous_s, self._previous_us
        self._previous_s, self._previous_us = now_s, time.time_ns() // 1000
        for handle in self.handles:
            try:
                for pid, utilization in _query_utilization(handle, since_us).items():
                    self._gpu_times_s[pid] += utilization * elapsed_s
            except pynvml.NVMLError as error:
                self._failure = str(error)


def _query_utilization(handle: object, since_us: int) -> dict[int, float]:
    """Return the mean SM utilization of each active PID since the epoch time `since_us`, from 0 to 1."""
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since_us)
    except pynvml.NVMLError_NotFound:  # there is no sample after `since_us`
        return {}
    return {sample.pid: sample.smUtil / 100 for sample in samples if sample.pid and 0 < sample.smUtil <= 100}
