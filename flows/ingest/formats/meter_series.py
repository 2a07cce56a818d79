"""Splits a meter's log into series: devices and phases are added, sub-domains and MIG slices are not."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from flows.errors import InputError, format_option
from flows.ingest.tables import units
from flows.ingest.tables.table import Table
from simcore.arrays import Bools, Floats, Ints

_DEVICE_HEADER = re.compile(
    r"(uuid|serial|(pci|gpu)_bus|device|gpu|socket|host|node|server|instance|pdu|outlet|psu|index)"
    r"(_?(id|uuid|name|serial|number|index))?"
)
_IDENTIFIER_HEADER = re.compile(r"(\w+_)?(id|no|number|channel|port|phase|meter|sensor)")
_MIG_HEADER = re.compile(r"gpu_i_(id|profile)|(gpu|compute)_instance(_id)?|mig(_\w+)?")
_PHASE_LABEL = re.compile(r"(?i)(phase[ _]?)?(l?[123]|[abc]|total|sum|all)")
_TOTAL_LABEL = re.compile(r"(?i)(.*[\W_])?(total|sum|all)([\W_].*)?")
_RAPL_LABEL = re.compile(
    r"(?i)(?P<package>(package|pkg)([-_ ]?\d+)?|intel-rapl:\d+)|(?P<platform>psys|platform)|(?P<dram>d?ram([-_ ]?\d+)?)"
    r"|(?P<subdomain>(cores?|uncore|pp[01])([-_ ]?\d+)?|intel-rapl:\d+:\d+)"
)
_NVIDIA_TIME = re.compile(r"\d{4}/\d\d/\d\d [\d:]{8}\.\d{3}")
_MAX_INTERLEAVED = 16
_MAX_LABELS = 4096
_SAMPLE_ROWS = 20_000


class SeriesSplit(NamedTuple):
    """The series of a meter's log."""

    rows: list[Ints]  # of each series to add, in file order
    has_replicas: bool  # whether several rows repeat each reading of a device, as its MIG slices do


def split_series(table: Table, reading_column: str, is_known: Bools, times_s: Floats) -> SeriesSplit:
    """Split the rows in the mask `is_known` by device. Label columns are combined, because every host has a GPU 0.

    Raises:
        InputError: A column labels concurrent series, and the file does not show whether they are to be added.
    """
    devices, is_selected, has_replicas = np.zeros(len(table), np.int64), is_known.copy(), False
    assigned, unclassified = table.get_role_columns("device"), []
    for column in sorted(table.columns, key=lambda name: name.lower() == "index"):
        name = units.normalize_name(column)
        if column not in assigned and (column in table.readings or pa.types.is_nested(table.head[column].type)):
            continue
        is_device = column in assigned or bool(_DEVICE_HEADER.fullmatch(name))
        if not (is_device or _MIG_HEADER.fullmatch(name) or _is_label_column(table, column)):
            unclassified.append(column)
            continue
        codes, labels = _encode_labels(table, column)
        if not 1 < len(labels) <= len(table) / 2 and column not in assigned:  # a constant, or a row index
            continue
        if _MIG_HEADER.fullmatch(name) or (labels[-1].startswith("MIG-") and column not in assigned):
            has_replicas, table.roles[column], table.readings[column] = True, "MIG slice", "text"
            continue
        if (is_included := _select_rapl_domains(table, labels)) is not None:
            is_selected &= is_included[codes]
        elif is_device or (name == "phase" and all(map(_PHASE_LABEL.fullmatch, labels))):
            if column not in assigned:
                _reject_total(table, column, labels)
        else:
            unclassified.append(column)
            continue
        refined, combinations = pd.factorize(devices * len(labels) + codes)
        if len(combinations) <= len(table) / 2 or column in assigned:  # otherwise it counts each device's rows
            devices, table.roles[column], table.readings[column] = refined, "device", "text"
    table.record_dropped_rows(int((is_known & ~is_selected).sum()), "it is part of another domain")
    if not devices.any() and not has_replicas and _is_nvidia_smi(table, reading_column):
        devices = np.arange(len(table)) % _infer_gpu_count(times_s)
    series = _group_rows(np.flatnonzero(is_selected), devices)
    if has_replicas:
        table.add_note("MIG slices repeat the power of their GPU, so they were averaged and not added")
    else:
        _reject_concurrent_labels(table, unclassified, max(series, key=len), times_s)
    return SeriesSplit(series, has_replicas)


def _is_label_column(table: Table, column: str) -> bool:
    if _is_binary(table, column) or _IDENTIFIER_HEADER.fullmatch(units.normalize_name(column)):
        return True
    return not table.is_numeric(column) and not table.has_dates(column)


def _is_binary(table: Table, column: str) -> bool:
    dtype = table.head[column].type
    return bool(pa.types.is_binary(dtype) or pa.types.is_fixed_size_binary(dtype) or pa.types.is_large_binary(dtype))


def _encode_labels(table: Table, column: str) -> tuple[Ints, list[str]]:
    """Return a code for each row and the distinct labels, without recording the column as used."""
    if _is_binary(table, column):
        encoded = pc.dictionary_encode(table.data[column], null_encoding="encode").combine_chunks()
        labels = [(label or b"").hex() for label in encoded.dictionary.to_pylist()]
        return encoded.indices.to_numpy().astype(np.int64), labels
    was_read = column in table.readings
    codes, names = table.read_labels(column)
    if not was_read:
        del table.readings[column]
    return codes.astype(np.int64), names.tolist()


