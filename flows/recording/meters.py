"""The meters that can be read while recording."""

import math
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from flows.errors import InputError, wrap_input_errors
from flows.ingest.tables import units
from flows.recording import nvml

TIMEOUT_S = 10.0
_NVIDIA_SMI = ["nvidia-smi", "--query-gpu=power.draw", "--format=csv,noheader,nounits"]
_NUMBER = r"\d+(?:\.\d*)?(?:[eE][+-]?\d+)?|\.\d+"
# Includes any sign or thousands group before the number, so that a suffix of a number is never parsed by itself.
_NUMBER_WITH_UNIT = re.compile(
    r"(?<![\w.])((?:(?<!\d[:/-])[1-9]\d{0,2}[^\S\t\r\n](?=\d{3}(?!\d)))?[-\u2212]?\.?\d[\d.,'\u2019]*(?:[eE][+-]?\d+)?)"
    r"\s*([km]?W|[Ww]atts?)\b"
)


class MeterError(Exception):
    """A reading failed."""


class LiveMeter(Protocol):
    """A source of power readings."""

    name: str

    def read_w(self, now_s: float) -> float | None:
        """Return the mean watts since the previous call, or None if there was none or it raised `MeterError`."""


class RaplMeter:
    """The RAPL energy counters of each Intel or AMD package and its DRAM. The other zones are subsets of these."""

    def __init__(self, powercap: Path) -> None:
        try:
            names = {zone: (zone / "name").read_text().strip() for zone in sorted(powercap.glob("intel-rapl:*"))}
            self._zones = [zone for zone, name in names.items() if name.startswith(("package", "dram"))]
            self._zones = self._zones or [zone for zone, name in names.items() if name == "psys"]
        except OSError as error:
            raise MeterError(f"{error.filename} cannot be read ({error.strerror})") from None
        if not self._zones:
            raise MeterError(f"{powercap} has no zones")
        self.name = f"RAPL ({', '.join(names[zone] for zone in self._zones)})"
        self._ranges_uj = self._read_counters_uj("max_energy_range_uj")
        self._previous: tuple[float, list[int]] | None = None

    def _read_counters_uj(self, file: str) -> list[int]:
        try:
            return [int((zone / file).read_text()) for zone in self._zones]
        except PermissionError as error:
            raise MeterError(f"only root may read {error.filename}") from None
        except (OSError, ValueError) as error:
            raise MeterError(f"its {file} cannot be read ({error})") from None

    def read_w(self, now_s: float) -> float | None:
        """Return the mean watts since the previous call, allowing one wraparound of each counter."""
        previous, self._previous = self._previous, None
        counters_uj = self._read_counters_uj("energy_uj")
        self._previous = now_s, counters_uj
        if previous is None:
            return None
        previous_s, previous_uj = previous
        energy_uj = sum(
            end_uj - start_uj + (range_uj if end_uj < start_uj else 0)
            for end_uj, start_uj, range_uj in zip(counters_uj, previous_uj, self._ranges_uj, strict=True)
        )
        return energy_uj / 1e6 / (now_s - previous_s)


class NvmlMeter:
    """The sum of the energy counters of NVIDIA GPUs."""

    name = "NVML"

    def __init__(self, handles: list[object]) -> None:
        if not handles:
            raise MeterError("no NVIDIA driver or GPU was found")
        self._handles = handles
        self._previous: tuple[float, float] | None = None

    def read_w(self, now_s: float) -> float | None:
        """Return the mean watts since the previous call, or None if a counter was reset."""
        previous, self._previous = self._previous, None
        try:
            energy_j = nvml.read_energy_j(self._handles)
        except nvml.NvmlError as error:
            raise MeterError(str(error)) from None
        self._previous = now_s, energy_j
        if previous is None or energy_j < previous[1]:
            return None
        return (energy_j - previous[1]) / (now_s - previous[0])


