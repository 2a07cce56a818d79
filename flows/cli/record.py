"""`joulery record`."""

import shlex
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from flows.cli.common import Out


def record(
    meter: Annotated[str, Option(help="rapl, nvml, nvidia-smi, auto (CPUs plus GPUs) or none.")] = "auto",
    meter_command: Annotated[str | None, Option(help="A command that prints watts and exits.", metavar="CMD")] = None,
    interval: Annotated[str, Option(help="Between samples, from 50ms to 1min.")] = "1s",
    duration: Annotated[str | None, Option(help="Such as 10min.  [default: until Ctrl-C]")] = None,
    powercap: Annotated[Path | None, Option(help="RAPL's directory.  [default: /sys/class/powercap]")] = None,
    out: Out = None,
) -> None:
    """Record this machine's processes and a meter, for `joulery attribute`."""
    out = out.expanduser() if out else Path("runs") / f"record-{datetime.now():%Y%m%d-%H%M%S}"
    options = {key: value for key, value in locals().items() if value is not None}

    from flows.formatting import escape_control_characters, format_count, format_duration
    from flows.recording import files, recorder
    from flows.settings import parse_settings

    def print_message(text: str) -> None:
        typer.echo(escape_control_characters(text))

    summary = recorder.record_machine(parse_settings(recorder.RecordSettings, options), print_message)
    readings = format_count(summary.reading_count, "reading")
    print_message(f"Recorded {format_duration(summary.duration_s)}: {summary.process_count:,} processes, {readings}.")
    if summary.gap_count:
        causes = "; ".join(summary.failures) or "the machine was suspended or stalled"
        print_message(f"Warning: {format_count(summary.gap_count, 'interval')} had no reading ({causes}).")
    meter_path = out / files.METER_FILE if summary.has_meter else "METER"
    command = ["joulery", "attribute", meter_path, out / files.PROCESSES_FILE, "--cpu", out / files.CPU_FILE]
    if summary.gpu_time_s:
        command += ["--gpu", out / files.GPU_FILE]
    print_message(f"Next: {shlex.join(map(str, command))}")