def _select_rapl_domains(table: Table, labels: list[str]) -> Bools | None:
    """Mask the RAPL domains that no other domain contains. Return None if `labels` are not RAPL domains."""
    kinds = [match.lastgroup if (match := _RAPL_LABEL.fullmatch(label)) else None for label in labels[:_MAX_LABELS]]
    if not all(kinds) or not {"package", "platform"} & set(kinds):
        return None
    is_included = np.isin(np.array(kinds), ["platform"] if "platform" in kinds else ["package", "dram"])
    if excluded := [label for label, is_kept in zip(labels, is_included, strict=True) if not is_kept]:
        table.add_note(f"RAPL domains that are part of another were not added: {', '.join(excluded[:8])}")
    return is_included


def _reject_total(table: Table, column: str, labels: list[str]) -> None:
    if len(totals := list(filter(_TOTAL_LABEL.fullmatch, labels))) == 1:
        raise InputError(
            f"Column '{column}' has '{totals[0]}' beside other series, which it may include. Select it, or give the "
            "column the role 'device' to add all of them.",
            file=table.path,
            fix={"where": {column: totals[0]}},
        )


def _group_rows(rows: Ints, codes: Ints) -> list[Ints]:
    """Split `rows` by their `codes`, keeping the order within each group."""
    if not (keys := codes[rows]).any():
        return [rows]
    order = np.argsort(keys.astype(np.min_scalar_type(int(keys.max()))), kind="stable")
    return np.split(rows[order], np.flatnonzero(np.diff(keys[order])) + 1)


def _reject_concurrent_labels(table: Table, columns: list[str], rows: Ints, times_s: Floats) -> None:
    """Reject a column that divides the `rows` of one device into concurrent series, which would be averaged."""
    disorder_count = _count_disorder(times_s[rows]) if columns else 0
    label_columns = [column for column in columns if _is_label_column(table, column)]
    numeric_columns = [column for column in columns if column not in label_columns] if disorder_count else []
    for column in [*label_columns, *numeric_columns]:
        if column in numeric_columns and len(pc.unique(table.head[column])) > max(2, len(table.head) / 4):
            continue
        codes, labels = _encode_labels(table, column)
        if not 1 < len(labels) <= min(len(rows) / 2, _MAX_LABELS):
            continue
        groups = [times_s[group] for group in _group_rows(rows, codes)]
        is_ordered = disorder_count > 0 and sum(map(_count_disorder, groups)) <= disorder_count / 10
        is_interleaved = column in label_columns and _are_periodic(groups)
        if sum(map(np.ptp, groups)) > 1.25 * np.ptp(times_s[rows]) and (is_ordered or is_interleaved):
            _reject_total(table, column, labels)
            raise InputError(
                f"The values of column '{column}' alternate or overlap in time, as if {len(groups)} meters were "
                f"logged. Select one, as with {format_option('where')} '{column}={labels[0]}', or add them as devices.",
                file=table.path,
                fix={"columns": {"device": "+".join([*table.get_role_columns("device"), column])}},
            )


def _count_disorder(times_s: Floats) -> int:
    """Count the rows whose time does not advance, in the prevailing direction of the file."""
    spacing_s = np.diff(times_s)
    return int(min((spacing_s <= 0).sum(), (spacing_s >= 0).sum()))


def _are_periodic(groups: list[Floats]) -> bool:
    """Return whether the groups of times are each sampled at a period of their own, unlike the states of one meter."""
    samples = [np.sort(times_s[:_SAMPLE_ROWS]) for times_s in groups if len(times_s) > 2]
    if len(samples) < 2:
        return False
    period_s = np.array([np.median(np.diff(times_s)) for times_s in samples])
    regular = [
        abs(np.diff(times_s) - step_s) <= 0.3 * step_s for times_s, step_s in zip(samples, period_s, strict=True)
    ]
    covered_s = period_s @ [len(times_s) for times_s in groups if len(times_s) > 2]
    span_s = max(map(np.max, groups)) - min(map(np.min, groups))
    return bool(np.concatenate(regular).mean() > 0.8 and covered_s > 1.25 * (span_s + period_s.min()))


def _is_nvidia_smi(table: Table, reading_column: str) -> bool:
    first_row = (str(column[0]).strip() for column in table.head.columns)  # the file may have no header
    return units.normalize_name(reading_column).startswith("power_draw") or any(map(_NVIDIA_TIME.fullmatch, first_row))


def _infer_gpu_count(times_s: Floats) -> int:
    """Infer the GPU count of nvidia-smi output without an index column from its equal-length bursts of rows."""
    spacing_s = np.diff(times_s)
    for count in range(2, min(_MAX_INTERLEAVED, len(spacing_s) // 2) + 1):
        bursts = spacing_s[: len(spacing_s) // count * count].reshape(-1, count)
        if np.mean(bursts[:, -1] > 3 * bursts[:, :-1].max(axis=1)) > 0.9:
            return count
    return 1
