"""Shell scripts that enforce the limit: device power limits (nvidia-smi, RAPL) and Slurm reservations."""

import hashlib
import math
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from flows.formatting import format_count, format_power
from flows.ingest.slurm import hostlist
from flows.report.page import Table
from flows.workloads.batch.result import BatchResult, ControlMetrics, HorizonSetpoints, NodeTypeControls
from flows.workloads.exports import (
    ExportContext,
    ExportFile,
    Exports,
    format_instant,
    parse_instant_s,
    resolve_data_time_s,
)

_RESERVATIONS_FILE, _POWER_DOWN_FILE = "slurm-reservations.sh", "slurm-power-down.sh"
_LIMIT_FILES = {"gpu": "gpu-limits.sh", "cpu": "rapl-limits.sh"}
EXPORT_FILES = (*_LIMIT_FILES.values(), _RESERVATIONS_FILE, _POWER_DOWN_FILE)

_DEVICE_LABELS = {"gpu": "GPU", "cpu": "CPU package"}
_MAX_TABLE_ROWS = 12


class _Reservation(NamedTuple):
    """`start` and `end` are ISO times in UTC. `nodes` and `sleeping_nodes` are Slurm hostlists."""

    start: str
    end: str
    node_count: int
    nodes: str
    sleeping_nodes: str


def build_exports(result: BatchResult, context: ExportContext) -> Exports:
    """Build the device limit scripts if `device` is set, and the Slurm scripts if `node_names` is set."""
    exports, controls = Exports(), result.metrics.controls
    if not controls:
        return exports
    start_s = context.horizon_start_s if result.reservation else parse_instant_s(controls.log_end)
    has_clock = start_s is not None
    if start_s is None:
        start_s = resolve_data_time_s(controls.log_end, context)
    expiry_s = math.floor(start_s + result.horizon.horizon_s)
    _add_device_limits(exports, controls, expiry_s)
    if controls.node_types[0].node_names:
        if has_clock or len(result.horizon.reservations.times_s) == 1:  # a constant reservation needs no clock
            _add_reservations(exports, controls, result.horizon, start_s, expiry_s)
        else:
            exports.warnings.append(
                "No Slurm reservations were written, as the plan's times are not on a clock. "
                "Give the traces dates, and set time_zone if those have no zone."
            )
    exports.script_expiries_s = [expiry_s] if exports.files else []
    if exports.files and expiry_s <= context.now_s:
        exports.warnings.append(
            f"The plan ended at {format_instant(expiry_s)}, so the batch scripts change nothing. Give newer traces."
        )
    elif exports.files:
        exports.notes.append(f"The batch scripts expire at {format_instant(expiry_s)}. Plan again before then.")
    return exports


def _add_device_limits(exports: Exports, controls: ControlMetrics, expiry_s: int) -> None:
    has_types = len(controls.node_types) > 1
    for device, file_name in _LIMIT_FILES.items():
        if capped := [entry for entry in controls.node_types if entry.device == device and math.isfinite(entry.cap_w)]:
            caps = ", ".join(format_power(entry.cap_w) + (f" ({entry.name})" if has_types else "") for entry in capped)
            argument = ", with its type" if has_types else ""
            instruction = f"run it as root on each node{argument}, to limit each {_DEVICE_LABELS[device]} to {caps}."
            text = _render_script("limits.sh", expiry_s, device=device, node_types=capped, has_types=has_types)
            exports.files.append(ExportFile(file_name, text, instruction))
    exports.notes += [
        f"The selected policy ran each {entry.name}'s devices at {format_power(entry.policy_cap_w)} on average. "
        f"{format_power(entry.cap_w)} is exported, as any less would slow a job of the log past its time "
        "limit. If you raise the time limits, set device_cap_w."
        for entry in controls.node_types
        if not entry.device_cap_w and entry.policy_cap_w < entry.cap_w < math.inf
    ]
    exports.notes += [
        f"Each {entry.name}'s devices are limited to {format_power(entry.cap_w)}, below the selected policy's mean of "
        f"{format_power(entry.policy_cap_w)}, so that the reservations leave enough nodes for wider jobs."
        for entry in controls.node_types
        if not entry.device_cap_w and entry.cap_w < entry.policy_cap_w < math.inf
    ]
    if controls.timed_out:
        exports.warnings.append(
            f"At these power limits {format_count(controls.timed_out, 'job')} of the log would pass their time "
            "limits, and Slurm would kill them. Have those limits raised first, or remove device_cap_w."
        )


