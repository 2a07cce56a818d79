"""Finds the separator, the header and the first data line of a delimited file."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from flows.errors import InputError
from flows.ingest.tables.limits import check_shape
from flows.ingest.tables.units import is_unit, split_header

SEPARATORS = "\t;|,"  # the comma has the lowest priority, as it may be a decimal mark
_HEADER_SEARCH_ROWS = 40
_MONTH_OR_DAY = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}"
_VALUE = re.compile(rf"\s*([+-]?[$£€.,]?\d(?!\d*_)|nan\s*$|({_MONTH_OR_DAY}[.,]? +)+\d)", re.IGNORECASE)


class Row(NamedTuple):
    """A non-blank row near the start of a file."""

    end_line: int  # 1-based
    cells: list[str]


class Layout(NamedTuple):
    """The structure of a delimited file."""

    separator: str
    width: int
    header: list[str] | None
    units: list[str] | None  # from a row below the header
    skipped_lines: int  # lines before the data
    titles: list[str]  # the rows above the header


def find_layout(path: Path, lines: list[str], expected_names: Collection[str]) -> Layout:
    """Detect the layout from a file's first `lines`. A row with `expected_names` is preferred as the header."""
    splits = {separator: _parse_rows(lines, separator) for separator in SEPARATORS}
    check_shape(path, column_count=max((_compute_modal_width(rows) for rows in splits.values() if rows), default=0))
    separator = max(SEPARATORS, key=lambda candidate: _score_separator(splits[candidate], expected_names))
    if not _score_separator(splits[separator], expected_names)[-1]:
        separator = " " if _is_space_separated(lines, expected_names) else "\t"  # a single column may contain commas
        splits[separator] = _parse_rows(lines, separator)
    rows = splits[separator]
    if not rows:
        return Layout(separator, 1, None, None, 0, [])
    if separator == " " and all(line.startswith("#") for line in lines[:2]):  # a header and its units, as in dmon
        unit_cells = [cell if is_unit(cell) else "" for cell in rows[1].cells]
        return Layout(separator, len(rows[0].cells), rows[0].cells, unit_cells, rows[1].end_line, [])
    header_index = _find_header_index(rows, expected_names)
    if header_index is None:
        return Layout(separator, len(rows[0].cells), None, None, 0, [])
    header, next_rows = rows[header_index], rows[header_index + 1 : header_index + 2]
    units = next_rows[0] if next_rows and all(map(is_unit, filter(str.strip, next_rows[0].cells))) else None
    data = rows[header_index + 1 + bool(units) :]
    width = _compute_modal_width(data) if data else len(header.cells)
    # Some exports end every data row with a separator, or only the header.
    if any(cell.strip() for row in [header, *data] for cell in row.cells[min(width, len(header.cells)) :]):
        width = len(header.cells)
    titles = [" ".join(row.cells) for row in rows[:header_index]]
    return Layout(separator, width, header.cells, units and units.cells, (units or header).end_line, titles)


def check_unique_names(path: Path, names: list[str]) -> None:
    """Raise `InputError` if two columns have the same name."""
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"Two columns are named '{name}'. Rename or remove one.", file=path)


def make_csv_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    """Return a `csv` reader. Consecutive spaces count as one separator, and a header may then start with "#"."""
    if separator == " ":
        lines = (line.removeprefix("#").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator == " ", strict=strict)


def _parse_rows(lines: list[str], separator: str) -> list[Row]:
    reader = make_csv_reader(lines, separator)
    return [Row(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]


def _is_space_separated(lines: list[str], expected_names: Collection[str]) -> bool:
    """Require rows of equal width below aligned or expected names, because spaces also occur in names and dates."""
    rows = _parse_rows(lines, " ")
    if len(rows) < 2 or len({len(row.cells) for row in rows[: max(2, len(rows) - 1)]}) > 1:
        return False
    is_aligned = "  " in lines[0].strip() and not any(_classify_cells(rows[0]))
    return is_aligned or _count_expected_names(rows[0], expected_names) > 1


def _compute_modal_width(rows: list[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width))


def _score_separator(rows: list[Row], expected_names: Collection[str]) -> tuple[int, int]:
    """Return the number of expected names in the header, then the number of rows of consistent width."""
    if not rows:
        return 0, 0
    header_index = _find_header_index(rows, expected_names)
    width = _compute_modal_width(rows) if header_index is None else len(rows[header_index].cells)
    if width == 1:
        return 0, 0
    return (0 if header_index is None else _count_expected_names(rows[header_index], expected_names)), sum(
        len(row.cells) == width for row in rows
    )


def _count_expected_names(row: Row, expected_names: Collection[str]) -> int:
    return sum(any(name in expected_names for name in split_header(cell).names) for cell in row.cells)


def _find_header_index(rows: list[Row], expected_names: Collection[str]) -> int | None:
    """Return the first row with the most expected names or, failing that, the first full row of text."""
    head, width = rows[:_HEADER_SEARCH_ROWS], _compute_modal_width(rows)
    text_rows = [index for index, row in enumerate(head) if not any(_classify_cells(row))]
    modal_shape = Counter(map(_classify_cells, rows)).most_common(1)[0][0]
    first_data = (
        next(index for index, row in enumerate(rows) if _classify_cells(row) == modal_shape)
        if any(modal_shape)
        else len(head)
    )

    def score_row(index: int) -> tuple[int, int]:
        cells = head[index].cells
        return _count_expected_names(head[index], expected_names), sum(map(bool, map(str.strip, cells))) if len(
            cells
        ) >= width - 1 else 0

    matching_rows = [index for index, row in enumerate(head) if _count_expected_names(row, expected_names) > 1]
    # A text row after the first data row is invalid data. As the header, it would discard the preceding rows.
    candidates = sorted({*matching_rows, *(index for index in text_rows if index < first_data)})
    if width == 1 and any(modal_shape):
        candidates.reverse()  # a title is indistinguishable from a single column's name, and precedes it
    # A column name may be numeric: "200" from Grafana, or "0" from pandas after an empty index name.
    has_numeric_header = first_data == 1 and (
        _count_expected_names(head[0], expected_names) or head[0].cells[:2] == ["", "0"]
    )
    return max(candidates, key=score_row, default=0 if has_numeric_header else None)


def _classify_cells(row: Row) -> tuple[bool, ...]:
    return tuple(bool(_VALUE.match(cell)) for cell in row.cells)