class CommandMeter:
    """A program that prints one reading in watts and exits. It runs without a shell."""

    def __init__(self, arguments: list[str]) -> None:
        if not shutil.which(arguments[0]):
            raise MeterError(f"the program '{arguments[0]}' was not found")
        self.name, self._arguments = Path(arguments[0]).name, arguments
        self._previous_w: float | None = None

    def read_w(self, now_s: float) -> float | None:
        """Return the mean of the previous reading and a new one."""
        previous_w, self._previous_w = self._previous_w, None
        self._previous_w = self._parse_w(self._run_command())
        return None if previous_w is None else (previous_w + self._previous_w) / 2

    def _run_command(self) -> str:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        try:
            # A new session isolates it from Ctrl-C, and lets killpg terminate its children too.
            child = subprocess.Popen(self._arguments, start_new_session=True, errors="replace", **pipes)  # type: ignore[call-overload]
        except OSError as error:
            raise MeterError(f"it cannot be run ({error.strerror})") from None
        with child:
            try:
                stdout, stderr = child.communicate(timeout=TIMEOUT_S)
            except BaseException as error:
                os.killpg(child.pid, signal.SIGKILL)
                if isinstance(error, subprocess.TimeoutExpired):
                    raise MeterError(f"it did not exit within {TIMEOUT_S:g} s; it must print one reading") from None
                raise
        if child.returncode:
            raise MeterError(f"it exited with status {child.returncode}: {(stderr or stdout).strip()[:200]!r}")
        return stdout

    def _parse_w(self, stdout: str) -> float:
        """Parse the first number that has a power unit, or else the whole output as a number."""
        match = _NUMBER_WITH_UNIT.search(stdout)
        number, unit = match.groups() if match else (stdout.strip(), "W")
        if re.fullmatch(_NUMBER, number) and math.isfinite(float(number)):
            return float(number) * units.get_si_factor(unit, "W")
        raise MeterError(
            f"it printed {(match[0] if match else number)[:80]!r}, not watts like 1231.5 or '1231.5 W', "
            "with no sign and no thousands separator"
        )


class NvidiaSmiMeter(CommandMeter):
    """The sum of all GPUs that report their power."""

    def __init__(self) -> None:
        super().__init__(_NVIDIA_SMI)
        self._gpu_count = 0

    def _parse_w(self, stdout: str) -> float:
        watts = [float(line) for line in stdout.splitlines() if re.fullmatch(_NUMBER, line.strip())]
        self._gpu_count = self._gpu_count or len(watts)
        if not watts or len(watts) != self._gpu_count:
            raise MeterError(f"a GPU reported no power: {stdout.strip()[:80]!r}")
        return sum(watts)


def find_meters(
    meter_type: str, command: str | None, powercap: Path, gpu_handles: list[object]
) -> tuple[list[LiveMeter], list[str]]:
    """Return the readable meters, whose sum is recorded, and the reason why each other one is unavailable.

    Args:
        meter_type: "auto", "rapl", "nvml", "nvidia-smi" or "none". "auto" uses nvidia-smi only if NVML fails.
        command: A command line that prints watts, which replaces the other meters.
        powercap: The directory of the RAPL zones.
        gpu_handles: The NVML handles of the GPUs.

    Raises:
        InputError: If none of the requested meters is readable.
    """
    factories: dict[str, Callable[[], LiveMeter]] = {
        "rapl": lambda: RaplMeter(powercap),
        "nvml": lambda: NvmlMeter(gpu_handles),
        "nvidia-smi": NvidiaSmiMeter,
    }
    factories = {name: factory for name, factory in factories.items() if meter_type in (name, "auto")}
    if command is not None:
        with wrap_input_errors("--meter-command"):
            arguments = shlex.split(command)
        factories = {"--meter-command": lambda: CommandMeter(arguments or [""])}
    meters: list[LiveMeter] = []
    skip_reasons = []
    for name, factory in factories.items():
        if name == "nvidia-smi" and any(isinstance(meter, NvmlMeter) for meter in meters):
            continue
        try:
            (meter := factory()).read_w(0.0)
            meters.append(meter)
        except MeterError as error:
            if (name, meter_type) != ("nvml", "auto"):  # nvidia-smi is the fallback, and reports its own failure
                skip_reasons.append(f"{name}: {error}")
    if skip_reasons and not meters:
        raise InputError(
            f"No meter is available ({'; '.join(skip_reasons)}). Specify a command that prints watts with "
            "--meter-command, or use --meter none to record only the processes, for a meter that writes its own log."
        )
    return meters, skip_reasons