def _add_reservations(
    exports: Exports, controls: ControlMetrics, horizon: HorizonSetpoints, start_s: float, expiry_s: int
) -> None:
    node_types = controls.node_types
    reservations = _build_reservations(node_types, horizon, start_s)
    exports.files += _build_slurm_scripts(node_types, reservations, expiry_s)
    ratings = "; ".join(
        f"{entry.name}: {format_power(entry.busy_w)}, and reserved {format_power(entry.reserved_w)}"
        for entry in node_types
    )
    exports.notes.append(
        "With every export applied, the limit holds whichever jobs Slurm starts, if no node draws more than this "
        f"({ratings}). The first is the highest power of any job in the log or the queue. "
        "The reservations allow for the jobs that those show as running, and stop none."
    )
    if reservations:
        exports.tables.append(_build_reservation_table(reservations, sum(entry.nodes for entry in node_types)))


def _build_reservations(
    node_types: Sequence[NodeTypeControls], horizon: HorizonSetpoints, start_s: float
) -> list[_Reservation]:
    """Reserve the last nodes of each type, so that a larger reservation contains the nodes of a smaller one."""
    names = [hostlist.expand_hostlist(entry.node_names or "") for entry in node_types]
    (times_s, node_counts), end_s = horizon.reservations, horizon.horizon_s + horizon.max_duration_s
    edges = [_format_utc(start_s + time_s) for time_s in (*times_s[times_s < end_s], end_s)]

    @cache
    def compress_last_nodes(pool: int, count: int) -> str:
        return hostlist.compress_hostlist(names[pool][-count:])

    reservations = []
    for start, end, counts in zip(edges, edges[1:], node_counts.tolist(), strict=False):
        if any(counts) and start < end:
            hostlists = [compress_last_nodes(pool, count) for pool, count in enumerate(counts)]
            sleeping = [nodes for nodes, entry in zip(hostlists, node_types, strict=True) if entry.sleeps]
            reservations.append(_Reservation(start, end, sum(counts), ",".join(hostlists), ",".join(sleeping)))
    return reservations


def _build_slurm_scripts(
    node_types: Sequence[NodeTypeControls], reservations: Sequence[_Reservation], expiry_s: int
) -> list[ExportFile]:
    machine_id = hashlib.sha256(",".join(entry.node_names or "" for entry in node_types).encode()).hexdigest()[:6]
    text = _render_script(_RESERVATIONS_FILE, expiry_s, reservations=reservations, prefix=f"joulery-{machine_id}")
    effect = "withdraw any earlier plan's reservations; this one needs none"
    if reservations:
        max_nodes = format_count(max(reservation.node_count for reservation in reservations), "node")
        effect = f"make {format_count(len(reservations), 'reservation')} of up to {max_nodes}"
    files = [ExportFile(_RESERVATIONS_FILE, text, f"run it now as a Slurm operator, to {effect}.")]
    if any(reservation.sleeping_nodes for reservation in reservations):
        text = _render_script(_POWER_DOWN_FILE, expiry_s, reservations=reservations)
        instruction = "run it every minute as a Slurm administrator, to power the reserved nodes down."
        files.append(ExportFile(_POWER_DOWN_FILE, text, instruction))
    return files


def _build_reservation_table(reservations: Sequence[_Reservation], total_nodes: int) -> Table:
    rows = [
        [start[:-3].replace("T", " "), end[:-3].replace("T", " "), f"{node_count:,}", nodes]
        for start, end, node_count, nodes, _ in reservations[:_MAX_TABLE_ROWS]
    ]
    caption = "Slurm starts no job that would reach into one."
    caption += f" These are the first of {len(reservations):,}." if len(reservations) > _MAX_TABLE_ROWS else ""
    return Table("Slurm reservations", caption, ["From (UTC)", "To", f"Nodes, of {total_nodes:,}", "Names"], rows)


def _format_utc(instant_s: float) -> str:
    return f"{datetime.fromtimestamp(instant_s, UTC):%Y-%m-%dT%H:%M:%S}"


def _render_script(template_name: str, expiry_s: int, **values: Any) -> str:
    """Render a shell template. Every value that it prints is quoted for the shell."""
    templates = Environment(
        loader=PackageLoader("flows.workloads.batch"),
        undefined=StrictUndefined,
        finalize=lambda value: shlex.quote(str(value)),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template(template_name).render(values, expiry_s=expiry_s, expiry=_format_utc(expiry_s))
